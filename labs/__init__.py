"""The labs that only a checkout has: real kubeadm in namespaces, and in qemu guests."""
