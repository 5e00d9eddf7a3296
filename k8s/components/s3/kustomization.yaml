# Checkpoints in S3. The Secret shardwell-s3 holds SHARDWELL_CHECKPOINTS and the AWS_ variables.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: shardwell-checkpoints
  - target: {kind: StatefulSet}
    patch: |-
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: shardwell
      spec:
        template:
          spec:
            containers:
              - name: shard
                volumeMounts:
                  - {mountPath: /checkpoints, $patch: delete}
            volumes:
              - {name: checkpoints, $patch: delete}
  - target: {kind: StatefulSet}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value:
          secretRef: {name: shardwell-s3}
