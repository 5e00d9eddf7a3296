apiVersion: v1
kind: Namespace
metadata:
  name: shardwell
  labels:
    shardwell/keep: "true" # deleting the namespace deletes every claim in it: see checkpoints.yaml
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
