apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardwell
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shardwell
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: api
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shardwell
        - podSelector:
            matchLabels:
              shardwell/client: "true"
        - namespaceSelector:
            matchLabels:
              shardwell/client: "true"
