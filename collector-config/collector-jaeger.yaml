# Collector to Jaeger. Jaeger's default OTLP port is the Collector's own, so this expects 14317.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  # Near the limit it refuses requests, which otel-infer sends again.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:MEMORY_LIMIT_MIB:-512}

exporters:
  prometheus:
    endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:PROMETHEUS_PORT:-8889}
    enable_open_metrics: true # The older format has no exemplars, which lead to traces.
  otlp_grpc:
    endpoint: ${env:JAEGER_ENDPOINT:-127.0.0.1:14317}
    tls:
      insecure: ${env:JAEGER_INSECURE:-true}
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 5m
    sending_queue:
      # True answers the sender only after delivery, so a Collector that is killed loses nothing.
      wait_for_result: ${env:WAIT_FOR_RESULT:-false}
      # In bytes, because a gRPC receiver refuses more than 4 MiB however few the spans.
      sizer: bytes
      queue_size: 67108864
      batch:
        flush_timeout: 200ms
        min_size: 1048576
        max_size: 3145728

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
