global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: shardwell
    # With the tls component, add:
    # scheme: https
    # tls_config: {ca_file: /secrets/tls/ca.crt, server_name: shardwell}
    authorization:
      credentials_file: /secrets/tokens/read
    dns_sd_configs:
      - names: [_api._tcp.shardwell, _api._tcp.shardwell-serving] # the second need not exist
    relabel_configs:
      - source_labels: [__address__]
        regex: ([^.]+)\..*
        target_label: instance
      - source_labels: [__meta_dns_name]
        regex: _api\._tcp\.(.*)
        target_label: job
