# A Prometheus that scrapes the shards and evaluates the alerts, and a dashboard for Grafana.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - deployment.yaml
configMapGenerator:
  - name: shardwell-prometheus
    files: [prometheus.yaml, alerts.yaml]
  - name: shardwell-dashboard
    files: [shardwell.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
