"""What runs on each node in place of systemd, the container runtime and the kubelet."""
