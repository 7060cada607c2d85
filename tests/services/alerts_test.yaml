# For `promtool test rules`: what takes minutes to show, and what must not raise an alert.
rule_files: [../../collector-config/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: only a cause that slows many runs, and a large enough share of them, raises an alert
    interval: 1m
    input_series:
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="m"}
        values: 0+100x40
      - series: infer_run_slow_total{job="s", infer_model_name="m", infer_slow_cause="gc"}
        values: 0+5x20 100x20
      - series: infer_run_slow_total{job="s", infer_model_name="m", infer_slow_cause="gil"}
        values: 0+1x40
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="new"}
        values: 3x40
      - series: infer_run_slow_total{job="s", infer_model_name="new", infer_slow_cause="first_run"}
        values: 1x40
    alert_rule_test:
      - { eval_time: 5m, alertname: InferenceRunsSlow }
      - eval_time: 20m
        alertname: InferenceRunsSlow
        exp_alerts:
          - exp_labels: { severity: warning, job: s, infer_model_name: m, infer_slow_cause: gc }
            exp_annotations:
              summary: 5% of the runs of m in s were slow, with the cause gc.
              runbook_url: docs/troubleshooting.md#gc
      - { eval_time: 30m, alertname: InferenceRunsSlow }

  - name: one burst of failures counts, though its series begins with it and never grows
    interval: 1m
    input_series:
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="m"}
        values: 0+18x40
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="m", error_type="OSError"}
        values: _x20 20x20
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="busy"}
        values: 0+1000x40
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="busy", error_type="OSError"}
        values: 0+5x40
    alert_rule_test:
      - eval_time: 26m
        alertname: InferenceRunsFailing
        exp_alerts:
          - exp_labels: { severity: critical, job: s, infer_model_name: m }
            exp_annotations:
              summary: 10% of the runs of m in s failed.
              runbook_url: docs/troubleshooting.md#failed-runs
      - { eval_time: 31m, alertname: InferenceRunsFailing }

  - name: drops raise an alert, but old ones do not when the Collector comes back
    interval: 1m
    input_series:
      - series: infer_spans_exported_total{job="s", infer_destination="otlp"}
        values: 0+900x50
      - series: infer_spans_dropped_total{job="s", infer_destination="otlp"}
        values: 0+100x50
      - series: infer_spans_exported_total{job="s", infer_destination="recorder"}
        values: 0x50
      - series: infer_spans_dropped_total{job="s", infer_destination="recorder"}
        values: 0+1x50
      - series: infer_spans_exported_total{job="rare", infer_destination="otlp"}
        values: 0+900x50
      - series: infer_spans_dropped_total{job="rare", infer_destination="otlp"}
        values: 0+1x50
      - series: infer_spans_exported_total{job="old", infer_destination="otlp"}
        values: 0+900x14 stale _x19 31500+900x15
      - series: infer_spans_dropped_total{job="old", infer_destination="otlp"}
        values: 5000x14 stale _x19 5000x15
    alert_rule_test:
      - eval_time: 42m
        alertname: InferenceSpansDropped
        exp_alerts:
          - exp_labels: { severity: warning, job: s, infer_destination: otlp }
            exp_annotations:
              summary: s dropped 10% of its spans for the destination otlp.
              runbook_url: docs/troubleshooting.md#dropped-spans

  - name: a lasting rise in latency raises an alert after an idle spell too, but not on a few runs
    interval: 1m
    input_series:
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="m"}
        values: 0+100x30 3000x19 3100+100x100
      - series: infer_run_duration_seconds_sum{job="s", infer_model_name="m"}
        values: 0+1x30 30x19 31+1x39 73+3x60
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="steady"}
        values: 0+100x150
      - series: infer_run_duration_seconds_sum{job="s", infer_model_name="steady"}
        values: 0+1x150
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="quiet"}
        values: 0+1x150
      - series: infer_run_duration_seconds_sum{job="s", infer_model_name="quiet"}
        values: 0+1x90 93+3x60
    alert_rule_test:
      - { eval_time: 100m, alertname: InferenceLatencyRisen }
      - eval_time: 110m
        alertname: InferenceLatencyRisen
        exp_alerts:
          - exp_labels: { severity: warning, job: s, infer_model_name: m }
            exp_annotations:
              summary: Runs of m in s take 3.0 times as long as they did an hour ago.
              runbook_url: docs/troubleshooting.md#latency-has-risen

  - name: a finding raises an alert while any process has it, and runs that overlap raise none
    interval: 1m
    input_series:
      - series: infer_finding_active{job="s", instance="a", infer_model_name="m", infer_finding_kind="padding"}
        values: 1x10 0x10
      - series: infer_finding_active{job="s", instance="b", infer_model_name="m", infer_finding_kind="padding"}
        values: 0x20
      - series: infer_finding_active{job="s", instance="a", infer_model_name="m", infer_finding_kind="slower"}
        values: 0x6 1x1 0x12
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="m"}
        values: 0+100x20
      - series: infer_run_slow_total{job="s", infer_model_name="m", infer_slow_cause="overload"}
        values: 0+20x20
      - series: infer_run_slow_total{job="s", infer_model_name="m", infer_slow_cause="cpu_wait"}
        values: 0+5x20
    alert_rule_test:
      - eval_time: 8m
        alertname: InferenceFindingHolds
        exp_alerts:
          - exp_labels: { severity: warning, job: s, infer_model_name: m, infer_finding_kind: padding }
            exp_annotations:
              summary: m in s has the finding padding.
              runbook_url: docs/troubleshooting.md#padding
      - { eval_time: 12m, alertname: InferenceFindingHolds }
      - { eval_time: 20m, alertname: InferenceRunsSlow }

  - name: a launch's time raises no alert, unless the host waited for the device
    interval: 1m
    input_series:
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="m", infer_time_kind="launch"}
        values: 0+100x150
      - series: infer_run_duration_seconds_sum{job="s", infer_model_name="m", infer_time_kind="launch"}
        values: 0+1x90 93+3x60
      - series: infer_run_slow_total{job="s", infer_model_name="m", infer_slow_cause="gc", infer_time_kind="launch"}
        values: 0+5x40
      - series: infer_run_slow_total{job="s", infer_model_name="m", infer_slow_cause="device", infer_time_kind="launch"}
        values: 0+5x40
      - series: infer_run_duration_seconds_count{job="s", infer_model_name="timed", infer_time_kind="device"}
        values: 0+100x150
      - series: infer_run_duration_seconds_sum{job="s", infer_model_name="timed", infer_time_kind="device"}
        values: 0+1x90 93+3x60
    alert_rule_test:
      - eval_time: 20m
        alertname: InferenceRunsSlow
        exp_alerts:
          - exp_labels: { severity: warning, job: s, infer_model_name: m, infer_slow_cause: device }
            exp_annotations:
              summary: 5% of the runs of m in s were slow, with the cause device.
              runbook_url: docs/troubleshooting.md#device
      - eval_time: 110m
        alertname: InferenceLatencyRisen
        exp_alerts:
          - exp_labels: { severity: warning, job: s, infer_model_name: timed, infer_time_kind: device }
            exp_annotations:
              summary: Runs of timed in s take 3.0 times as long as they did an hour ago.
              runbook_url: docs/troubleshooting.md#latency-has-risen
