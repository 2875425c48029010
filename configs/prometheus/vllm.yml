# Prometheus recording rules that give glm-ray's metrics the names and the `model_name` label of vLLM's, for its dashboards.
# Every ingress reports the whole deployment, so a job's targets are merged with max.
groups:
  - name: glm-ray-as-vllm
    interval: 15s
    rules:
      - record: job:glm_ray_model:info
        expr: topk by (job) (1, max by (job, model_name) (glm_ray_info))
      - record: vllm:num_requests_running
        expr: sum by (job) (max by (job, role, replica) (glm_ray_running_requests)) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:num_requests_waiting
        expr: max by (job) (glm_ray_queued_requests) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:kv_cache_usage_perc
        expr: >-
          sum by (job) (max by (job, role, replica) (glm_ray_kv_tokens_in_use))
          / sum by (job) (max by (job, role, replica) (glm_ray_kv_tokens_capacity))
          * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:prompt_tokens_total
        expr: max by (job) (glm_ray_prompt_tokens_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:generation_tokens_total
        expr: max by (job) (glm_ray_generation_tokens_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:prefix_cache_queries_total
        expr: max by (job) (glm_ray_prompt_tokens_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:prefix_cache_hits_total
        expr: max by (job) (glm_ray_cached_tokens_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:num_preemptions_total
        expr: max by (job) (glm_ray_preemptions_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:spec_decode_num_draft_tokens_total
        expr: max by (job) (glm_ray_draft_tokens_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:spec_decode_num_accepted_tokens_total
        expr: max by (job) (glm_ray_accepted_draft_tokens_total) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_success_total
        expr: >-
          max by (job, finished_reason) (
            label_replace(glm_ray_finished_choices_total, "finished_reason", "$1", "finish_reason", "(.*)"))
          * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:time_to_first_token_seconds_bucket
        expr: max by (job, le) (glm_ray_time_to_first_token_seconds_bucket) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:time_to_first_token_seconds_sum
        expr: max by (job) (glm_ray_time_to_first_token_seconds_sum) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:time_to_first_token_seconds_count
        expr: max by (job) (glm_ray_time_to_first_token_seconds_count) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:inter_token_latency_seconds_bucket
        expr: max by (job, le) (glm_ray_inter_token_seconds_bucket) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:inter_token_latency_seconds_sum
        expr: max by (job) (glm_ray_inter_token_seconds_sum) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:inter_token_latency_seconds_count
        expr: max by (job) (glm_ray_inter_token_seconds_count) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:e2e_request_latency_seconds_bucket
        expr: max by (job, le) (glm_ray_request_seconds_bucket) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:e2e_request_latency_seconds_sum
        expr: max by (job) (glm_ray_request_seconds_sum) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:e2e_request_latency_seconds_count
        expr: max by (job) (glm_ray_request_seconds_count) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_queue_time_seconds_bucket
        expr: max by (job, le) (glm_ray_queue_seconds_bucket) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_queue_time_seconds_sum
        expr: max by (job) (glm_ray_queue_seconds_sum) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_queue_time_seconds_count
        expr: max by (job) (glm_ray_queue_seconds_count) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_prompt_tokens_bucket
        expr: max by (job, le) (glm_ray_request_prompt_tokens_bucket) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_prompt_tokens_sum
        expr: max by (job) (glm_ray_request_prompt_tokens_sum) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_prompt_tokens_count
        expr: max by (job) (glm_ray_request_prompt_tokens_count) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_generation_tokens_bucket
        expr: max by (job, le) (glm_ray_request_generation_tokens_bucket) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_generation_tokens_sum
        expr: max by (job) (glm_ray_request_generation_tokens_sum) * on (job) group_left (model_name) job:glm_ray_model:info
      - record: vllm:request_generation_tokens_count
        expr: max by (job) (glm_ray_request_generation_tokens_count) * on (job) group_left (model_name) job:glm_ray_model:info
