# For `slipway reconfigure -f`. Each document holds only what is to change.
kind: ClusterConfiguration
apiServer:
  certSANs: [api.example.com]
  extraArgs:
    event-ttl: 2h
---
kind: KubeletConfiguration
containerLogMaxSize: 50Mi
