# A fleet's gateway: keeps slow and failed traces, and derives operator metrics from all of them.
# It must see every span of a trace, so put load-balancer.yaml in front of two or more.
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
    limit_mib: ${env:MEMORY_LIMIT_MIB:-2048}
  tail_sampling:
    # From a trace's first span. Longer than the slowest request plus the SDK's 5 s of batching.
    decision_wait: ${env:DECISION_WAIT:-15s}
    # At least the traces that begin within decision_wait, or some are dropped unjudged.
    num_traces: 50000
    # Spans that come late follow their trace's decision.
    decision_cache:
      sampled_cache_size: 500000
      non_sampled_cache_size: 500000
    policies:
      - name: slow
        type: latency
        latency:
          threshold_ms: ${env:SLOW_MS:-500}
      # The dashboard links to these. A first run is marked however long it took.
      - name: verdict
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.attributes["infer.slow.cause"] != nil and span.attributes["infer.slow.cause"] != "first_run"
      - name: failed
        type: status_code
        status_code:
          status_codes: [ERROR]
  # Drops all but operators.
  filter/operators:
    error_mode: ignore
    trace_conditions:
      - span.attributes["infer.operation.type"] == nil

connectors:
  span_metrics:
    namespace: infer.operator
    histogram:
      unit: s
      explicit:
        # The default buckets start at 2 ms, above nearly every operator.
        buckets: [2us, 5us, 10us, 25us, 50us, 100us, 250us, 500us, 1ms, 2500us, 10ms, 50ms, 250ms, 1s]
    dimensions:
      - name: infer.model.name
      - name: infer.backend
      - name: infer.operation.type
    # A span's name is its node's, and a model has thousands.
    exclude_dimensions: [span.name, span.kind, collector.instance.id]
    # One set of series for a service, however many processes it has, and at most this many.
    resource_metrics_key_attributes: [service.namespace, service.name]
    aggregation_cardinality_limit: 2000
    metrics_flush_interval: ${env:METRICS_INTERVAL:-15s}

exporters:
  prometheus:
    endpoint: ${env:LISTEN_HOST:-127.0.0.1}:${env:PROMETHEUS_PORT:-8889}
    enable_open_metrics: true # The older format has no exemplars, which lead to traces.
  # Jaeger or Tempo.
  otlp_grpc:
    endpoint: ${env:BACKEND_ENDPOINT:-127.0.0.1:14317}
    tls:
      insecure: ${env:BACKEND_INSECURE:-true}
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 5m
    sending_queue:
      # In bytes, because a gRPC receiver refuses more than 4 MiB however few the spans.
      sizer: bytes
      queue_size: 67108864
      batch:
        flush_timeout: 200ms
        min_size: 1048576
        max_size: 3145728

service:
  pipelines:
    traces/kept:
      receivers: [otlp]
      processors: [memory_limiter, tail_sampling]
      exporters: [otlp_grpc]
    # Apart from the sampler, so that the metrics count fast runs too.
    traces/operators:
      receivers: [otlp]
      processors: [memory_limiter, filter/operators]
      exporters: [span_metrics]
    metrics:
      receivers: [span_metrics]
      exporters: [prometheus]
    metrics/services:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
