# docs/monitoring.md says what to do for each.
# Training shards are the job "shardwell", and read-only ones "shardwell-serving". A Prometheus that
# watches several clusters tells them apart by the label `namespace`.
groups:
  - name: shardwell
    rules:
      - alert: ShardwellShardDown
        # A deleted pod leaves DNS, so it is missed by the count and not by its own `up`.
        # A spare may know an earlier count.
        expr: |
          sum by (job, namespace) (
            shardwell_primary{job="shardwell"} and up == 1 unless shardwell_ready == 0)
          < max by (job, namespace) (shardwell_shards unless shardwell_member == 0)
          or count by (job, namespace) (
            shardwell_shards{job="shardwell-serving"} and up == 1 unless shardwell_ready == 0)
          < max by (job, namespace) (shardwell_shards)
          or (
            group by (job, namespace) (last_over_time(up{job=~"shardwell|shardwell-serving"}[1h]))
            unless group by (job, namespace) (shardwell_shards and up == 1 unless shardwell_ready == 0))
          or absent_over_time(up{job="shardwell"}[1h])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Not every shard of {{ $labels.job }} has a primary that answers."
      - alert: ShardwellTooFewPods
        # A pod that exists and does not answer has `up` 0, and is only down.
        expr: |
          max by (job, namespace) (shardwell_shards{job="shardwell"} unless shardwell_member == 0)
          > max by (job, namespace) (shardwell_shard) + 1
          unless on (job, namespace) up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The cluster has {{ $value }} shards, and the last has no pod. Was it scaled down before a resize?"
      - alert: ShardwellRowsLost
        # Rows times shards, which a resize leaves the same.
        expr: |
          (sum without (table, kind) (shardwell_table_rows) or 0 * shardwell_shards) * shardwell_shards
          < max_over_time((sum without (table, kind) (shardwell_table_rows) * shardwell_shards)[6h:1m]) / 4
          and changes(process_start_time_seconds{job="shardwell"}[6h]) > 0
          unless shardwell_primary == 0 unless shardwell_ready == 0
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
          summary: "{{ $labels.instance }} has no room on disk, and refuses writes."
      - alert: ShardwellDiskFailed
        expr: increase(shardwell_refusals_total{code="disk_failed"}[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not write or sync its data folder."
      - alert: ShardwellTableDamaged
        expr: shardwell_damaged_tables > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a table that is damaged, or has lost writes."
      - alert: ShardwellServingStale
        expr: shardwell_serving_lag_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a model that is over half an hour old."
      - alert: ShardwellServingStuck
        expr: shardwell_serving_in_step == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot take the release that it should serve."
      - alert: ShardwellMemoryLow
        # A shard that spills keeps its memory full, and refuses rows once its cache is too small.
        expr: |
          process_resident_memory_bytes / shardwell_rows_limit_bytes > 0.85
          unless shardwell_spill_cache_limit_bytes / shardwell_rows_limit_bytes > 0.15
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
          and on (job, namespace) increase(shardwell_keys_total{operation="push"}[6h]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Training has gone on with no checkpoint for six hours.
      - alert: ShardwellScheduledSaveFailed
        expr: increase(shardwell_failed_saves_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A scheduled save, or its publishing, failed on {{ $labels.instance }}."
      - alert: ShardwellStoreFailing
        expr: increase(shardwell_refusals_total{code=~"store_failed|checkpoint_damaged"}[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A save, load or check failed on {{ $labels.instance }}: {{ $labels.code }}."
      - alert: ShardwellResizeStuck
        # Over all shards, since one that has copied its rows waits for the others.
        expr: |
          max by (job, namespace) (shardwell_resizing) == 1
          and sum by (job, namespace) (changes(shardwell_resize_copied[5m])) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A resize has made no progress for ten minutes or more.
      - alert: ShardwellChangeStuck
        expr: shardwell_pending_changes > 0 unless shardwell_resizing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A change to the cluster, such as a drop or a load, began half an hour ago and has not ended.
      - alert: ShardwellOverloaded
        expr: |
          sum without (code) (rate(shardwell_refusals_total{code="busy"}[5m])) > 0.1
          or histogram_quantile(0.99, sum without (operation) (
            rate(shardwell_request_seconds_bucket{operation=~"Pull|Push"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns requests away or is slow to answer."
      - alert: ShardwellKeysSkewed
        expr: |
          max by (job, namespace, table) (shardwell_table_rows{job="shardwell",kind!="dense"} > 100000)
          / avg by (job, namespace, table) (
            shardwell_table_rows unless ignoring (table, kind) shardwell_primary == 0) > 1.25
          unless on (job, namespace) shardwell_resizing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One shard holds far more than its share of {{ $labels.table }}."
      - alert: ShardwellInternalErrors
        expr: increase(shardwell_refusals_total{code="internal"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed a request through a fault of its own."
