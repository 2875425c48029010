# GLM-5.3-Flash, with each pool growing and shrinking by itself.
# Needs 8 to 32 GPUs of 141 GB or more (H200, B200), four to a replica. A new replica takes minutes to load.
# Not run with this model: autoscaling has been run on CPU, with a small one.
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
      device: cuda
    deployments:
      - name: Prefill
        autoscaling_config: &pool
          policy: {policy_function: "glm_ray.app:follow_demand"}
          min_replicas: 1
          max_replicas: 4
          upscale_delay_s: 30
          downscale_delay_s: 900
      - {name: Decode, autoscaling_config: *pool}
      - {name: Ingress, num_replicas: 4}
      - name: Admission
        user_config:
          max_queue_seconds: 300
          prompt_tokens_per_prefill_replica: 131072
          streams_per_decode_replica: 128
