apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs: {app.kubernetes.io/name: app-supervisor}
    includeSelectors: true

resources:
  - deployment.yaml
  - services.yaml
  - scaling.yaml

# The name carries a hash of the file, so a change to it rolls the pods.
configMapGenerator:
  - name: app-supervisor
    files: [apps.toml]

images:
  - name: app-supervisor
    newTag: "0.3.0"
