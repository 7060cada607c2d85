apiVersion: 1
datasources:
  - name: Tempo
    uid: tempo
    type: tempo
    access: proxy
    url: http://tempo:3200
    isDefault: true
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    jsonData:
      timeInterval: 15s
      # Makes each exemplar on a graph a link to its trace.
      exemplarTraceIdDestinations:
        - name: trace_id
          datasourceUid: tempo
