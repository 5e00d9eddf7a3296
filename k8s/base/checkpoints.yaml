apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardwell-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
