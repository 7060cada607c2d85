# Prometheus rules for otel-infer's metrics. docs/viewing.md describes them.
# Put the address of your copy of the manual in place of `docs/` in each runbook_url.
groups:
  - name: otel-infer
    rules:
      # A counter first appears with a count already in it, which increase() would miss. So a series
      # that is new in the window counts whole, and only an older one counts by its increase.
      - record: model:infer_runs:increase10m
        expr: |
          sum by (job, infer_model_name, infer_step_kind, infer_time_kind, error_type) (
            (max_over_time(infer_run_duration_seconds_count[10m])
              unless last_over_time(infer_run_duration_seconds_count[1h] offset 10m))
            or increase(infer_run_duration_seconds_count[10m])
          )
      # A slow launch may be hidden behind the device's work, unless it waited for the device.
      - record: cause:infer_run_slow:increase10m
        expr: |
          sum by (job, infer_model_name, infer_slow_cause) (
            (
              (max_over_time(infer_run_slow_total[10m])
                unless last_over_time(infer_run_slow_total[1h] offset 10m))
              or increase(infer_run_slow_total[10m])
            )
            unless last_over_time(
              infer_run_slow_total{infer_time_kind="launch", infer_slow_cause!="device"}[10m])
          )
      - record: destination:infer_spans_dropped:increase10m
        expr: |
          sum by (job, infer_destination) (
            (max_over_time(infer_spans_dropped_total[10m])
              unless last_over_time(infer_spans_dropped_total[1h] offset 10m))
            or increase(infer_spans_dropped_total[10m])
          )
      - record: destination:infer_spans_exported:increase10m
        expr: |
          sum by (job, infer_destination) (
            (max_over_time(infer_spans_exported_total[10m])
              unless last_over_time(infer_spans_exported_total[1h] offset 10m))
            or increase(infer_spans_exported_total[10m])
          )
      # `> 0` leaves out an idle model, whose NaN would spoil any average that included it.
      # A launch's time is not the model's, so it is left out too.
      - record: model:infer_run_duration_seconds:mean10m
        expr: |
          sum by (job, infer_model_name, infer_step_kind, infer_time_kind) (
            rate(infer_run_duration_seconds_sum{error_type="", infer_time_kind!="launch"}[10m]))
          / (sum by (job, infer_model_name, infer_step_kind, infer_time_kind) (
            rate(infer_run_duration_seconds_count{error_type=""}[10m])) > 0)

      # At any load, requests overlap by chance, and a few wait behind the server's own threads.
      # Too much of that is the finding short_of_cores.
      - alert: InferenceRunsSlow
        expr: |
          (cause:infer_run_slow:increase10m{infer_slow_cause!~"overload|cpu_wait"} >= 5)
          / on (job, infer_model_name) group_left ()
          sum by (job, infer_model_name) (model:infer_runs:increase10m)
          > 0.02
          or
          (cause:infer_run_slow:increase10m{infer_slow_cause="cpu_wait"} >= 5)
          / on (job, infer_model_name) group_left ()
          sum by (job, infer_model_name) (model:infer_runs:increase10m)
          > 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the runs of {{ $labels.infer_model_name }}
            in {{ $labels.job }} were slow, with the cause {{ $labels.infer_slow_cause }}.
          runbook_url: docs/troubleshooting.md#{{ $labels.infer_slow_cause }}

      - alert: InferenceFindingHolds
        expr: max by (job, infer_model_name, infer_finding_kind) (infer_finding_active) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.infer_model_name }} in {{ $labels.job }}
            has the finding {{ $labels.infer_finding_kind }}.
          runbook_url: docs/troubleshooting.md#{{ $labels.infer_finding_kind }}

      # The finding `slower` compares a process only with its own past, and so misses a deploy.
      - alert: InferenceLatencyRisen
        expr: |
          model:infer_run_duration_seconds:mean10m
          / avg_over_time(model:infer_run_duration_seconds:mean10m[1h] offset 30m)
          > 2
          and ignoring (error_type) model:infer_runs:increase10m{error_type=""} >= 100
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Runs of {{ $labels.infer_model_name }} in {{ $labels.job }}
            take {{ $value | printf "%.1f" }} times as long as they did an hour ago.
          runbook_url: docs/troubleshooting.md#latency-has-risen

      - alert: InferenceRunsFailing
        expr: |
          (sum by (job, infer_model_name) (model:infer_runs:increase10m{error_type!=""}) >= 5)
          / sum by (job, infer_model_name) (model:infer_runs:increase10m)
          > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the runs of {{ $labels.infer_model_name }}
            in {{ $labels.job }} failed.
          runbook_url: docs/troubleshooting.md#failed-runs

      # `recorder` counts calls that made no span. It exports none, so one such call would be 100%.
      - alert: InferenceSpansDropped
        expr: |
          destination:infer_spans_dropped:increase10m{infer_destination!="recorder"}
          / (destination:infer_spans_dropped:increase10m
            + destination:infer_spans_exported:increase10m)
          > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }} dropped {{ $value | humanizePercentage }} of its spans
            for the destination {{ $labels.infer_destination }}.
          runbook_url: docs/troubleshooting.md#dropped-spans
