# GLM-5.2-FP8 on two hosts, as one replica of two stages (docs/layouts.md). For GLM-5.3, change the model.
# Needs 2 hosts of 8 GPUs of 80 GB (H100) in one Ray cluster, at 49 GB of weights per GPU. Ethernet between them will do.
# With NVLink each host's GPUs divide the latent cache of its layers, and the replica holds about 2.2 million tokens.
# Not run: there has been no run on several GPUs or hosts, or with real weights.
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
      pipeline_parallel_size: 2    # each host downloads and loads only its own layers
      mode: colocated
      device: cuda
    deployments:
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 2}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
