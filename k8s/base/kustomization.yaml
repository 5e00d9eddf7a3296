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
  - scale-guard.yaml
configurations:
  - scale-guard-fields.yaml

configMapGenerator:
  - name: shardwell
    literals:
      # Set both counts before the first start. After it, the data folders know how many shards
      # there are, and only PODS changes: see "Change the shard count" in docs/kubernetes.md.
      - SHARDWELL_SHARDS=2
      - PODS=2
      - SHARDWELL_CHECKPOINTS=/checkpoints
      - SHARDWELL_DATA_DIR=/data
      - SHARDWELL_SAVE_EVERY=3600 # the data folders survive a restart, but not a lost volume
      - SCHEME=http
  - name: shardwell-client
    options: {disableNameSuffixHash: true}
    literals:
      - SHARDWELL_URL=http://shardwell:8470
      - SHARDWELL_DEADLINE=600 # a pod that moves to another node can take minutes

replacements:
  - source: {kind: ConfigMap, name: shardwell, fieldPath: data.PODS}
    targets:
      - select: {kind: StatefulSet}
        fieldPaths: [spec.replicas]
