"""Real kubeadm, etcd and control planes in namespaces. The kubelet, the runtime and systemd are stood in for."""
