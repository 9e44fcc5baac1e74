"""kubeadm, kubelet and kubectl as a node's package manager installs them."""
