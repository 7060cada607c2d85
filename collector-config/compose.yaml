# For one machine: nothing here has a secret password, so ports are published on loopback only.
name: otel-infer

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/collector-jaeger.yaml, --config=/etc/also-tempo.yaml]
    environment:
      LISTEN_HOST: 0.0.0.0
      JAEGER_ENDPOINT: jaeger:14317
      TEMPO_ENDPOINT: tempo:24317
    volumes:
      - ./collector-jaeger.yaml:/etc/collector-jaeger.yaml:ro
      - ./compose/also-tempo.yaml:/etc/also-tempo.yaml:ro
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger, tempo]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/jaeger.yaml]
    environment:
      LISTEN_HOST: 0.0.0.0
    volumes:
      - ./jaeger.yaml:/etc/jaeger.yaml:ro
    ports: ["127.0.0.1:16686:16686"]

  tempo:
    image: grafana/tempo:2.9.0
    command: [-config.file=/etc/tempo.yaml]
    volumes:
      - ./compose/tempo.yaml:/etc/tempo.yaml:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --enable-feature=exemplar-storage]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]
    depends_on: [collector]

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      # Anyone may view the dashboard. For Explore, sign in as admin, with the password admin.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./compose/grafana.yaml:/etc/grafana/provisioning/datasources/otel-infer.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/otel-infer.yaml:ro
      - ./dashboard.json:/etc/dashboards/otel-infer.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus, tempo]
