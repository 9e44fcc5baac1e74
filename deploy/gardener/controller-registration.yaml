# The same as extension.yaml, for a landscape without gardener-operator. Apply it to the garden cluster.
apiVersion: core.gardener.cloud/v1
kind: ControllerDeployment
metadata:
  name: runtime-gvisor
helm:
  ociRepository:
    ref: registry.example.com/charts/slipway:0.3.0
  values:
    image: registry.example.com/slipway:0.3.0
    apis: {gardener: true, kubeadm: false, node-rollout: false, reconfigure: false}
    installCrds: false
    temporal:
      address: temporal.example.com:7233
    # For Temporal. Keep the one that its address needs.
    podLabels:
      networking.gardener.cloud/to-private-networks: allowed
      networking.gardener.cloud/to-public-networks: allowed
---
apiVersion: core.gardener.cloud/v1beta1
kind: ControllerRegistration
metadata:
  name: runtime-gvisor
  annotations:
    security.gardener.cloud/pod-security-enforce: restricted
spec:
  resources:
    - {kind: ContainerRuntime, type: gvisor}
  deployment:
    deploymentRefs:
      - name: runtime-gvisor
