# GLM-4.7-Flash (bf16) on one GPU.
# Needs 1 GPU of 80 GB or more (H100, H200), for 60 GB of weights.
# Run on one H200 with random weights (load_format: dummy); not with the real ones.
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
      model: zai-org/GLM-4.7-Flash # or a folder that every host has
      served_model_name: glm-4.7-flash
      require_api_key: true        # set GLM_RAY_API_KEY where Ray starts, or name an api_key_file
      tensor_parallel_size: 1
      mode: colocated
      device: cuda
    deployments:
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 2}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
