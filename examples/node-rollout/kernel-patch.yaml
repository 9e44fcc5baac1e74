# Patch the workers' kernel, one canary first, and reboot those that need it.
apiVersion: slipway.dev/v1alpha1
kind: NodeRollout
metadata:
  name: kernel-patch
spec:
  nodeSelector:
    matchExpressions:
      - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
  packages: [linux-image-amd64]  # On Ubuntu it is linux-generic, and on Red Hat's family kernel.
  reboot: IfRequired
  policy:
    canary: 1
    gates: [canary]
    maxUnavailable: 25%
    drainTimeout: 20m
