"""Measurements, one command each.

docs/contributing/performance.md and docs/contributing/reliability.md hold the figures.
"""
