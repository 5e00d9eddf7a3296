apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardwell
spec:
  # An evicted shard loses its rows, so a drain waits for an operator to save and delete the pod.
  maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: shardwell
