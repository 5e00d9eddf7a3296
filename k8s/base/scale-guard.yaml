# Manifests from before a resize name fewer pods than the cluster now needs. This refuses them.
# `kubectl scale` goes through a subresource, which it does not match.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardwell # see scale-guard-fields.yaml
spec:
  matchConstraints:
    objectSelector:
      matchLabels:
        app.kubernetes.io/name: shardwell
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [statefulsets], operations: [UPDATE]}
  validations:
    - expression: object.spec.replicas >= oldObject.spec.replicas
      message: >-
        this would remove pods that may hold rows. Set PODS in the manifests to the number that run.
        To remove shards, run `shardwell resize` first, and then `kubectl scale`
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardwell # see scale-guard-fields.yaml
spec:
  policyName: shardwell # see scale-guard-fields.yaml
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: shardwell
