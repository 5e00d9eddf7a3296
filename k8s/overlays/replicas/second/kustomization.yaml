# Each shard's second replica: the pods shardwell-b-0, shardwell-b-1, ...
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../base/shards
patches:
  - target: {kind: StatefulSet}
    options: {allowNameChange: true}
    patch: |-
      - {op: replace, path: /metadata/name, value: shardwell-b}
      - {op: replace, path: /spec/selector/matchLabels/shardwell~1replica, value: "1"}
      - {op: replace, path: /spec/template/metadata/labels/shardwell~1replica, value: "1"}
