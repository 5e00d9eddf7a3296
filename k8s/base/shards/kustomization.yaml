# Apart from the base, so that the replicas overlay can make a second set of them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
