# What kured does: on weekday nights, reboots the nodes that ask for it. Remove `suspend` once kured has gone.
apiVersion: slipway.dev/v1alpha1
kind: MaintenancePolicy
metadata:
  name: reboots
spec:
  suspend: true
  reboot: IfRequired
  checkInterval: 1h
  policy:
    window: ["Mon-Fri 02:00-05:00"]
    timeZone: Europe/Berlin
    drainDeleteEmptydirData: true
    drainForce: true
