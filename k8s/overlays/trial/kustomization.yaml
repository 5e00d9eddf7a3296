# For one node, as in kind or minikube, whose storage has no ReadWriteMany and needs none.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardwell
resources:
  - ../../base
patches:
  - target: {kind: PersistentVolumeClaim} # there is none with the s3 component
    patch: |-
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: shardwell-checkpoints
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
  - patch: |-
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: shardwell
      spec:
        template:
          spec:
            containers:
              - name: shard
                resources:
                  requests: {cpu: 100m, memory: 512Mi}
                  limits: {memory: 1Gi}
  - target: {kind: StatefulSet}
    patch: |-
      - op: replace
        path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage
        value: 5Gi
