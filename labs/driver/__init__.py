"""Drives Slipway on a cluster that real kubeadm built, in qemu guests or in namespaces."""
