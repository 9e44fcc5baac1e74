"""Real kubeadm nodes in qemu guests, and a scenario that runs Slipway against them."""
