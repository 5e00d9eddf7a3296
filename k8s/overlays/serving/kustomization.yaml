# The base with scheduled saves, and beside it a cluster that serves them, at shardwell-serving.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardwell
resources:
  - ../../base
  - shards
configMapGenerator:
  - name: shardwell
    behavior: merge
    literals:
      - SHARDWELL_SAVE_EVERY=60
