# Two replicas of each shard, on different nodes. It needs Kubernetes 1.31 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardwell
resources:
  - ../../base
  - second
  - leases.yaml
patches:
  - target: {kind: PodDisruptionBudget}
    patch: |-
      - {op: replace, path: /spec/maxUnavailable, value: 1}
  - target: {kind: StatefulSet}
    patch: |-
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: any
      spec:
        template:
          spec:
            automountServiceAccountToken: true
            affinity:
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels:
                        app.kubernetes.io/name: shardwell
                    matchLabelKeys: [apps.kubernetes.io/pod-index]
            containers:
              - name: shard
                env:
                  - name: POD_NAMESPACE # a patch's variables go first, and the next one needs this
                  - name: SHARDWELL_PEERS
                    value: $(SCHEME)://shardwell-{shard}.shardwell.$(POD_NAMESPACE).svc:8470|$(SCHEME)://shardwell-b-{shard}.shardwell.$(POD_NAMESPACE).svc:8470
                  - {name: SHARDWELL_LEASE, value: shardwell}
                  - name: SHARDWELL_REPLICA
                    valueFrom:
                      fieldRef:
                        fieldPath: metadata.labels['shardwell/replica']
replacements:
  - source: {kind: ConfigMap, name: shardwell, fieldPath: data.PODS}
    targets:
      - select: {kind: StatefulSet}
        fieldPaths: [spec.replicas]
