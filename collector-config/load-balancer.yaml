# Sends every span of a trace to the same gateway. It keeps no state, so run as many as you like.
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
  load_balancing:
    routing_key: traceID
    protocol: &protocol
      otlp:
        tls:
          insecure: ${env:GATEWAY_INSECURE:-true}
    resolver: &resolver
      # For gateways that come and go, use `dns: {hostname: NAME}` with a headless service.
      static:
        hostnames:
          - ${env:GATEWAY_1:-127.0.0.1:5317}
          - ${env:GATEWAY_2:-127.0.0.1:6317}
  # A process's counters must stay on one gateway, or Prometheus would count them once for each.
  load_balancing/metrics:
    routing_key: resource
    protocol: *protocol
    resolver: *resolver

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing/metrics]
