apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardwell-checkpoints
  labels:
    shardwell/keep: "true" # scale-guard.yaml refuses to delete it
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
