"""Reconfigurations: changes to what kubeadm and the kubelets were configured with."""
