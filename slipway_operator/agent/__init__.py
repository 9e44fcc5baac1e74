"""Runs on a node and executes one task at a time, with a journal. Knows Kubernetes, not Temporal."""
