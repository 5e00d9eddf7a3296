apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardwell
spec:
  # Training pauses while a lone shard moves, so a drain waits for an operator to delete the pod.
  maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: shardwell
