# Rows beyond the memory go to the data volume, which should be an SSD: see docs/disk.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: shardwell
    behavior: merge
    literals:
      - SHARDWELL_SPILL=true
      - SHARDWELL_MAX_DISK=160Gi # for 80 GiB of rows
patches:
  - target: {kind: StatefulSet, name: "shardwell(-b)?"}
    patch: |-
      - op: replace
        path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage
        value: 200Gi # also for the log and snapshots
