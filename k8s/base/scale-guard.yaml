# Refuses two requests that would lose data:
# - Applying manifests from before a resize, which name fewer pods than the cluster now needs.
#   `kubectl scale` goes through a subresource, which it does not match.
# - Deleting the namespace or the checkpoints' claim, as `kubectl delete -k` tries to.
# No policy can refuse the deletion of a policy, so finalizers keep this one in force for a second
# `kubectl delete -k`. "Delete the data too" in docs/kubernetes.md removes it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardwell # see scale-guard-fields.yaml
  labels:
    shardwell/keep: "true"
  finalizers: [shardwell/keep]
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [statefulsets], operations: [UPDATE]}
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces, persistentvolumeclaims]
        operations: [DELETE]
  variables:
    - name: labels
      expression: "has(oldObject.metadata.labels) ? oldObject.metadata.labels : {}"
  validations:
    - expression: >-
        request.operation != 'UPDATE'
        || variables.labels[?'app.kubernetes.io/name'] != optional.of('shardwell')
        || object.spec.replicas >= oldObject.spec.replicas
      message: >-
        this would remove pods that may hold rows. Set PODS in the manifests to the number that run.
        To remove shards, run `shardwell resize` first, and then `kubectl scale`
    # A namespace whose deletion was allowed takes its claims with it.
    - expression: >-
        request.operation != 'DELETE'
        || !('shardwell/keep' in variables.labels)
        || (namespaceObject != null && has(namespaceObject.metadata.deletionTimestamp))
      reason: Forbidden
      message: >-
        it is kept, because it holds Shardwell's stored data. To destroy that, see
        "Delete the data too" in docs/kubernetes.md
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardwell # see scale-guard-fields.yaml
  labels:
    shardwell/keep: "true"
  finalizers: [shardwell/keep]
spec:
  policyName: shardwell # see scale-guard-fields.yaml
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: shardwell
