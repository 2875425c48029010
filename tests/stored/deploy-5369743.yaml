# Runs on any Linux machine. The demo model is a small English model in GLM's architecture, not GLM's weights.
# docs/configuration.md explains every key; configs/ has real deployments.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: glm-ray
    import_path: glm_ray.app:build
    args:                          # any change here restarts every deployment
      model: demo                  # or a Hugging Face id, or a folder
      tensor_parallel_size: 4
      mode: disaggregated          # or colocated; then leave Prefill out below
      device: auto
      dtype: auto
      max_model_len: auto
      max_prefill_tokens: auto
      max_total_tokens: auto
      max_num_seqs: auto
    deployments:                   # num_replicas and user_config restart nothing
      - {name: Prefill, num_replicas: 1}
      - {name: Decode, num_replicas: 1}
      - {name: Ingress, num_replicas: 1}
      - name: Admission
        user_config: {power_budget_watts: null, max_queued_requests: 4096, max_queue_seconds: 60}
