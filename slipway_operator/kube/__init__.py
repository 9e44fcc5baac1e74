"""The Kubernetes client that the worker, the agent and the command share: raw JSON, and watches that heal."""
