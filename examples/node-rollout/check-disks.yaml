# Have each worker check its file systems at a reboot, one canary first.
apiVersion: slipway.dev/v1alpha1
kind: NodeRollout
metadata:
  name: check-disks
spec:
  nodeSelector:
    matchExpressions:
      - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
  steps:
    - name: ask for a check at the next boot
      command: [touch, /forcefsck]
  reboot: Always
  policy:
    canary: 1
    gates: [canary]
    maxUnavailable: 25%
    drainTimeout: 20m
