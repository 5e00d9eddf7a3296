apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardwell-leases
rules:
  # The namespace is Shardwell's own, and RBAC cannot limit a create to some names.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardwell-leases
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardwell-leases}
subjects:
  - {kind: ServiceAccount, name: shardwell, namespace: shardwell}
