"""How the worker, the agent and the command talk to Kubernetes: calls on raw JSON, and watches that never end."""
