# A plain `kubectl delete -k` deletes this claim, and usually the checkpoints with it.
# "Remove a cluster" in docs/kubernetes.md uses the label to keep it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardwell-checkpoints
  labels:
    shardwell/keep: "true"
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
