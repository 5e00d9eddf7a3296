# docs/operations.md says what to do for each. They expect one cluster, as the job "shardwell".
groups:
  - name: shardwell
    rules:
      - alert: ShardwellShardDown
        # A deleted pod leaves DNS, so it is missed by the count and not by its own `up`.
        expr: |
          sum(shardwell_primary{job="shardwell"} * on (instance) up) < max(shardwell_shards{job="shardwell"})
          or absent(up{job="shardwell"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Not every shard has a primary that answers.
      - alert: ShardwellRowsLost
        expr: |
          (sum by (instance) (shardwell_table_rows) or 0 * sum by (instance) (shardwell_shards))
          < max_over_time(sum by (instance) (shardwell_table_rows)[6h:1m]) / 4
          and on (instance) changes(process_start_time_seconds{job="shardwell"}[6h]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} restarted and has under a quarter of its rows."
      - alert: ShardwellNoBackup
        expr: shardwell_backup_in_step == 0 and shardwell_primary == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no backup that could take over."
      - alert: ShardwellDiskFull
        expr: increase(shardwell_refusals_total{code="disk_full"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its log, and refuses writes."
      - alert: ShardwellServingStale
        expr: shardwell_serving_lag_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a model that is over half an hour old."
      - alert: ShardwellMemoryLow
        expr: process_resident_memory_bytes{job="shardwell"} / shardwell_rows_limit_bytes > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} will soon refuse new rows."
      - alert: ShardwellRefusingRows
        expr: increase(shardwell_refusals_total{code="out_of_memory"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is full, and refuses new rows."
      - alert: ShardwellCheckpointOld
        expr: |
          shardwell_checkpoint_age_seconds > 6 * 3600
          and on () sum(increase(shardwell_keys_total{operation="push"}[6h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Training has gone on with no checkpoint for six hours.
      - alert: ShardwellStoreFailing
        expr: increase(shardwell_refusals_total{code=~"store_failed|checkpoint_damaged"}[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A save or load failed on {{ $labels.instance }}: {{ $labels.code }}."
      - alert: ShardwellOverloaded
        expr: |
          rate(shardwell_refusals_total{code="busy"}[5m]) > 0.1
          or on (instance) histogram_quantile(0.99, sum by (instance, le) (
            rate(shardwell_request_seconds_bucket{operation=~"Pull|Push"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away or is slow to answer."
      - alert: ShardwellKeysSkewed
        expr: |
          max by (table) (shardwell_table_rows{kind!="dense"} > 100000)
          / avg by (table) (shardwell_table_rows{kind!="dense"}) > 1.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One shard holds far more than its share of {{ $labels.table }}."
      - alert: ShardwellInternalErrors
        expr: increase(shardwell_refusals_total{code="internal"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed a request through a fault of its own."
