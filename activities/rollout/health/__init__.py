"""Judging nodes, control planes and workloads."""
