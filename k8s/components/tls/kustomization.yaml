# TLS from the Secret shardwell-tls, which holds tls.crt, tls.key and ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: shardwell
    behavior: merge
    literals:
      - SCHEME=https
  - name: shardwell-client
    behavior: merge
    options: {disableNameSuffixHash: true}
    literals:
      - SHARDWELL_URL=https://shardwell:8470
      - SHARDWELL_CA=/secrets/tls/ca.crt
patches:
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
                env:
                  - {name: SHARDWELL_TLS_CERT, value: /secrets/tls/tls.crt}
                  - {name: SHARDWELL_TLS_KEY, value: /secrets/tls/tls.key}
                startupProbe: {httpGet: {scheme: HTTPS}}
                readinessProbe: {httpGet: {scheme: HTTPS}}
                livenessProbe: {httpGet: {scheme: HTTPS}}
                volumeMounts:
                  - {name: tls, mountPath: /secrets/tls, readOnly: true}
            volumes:
              - name: tls
                secret: {secretName: shardwell-tls, defaultMode: 0440}
