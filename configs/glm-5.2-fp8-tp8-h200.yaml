# GLM-5.2-FP8 on one host. For GLM-5.3, change the model; with a second host, use mode: disaggregated and add Prefill.
# Needs 8 GPUs of 141 GB (H200), at 95 GB of weights per GPU. With NVLink the GPUs divide the latent cache, and hold
# about 2.2 million tokens. Sessions between turns also stay in host memory, at 93 KB a token (docs/sessions.md).
# Not run: there has been no run on several GPUs, or with real weights.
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
      model: zai-org/GLM-5.2-FP8   # or a folder that every host has
      served_model_name: glm-5.2
      require_api_key: true        # set GLM_RAY_API_KEY where Ray starts, or name an api_key_file
      tensor_parallel_size: 8
      mode: colocated
      device: cuda
    deployments:
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 2}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
