apiVersion: v1
kind: Service
metadata:
  name: shardwell-serving
spec:
  clusterIP: None
  ipFamilyPolicy: PreferDualStack
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: shardwell-serving
  ports:
    - {name: api, port: 8470, targetPort: api}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardwell-serving
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shardwell-serving
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: api
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: shardwell-serving
        - podSelector:
            matchLabels:
              shardwell/client: "true"
        - namespaceSelector:
            matchLabels:
              shardwell/client: "true"
