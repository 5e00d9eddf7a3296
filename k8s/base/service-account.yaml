apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardwell
automountServiceAccountToken: false
