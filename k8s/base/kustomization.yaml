apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardwell
resources:
  - namespace.yaml
  - service.yaml
  - service-account.yaml
  - shards
  - checkpoints.yaml
  - disruption-budget.yaml
  - network-policy.yaml

configMapGenerator:
  - name: shardwell
    literals:
      # The only place that has the count. To change it, see docs/operations.md.
      - SHARDWELL_SHARDS=2
      - SHARDWELL_CHECKPOINTS=/checkpoints
      - SHARDWELL_DATA_DIR=/data
      - SCHEME=http
  - name: shardwell-client
    options: {disableNameSuffixHash: true}
    literals:
      - SHARDWELL_URL=http://shardwell:8470

replacements:
  - source: {kind: ConfigMap, name: shardwell, fieldPath: data.SHARDWELL_SHARDS}
    targets:
      - select: {kind: StatefulSet}
        fieldPaths: [spec.replicas]
