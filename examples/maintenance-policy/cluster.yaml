# On weekend nights: follows v1.34's patches, installs security updates, reboots the nodes that ask for it, and renews
# certificates. A node is drained once for all that is due.
apiVersion: slipway.dev/v1alpha1
kind: MaintenancePolicy
metadata:
  name: cluster
spec:
  kubernetesVersion: v1.34
  packages: [security]
  reboot: IfRequired
  renewCertificatesWithin: 30d
  checkInterval: 1h
  policy:
    window: ["Sat,Sun 01:00-05:00"]
    timeZone: Europe/Berlin
    maxUnavailable: 2
