apiVersion: v1
kind: Service
metadata:
  name: shardwell
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  # A shard's name must resolve while it starts, and when a busy one misses a probe.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: shardwell
  ports:
    - {name: api, port: 8470, targetPort: api}
