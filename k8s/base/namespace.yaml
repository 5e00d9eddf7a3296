apiVersion: v1
kind: Namespace
metadata:
  name: shardwell
  labels:
    shardwell/keep: "true" # scale-guard.yaml refuses to delete it, and so the claims in it
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
