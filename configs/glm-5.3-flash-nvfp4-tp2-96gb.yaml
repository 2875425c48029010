# GLM-5.3-Flash (text only) with NVFP4 experts in groups of 32, and FP8 attention, on one workstation host.
# Needs 2 sm_120 GPUs of 96 GB (RTX PRO 6000 Blackwell), at 87 GB of weights per GPU, with nothing else on them. They
# hold about 180,000 tokens. That is planned from the checkpoint's recipe, and not from its own config.json.
# Not run: there has been no run on several GPUs, or with real weights, and no kernel has run on sm_120.
http_options:
  host: 0.0.0.0                    # keep Ray's ports private (docs/deploying.md)
  port: 8000

controller_options:                # for the whole cluster, and only when Serve first starts
  runtime_env:
    env_vars:
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"   # so that a dead proxy is replaced in seconds
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "16" # and a busy one is not

applications:
  - name: glm-ray
    import_path: glm_ray.app:build
    args:
      model: ormandj/GLM-5.3-Flash-W4A16-NVFP4-K32-Experts-FP8-WO
      served_model_name: glm-5.3-flash
      require_api_key: true        # set GLM_RAY_API_KEY where Ray starts, or name an api_key_file
      tensor_parallel_size: 2
      mode: colocated
      device: cuda
      gpu_memory_fraction: 0.95
      language_model_only: true    # images would take 1.3 GiB more on each GPU
    deployments:
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 2}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
