"""The names by which upgrades know the hand edits that a Reconfiguration has adopted."""

ADOPT = "slipway reconfigure --adopt-edits"
ADOPTED_FOLDER = "/etc/kubernetes/adopted-patches"
ADOPTED = "~adopted-"
"""In the name of each patch there. kubeadm goes by the order of names, and so applies these after a user's own."""


def edit_name(component: str, setting: str) -> str:
    """As --drop-edits takes it, such as kube-apiserver/--profiling or etcd/variable/GOGC."""
    return f"{component}/{setting.removeprefix('the ').replace(' ', '/')}"
