# The base with scheduled saves that publish themselves, and a cluster that serves that channel.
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
      - SHARDWELL_PUBLISH=prod # the channel in shards/kustomization.yaml
