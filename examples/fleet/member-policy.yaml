# For a member of a fleet: security updates, reboots and certificates on Saturday nights. A FleetRollout sets the version.
apiVersion: slipway.dev/v1alpha1
kind: MaintenancePolicy
metadata:
  name: cluster
spec:
  packages: [security]
  reboot: IfRequired
  renewCertificatesWithin: 30d
  policy:
    window: ["Sat 01:00-05:00"]
    timeZone: America/New_York
