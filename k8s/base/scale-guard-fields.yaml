# The scale guard is a cluster-wide object. Kustomize writes the namespace into these fields, here and
# in any overlay, so that each deployment has a guard of its own, and deletes only that one.
namespace:
  - {kind: ValidatingAdmissionPolicy, path: /metadata/name}
  - {kind: ValidatingAdmissionPolicyBinding, path: /metadata/name}
  - {kind: ValidatingAdmissionPolicyBinding, path: spec/policyName}
  - kind: ValidatingAdmissionPolicyBinding
    path: spec/matchResources/namespaceSelector/matchLabels/kubernetes.io\/metadata.name
