apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../base/shards
  - service.yaml
patches:
  - target: {kind: StatefulSet}
    patch: |-
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: shardwell
        labels:
          app.kubernetes.io/name: shardwell-serving
      spec:
        replicas: 1 # and SHARDWELL_SHARDS below; it need not be the training cluster's count
        serviceName: shardwell-serving
        volumeClaimTemplates: null
        selector:
          matchLabels:
            app.kubernetes.io/name: shardwell-serving
        template:
          metadata:
            labels:
              app.kubernetes.io/name: shardwell-serving
          spec:
            containers:
              - name: shard
                args: [serve, --read-only, --channel=prod]
                env:
                  - {name: SHARDWELL_SHARDS, value: "1"}
                  - name: POD_NAMESPACE # a patch's variables go first, and the next ones need this
                  - name: SHARDWELL_PEERS
                    value: $(SCHEME)://shardwell-serving-{shard}.shardwell-serving.$(POD_NAMESPACE).svc:8470
                  - {name: SHARDWELL_URL, value: "$(SCHEME)://shardwell-serving:8470"}
                  - {name: SHARDWELL_DATA_DIR, value: ""}
                  - {name: SHARDWELL_SAVE_EVERY, value: ""}
                  - {name: SHARDWELL_PUBLISH, value: ""}
                volumeMounts:
                  - {mountPath: /data, $patch: delete}
                  - {mountPath: /checkpoints, name: checkpoints, readOnly: true}
  - target: {kind: StatefulSet}
    options: {allowNameChange: true}
    patch: |-
      - {op: replace, path: /metadata/name, value: shardwell-serving}
