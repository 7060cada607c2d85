global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: otel-collector
    # Keeps the service's name in `job` and its process's id in `instance`.
    honor_labels: true
    static_configs:
      - targets: ["collector:8889"]
    # Two gateways can derive series with the same labels from one process's spans.
    relabel_configs:
      - source_labels: [__address__]
        target_label: collector
