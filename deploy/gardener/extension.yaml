# Registers Slipway for gVisor with gardener-operator. Apply it to the garden's runtime cluster.
# It has the name of upstream's registration, so that it takes that one's place in one step.
apiVersion: operator.gardener.cloud/v1alpha1
kind: Extension
metadata:
  name: runtime-gvisor
  annotations:
    security.gardener.cloud/pod-security-enforce: restricted
spec:
  resources:
    - {kind: ContainerRuntime, type: gvisor}
  deployment:
    extension:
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
