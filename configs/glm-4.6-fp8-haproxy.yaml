# GLM-4.6-FP8 for many requests a second: Serve's HAProxy mode, in front of eight ingresses. See docs/deploying.md.
# Needs 8 GPUs of 141 GB or more (H200, B200), and a core for each ingress.
# HAProxy's ports 8404 and 9101 listen on all interfaces, whatever the host below: keep them private.
# Not run with GPUs or real weights.
http_options:
  host: 0.0.0.0                    # keep Ray's ports private (docs/deploying.md)
  port: 8000

controller_options:                # for the whole cluster, and only when Serve first starts
  runtime_env:
    env_vars:
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"   # so that a dead proxy is replaced in seconds
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "16" # and a busy one is not
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_LOG_TO_STDERR: "1"                 # the line above would hide the progress of a load
      RAY_SERVE_HAPROXY_MAXCONN: "6144"            # for every running and queued request. Needs `ulimit -Hn` of 17,000
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"  # how long a stream may outlast a change of ingresses or routes

applications:
  - name: glm-ray
    import_path: glm_ray.app:build
    args:
      model: zai-org/GLM-4.6-FP8   # or a folder that every host has
      served_model_name: glm-4.6
      require_api_key: true        # set GLM_RAY_API_KEY where Ray starts, or name an api_key_file
      tensor_parallel_size: 4
      mode: disaggregated
      device: cuda
    deployments:
      - {name: Prefill, num_replicas: 1}
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 8}
      - name: Admission
        user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
