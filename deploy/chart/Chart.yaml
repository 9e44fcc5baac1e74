apiVersion: v2
name: slipway
description: Upgrade and reconfigure Kubernetes nodes as durable Temporal workflows.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
