# GLM-4.7-Flash with 4-bit experts, on one desktop GPU.
# Needs 1 sm_89 GPU of 24 GB (RTX 4090) with no display on it, for 20 GB of weights if the experts are symmetric INT4 in
# groups of 32. It holds about 32,000 tokens. Zero points take 0.9 GB more: with them, set kv_cache_dtype: fp8.
# Not run: there has been no run with real weights, and no kernel has run on sm_89.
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
      model: ./GLM-4.7-Flash-INT4  # the folder or the repository of a 4-bit build
      served_model_name: glm-4.7-flash
      require_api_key: true        # set GLM_RAY_API_KEY where Ray starts, or name an api_key_file
      tensor_parallel_size: 1
      mode: colocated
      device: cuda
      gpu_memory_fraction: 0.95
    deployments:
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 2}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
