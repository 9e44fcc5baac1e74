"""Gardener's ContainerRuntime extension, and the actuators that do its work."""
