# Prometheus alert rules for Hilt. docs/monitoring.md says how to load them, and which thresholds to adjust.
# trtllm-serve's series have the same names, so the rules select Hilt's by `engine_type`.
groups:
  - name: hilt-availability
    rules:
      # This is the only rule that depends on the name of the scrape job.
      - alert: HiltReplicaDown
        expr: up{job="hilt"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus has not been able to scrape {{ $labels.instance }} for 10 minutes."
          description: >-
            The server has stopped, is unreachable, or is still loading its model, during which /metrics answers 503.
            GET /health on that replica gives the cause if the process is running. Otherwise, read the end of its log.

      - alert: HiltNoReplicas
        expr: absent(trtllm_model_loaded{engine_type="hilt"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No Hilt server is reporting metrics."
          description: >-
            Every replica is down or loading, or Prometheus has no Hilt targets. Check Prometheus's list of targets,
            and then GET /health on a replica.

      - alert: HiltModelFailed
        expr: trtllm_model_failed{engine_type="hilt"} == 1
        labels: {severity: critical}
        annotations:
          summary: "The engine of {{ $labels.model_name }} on {{ $labels.instance }} has died or hung."
          description: >-
            Every request for this model gets a 500 from this replica. GET /health and the log give the cause. A server
            exits only when all its models have failed, so restart it, or unload the model and load it again.

      - alert: HiltServerErrors
        expr: |
          sum by (instance, model_name) (rate(trtllm_request_error_total{engine_type="hilt", http_code=~"5.."}[5m]))
          / (
            sum by (instance, model_name) (rate(trtllm_request_success_total{engine_type="hilt"}[5m]))
            + sum by (instance, model_name) (rate(trtllm_request_error_total{engine_type="hilt"}[5m]))
          ) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} on {{ $labels.instance }}
            fail with a 5xx.
          description: >-
            A 500 means that the engine failed. A 503 means that the store failed, or that the server is shutting down.
            Search the replica's log for "status=5" and for errors.

      - alert: HiltBackendFallback
        expr: trtllm_backend_fallback{engine_type="hilt"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} has fallen back to {{ $labels.to }}."
          description: >-
            The server works, but slowly. "cpu" means that a GPU is present and unused, and "ampere" that Hopper's kernels
            failed their start-up check. GET /health gives the cause, and `hilt check --backend cuda` narrows it down.

      - alert: HiltDiskCacheFailing
        expr: rate(trtllm_kv_cache_disk_failures_total{engine_type="hilt"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk cache of {{ $labels.model_name }} on {{ $labels.instance }} keeps failing to read or write."
          description: >-
            Replies are still correct, but prompts are computed again. Check the free space and the permissions of
            kv_cache_config.disk_cache.path. The log has a warning with the cause.

  - name: hilt-capacity
    rules:
      - alert: HiltRequestsRejected
        expr: |
          sum by (model_name) (rate(trtllm_request_error_total{engine_type="hilt", http_code="429"}[5m]))
          / (
            sum by (model_name) (rate(trtllm_request_success_total{engine_type="hilt"}[5m]))
            + sum by (model_name) (rate(trtllm_request_error_total{engine_type="hilt"}[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} get a 429."
          description: >-
            If requests are also waiting in the queue, the server is overloaded and needs more replicas. If they are not,
            a tenant has probably reached its rate limit. The message of each 429 names the limit.

      - alert: HiltQueueBacklog
        expr: trtllm_num_requests_waiting{engine_type="hilt"} > trtllm_max_num_active_requests{engine_type="hilt"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests are waiting for {{ $labels.model_name }} on {{ $labels.instance }}."
          description: >-
            For 10 minutes, more requests have been waiting than can run at once. Add replicas. If the KV cache has room
            and the time per output token is acceptable, raising --max-batch-size also helps.

      - alert: HiltKvCacheTooSmall
        expr: |
          rate(trtllm_num_preemptions_total{engine_type="hilt"}[5m]) > 0.1
          and avg_over_time(trtllm_kv_cache_utilization{engine_type="hilt"}[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} on {{ $labels.instance }} is full, and requests are being preempted."
          description: >-
            A preempted request pauses, and may have to compute its tokens again. Enlarge the KV cache with
            kv_cache_config.max_tokens, store it in 8 bits with --kv-cache-dtype, or lower --max-batch-size.

      - alert: HiltSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (le, model_name) (
            rate(trtllm_time_to_first_token_seconds_bucket{engine_type="hilt"}[5m])
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 time to first token of {{ $labels.model_name }} is {{ $value | humanizeDuration }}."
          description: >-
            Compare it with the queue time on the dashboard. If the two are close, add replicas. If the queue time is
            short, prefill is slow: look for longer prompts, or for a fall in the prefix cache hit rate.

      - alert: HiltSlowOutputTokens
        expr: |
          histogram_quantile(0.95, sum by (le, model_name) (
            rate(trtllm_time_per_output_token_seconds_bucket{engine_type="hilt"}[5m])
          )) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 time per output token of {{ $labels.model_name }} is {{ $value | humanizeDuration }}."
          description: >-
            Streams are slow, usually because large batches or long prompts share their steps. Lower --max-batch-size or
            --step-time-s, quantize the model, or add replicas.

      - alert: HiltTenantRejected
        expr: |
          sum by (tenant) (rate(trtllm_tenant_request_error_total{engine_type="hilt", http_code="429"}[5m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The tenant {{ $labels.tenant }} gets a 429 {{ $value | humanize }} times a second."
          description: >-
            The tenant is over its requests_per_minute or tokens_per_minute, or over its share of a full queue. Ask the
            team to slow down or to use the Batch API, or raise its limits in the config file and send the server SIGHUP.
