# Every key in docs/configuration.md of release 5369743, each with a value other than its default.
http_options:
  host: 127.0.0.1
  port: 8100

applications:
  - name: every-key
    import_path: glm_ray.app:build
    args:
      model: zai-org/GLM-5.3-Flash
      served_model_name: flash
      tensor_parallel_size: 8
      mode: colocated
      device: cuda
      dtype: bfloat16
      kv_cache_dtype: fp8
      load_format: dummy
      max_model_len: 65536
      max_prefill_tokens: 4096
      max_total_tokens: 262144
      max_num_seqs: "48"
      max_state_checkpoints: 96
      page_size: 128
      prefix_cache: false
      gpu_memory_fraction: 0.85
      shards_per_gpu: 2
      peer_all_reduce: true
      power_limit_ceiling_watts: 650
      step_timeout_s: 120
      speculative_tokens: 3
      adaptive_speculation: false
      api_key_file: /etc/glm-ray/keys
      require_api_key: true
    deployments:
      - {name: Ingress, num_replicas: 2}
      - name: Decode
        autoscaling_config:
          policy: {policy_function: "glm_ray.app:follow_demand"}
          min_replicas: 1
          max_replicas: 4
      - name: Admission
        num_replicas: 1
        user_config:
          max_queued_requests: 512
          max_queue_seconds: 30
          max_replay_wait_seconds: 900
          prompt_tokens_per_prefill_replica: 131072
          streams_per_decode_replica: 40
          power_budget_watts: 4000
          gpu_power_budget_watts: 550
          max_gpu_temperature_c: 83
