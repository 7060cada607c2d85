# Tempo 2.9 in one container, on that container's disk.
server:
  http_listen_port: 3200

distributor:
  # Without this, a burst of over 20 MB is refused for good, and a Collector drops its backlog.
  retry_after_on_resource_exhausted: 5s
  receivers:
    otlp:
      protocols:
        grpc:
          endpoint: 0.0.0.0:24317 # The default is localhost, which no other container reaches.

storage:
  trace:
    backend: local
    wal:
      path: /var/tempo/wal
      # Spans older than this are filed under the time of their arrival, so a search misses them.
      # The default is 2m, but `otel-infer send`, a gateway and a backlog all deliver late.
      ingestion_time_range_slack: 24h
    local:
      path: /var/tempo/blocks

# TraceQL's metrics functions need the local-blocks processor.
metrics_generator:
  metrics_ingestion_time_range_slack: 24h # Older spans are left out. The default is 30s.
  storage:
    path: /var/tempo/generator/wal
  traces_storage:
    path: /var/tempo/generator/traces
    ingestion_time_range_slack: 24h
  processor:
    local_blocks:
      filter_server_spans: false # Operators are internal spans.
      flush_to_storage: true

overrides:
  defaults:
    metrics_generator:
      processors: [local-blocks]

usage_report:
  reporting_enabled: false
