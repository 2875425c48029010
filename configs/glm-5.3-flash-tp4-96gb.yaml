# GLM-5.3-Flash (FP8) on one workstation host.
# Needs 4 sm_120 GPUs of 96 GB (RTX PRO 6000 Blackwell), at 80 GB of weights per GPU, with nothing else on them.
# Not run: there has been no run on several GPUs, or with real weights. No kernel has run on sm_120, and the two sizes
# below are those that suited another engine on these GPUs.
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
      model: zai-org/GLM-5.3-Flash # or a folder that every host has
      served_model_name: glm-5.3-flash
      require_api_key: true        # set GLM_RAY_API_KEY where Ray starts, or name an api_key_file
      tensor_parallel_size: 4
      mode: colocated
      device: cuda
      gpu_memory_fraction: 0.95
      max_prefill_tokens: 6144
      max_total_tokens: 500000     # 5.8 GB; recurrent state gets a share of what this leaves
    deployments:
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 2}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
