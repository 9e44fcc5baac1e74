"""Writes what is generated for the chart and the manual."""
