apiVersion: 1
providers:
  - name: otel-infer
    type: file
    options:
      path: /etc/dashboards
