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
      - names: [_api._tcp.shardwell]
    relabel_configs: &by_pod
      - source_labels: [__address__]
        regex: ([^.]+)\..*
        target_label: instance
  # With the serving overlay, add:
  # - job_name: shardwell-serving
  #   authorization: {credentials_file: /secrets/tokens/read}
  #   dns_sd_configs: [{names: [_api._tcp.shardwell-serving]}]
  #   relabel_configs: *by_pod
