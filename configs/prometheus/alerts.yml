# Prometheus alert rules. Every ingress reports the whole deployment, so a job's targets are merged with max.
# The limits on latency and errors are starting points: set them to your own objectives.
groups:
  - name: glm-ray-alerts
    rules:
      - alert: GlmRayUnreachable
        expr: max by (job) (max_over_time(glm_ray_ready[1d])) unless max by (job) (glm_ray_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No ingress of {{ $labels.job }} gives metrics.
          description: The ingresses or Admission are down. Run `serve status` on the cluster.
      - alert: GlmRayNotReady
        expr: max by (job) (glm_ray_ready) == 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has not been ready for longer than a start should take."
          description: /status has each replica's state, and the last failure.
      - alert: GlmRayRequestsFail
        expr: >-
          sum by (job) (max by (job, cause) (increase(
            glm_ray_refusals_total{cause=~"internal_error|replays_exhausted|non_finite_logits"}[10m]))) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests to {{ $labels.job }} fail through no fault of their own.
          description: glm_ray_refusals_total has the cause, and the log the details.
      - alert: GlmRayOverloaded
        expr: >-
          sum by (job) (max by (job, cause) (rate(
            glm_ray_refusals_total{cause=~"queue_full|queue_timeout|ingress_full|power_budget|not_ready"}[5m])))
          > 0.05 * max by (job) (rate(glm_ray_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} turns away more than one request for every 20 that it answers."
          description: Add replicas, raise a power budget, or limit the busiest key.
      - alert: GlmRaySlowFirstTokens
        expr: histogram_quantile(0.9, max by (job, le) (rate(glm_ray_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the first tokens of {{ $labels.job }} take over {{ $value | humanizeDuration }}.
          description: Compare the time in the queue, and the share of prompt tokens that were cached.
      - alert: GlmRayPreempting
        expr: max by (job) (rate(glm_ray_preemptions_total[10m])) > 0.05 * max by (job) (rate(glm_ray_requests_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The KV pool of {{ $labels.job }} is too small for its running requests.
          description: Add decode replicas, or see what `glm-ray plan` gives with an FP8 or divided cache.
      - alert: GlmRayLateCompilation
        expr: max by (job) (increase(glm_ray_late_compilations_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A shard of {{ $labels.job }} compiled a kernel while serving, which stalls its streams.
          description: The log names the kernel. Please report it.
      - alert: GlmRayGpuHot
        expr: max by (job, card) (glm_ray_gpu_temperature_celsius) > 83
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.card }} of {{ $labels.job }} is at {{ $value }} °C."
          description: Check its cooling. max_gpu_temperature_c keeps new requests from a hot replica.
