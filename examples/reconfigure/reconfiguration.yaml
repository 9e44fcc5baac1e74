# For kubectl or Git. It runs once, so give the next change another name.
apiVersion: slipway.dev/v1alpha1
kind: Reconfiguration
metadata:
  name: parallel-pulls
spec:
  clusterConfiguration:
    apiServer:
      extraArgs:
        - {name: event-ttl, $patch: delete}
  kubeletConfiguration:
    serializeImagePulls: false
    maxParallelImagePulls: 4
  policy:
    canary: 1
    maxUnavailable: 20%
