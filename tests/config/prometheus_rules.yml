rule_files: [../../configs/prometheus/alerts.yml, ../../configs/prometheus/vllm.yml]
evaluation_interval: 1m
tests:
  - name: one ingress that goes is no outage, but the last is
    interval: 1m
    input_series:
      - {series: 'glm_ray_ready{job="glm", instance="a"}', values: 1x5 stale}
      - {series: 'glm_ray_ready{job="glm", instance="b"}', values: 1x15 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: GlmRayUnreachable, exp_alerts: []}
      - eval_time: 19m
        alertname: GlmRayUnreachable
        exp_alerts:
          - exp_labels: {job: glm, severity: critical}
            exp_annotations:
              summary: No ingress of glm gives metrics.
              description: The ingresses or Admission are down. Run `serve status` on the cluster.

  - name: refusals count once for all ingresses, and not where the client is at fault
    interval: 1m
    input_series:
      - {series: 'glm_ray_requests_total{job="glm", instance="a"}', values: 0+100x60}
      - {series: 'glm_ray_refusals_total{job="glm", instance="a", cause="too_long"}', values: 0+50x60}
      - {series: 'glm_ray_refusals_total{job="glm", instance="a", cause="queue_full"}', values: 0+3x30 99+9x29}
      - {series: 'glm_ray_refusals_total{job="glm", instance="b", cause="queue_full"}', values: 0+3x30 99+9x29}
    alert_rule_test:
      - {eval_time: 30m, alertname: GlmRayOverloaded, exp_alerts: []}
      - {eval_time: 30m, alertname: GlmRayRequestsFail, exp_alerts: []}
      - eval_time: 50m
        alertname: GlmRayOverloaded
        exp_alerts:
          - exp_labels: {job: glm, severity: warning}
            exp_annotations:
              summary: glm turns away more than one request for every 20 that it answers.
              description: Add replicas, raise a power budget, or limit the busiest key.

  - name: vLLM's series add up replicas but not ingresses
    interval: 1m
    input_series:
      - {series: 'glm_ray_info{job="glm", instance="a", model_name="m", version="1"}', values: 1x5}
      - {series: 'glm_ray_info{job="glm", instance="b", model_name="m", version="1"}', values: 1x5}
      - {series: 'glm_ray_kv_tokens_in_use{job="glm", instance="a", replica="x"}', values: 10x5}
      - {series: 'glm_ray_kv_tokens_in_use{job="glm", instance="b", replica="x"}', values: 10x5}
      - {series: 'glm_ray_kv_tokens_in_use{job="glm", instance="a", replica="y"}', values: 40x5}
      - {series: 'glm_ray_kv_tokens_capacity{job="glm", instance="a", replica="x"}', values: 100x5}
      - {series: 'glm_ray_kv_tokens_capacity{job="glm", instance="a", replica="y"}', values: 100x5}
      - {series: 'glm_ray_finished_choices_total{job="glm", instance="a", finish_reason="stop"}', values: 7x5}
      - {series: 'glm_ray_finished_choices_total{job="glm", instance="b", finish_reason="stop"}', values: 7x5}
    promql_expr_test:
      - expr: vllm:kv_cache_usage_perc
        eval_time: 3m
        exp_samples: [{labels: 'vllm:kv_cache_usage_perc{job="glm", model_name="m"}', value: 0.25}]
      - expr: vllm:request_success_total
        eval_time: 3m
        exp_samples: [{labels: 'vllm:request_success_total{job="glm", model_name="m", finished_reason="stop"}', value: 7}]
