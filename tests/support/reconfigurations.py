"""Reconfigurations for tests, and what they leave in the ConfigMaps and on the nodes."""

import yaml

from slipway_operator.activities.kubeadm.cluster import flags_of
from slipway_operator.activities.reconfigure.models import RECONFIGURATION
from slipway_operator.core.status import with_options
from tests.support.rollouts import Rollout

CANNOT_START = {"enable-admission-plugins": "NoSuchPlugin"}


def reconfigure(lab, name="change", *, flags=None, kubelet=None, proxy=None, spec=None, **options):
    cluster = flags and {"apiServer": {"extraArgs": flags}}
    parts = {"clusterConfiguration": cluster, "kubeletConfiguration": kubelet, "kubeProxyConfiguration": proxy}
    notes = with_options({key.replace("_", "-"): str(value) for key, value in options.items()})["metadata"]
    spec = {key: value for key, value in parts.items() if value} | (spec or {})
    return Rollout(lab, lab.apply(RECONFIGURATION.new(name, **notes) | {"spec": spec}))


def stored(lab, part):
    return yaml.safe_load(lab.get("ConfigMap", part.config_map, "kube-system")["data"][part.key])


def edit(lab, part, **fields):
    """As a person would with kubectl."""
    text = yaml.safe_dump({"data": {part.key: yaml.safe_dump(stored(lab, part) | fields)}})
    lab.kubectl("patch", "configmap", part.config_map, "-n", "kube-system", "-p", text)


def flag(lab, node, name):
    manifest = yaml.safe_load((lab.root(node) / "etc/kubernetes/manifests/kube-apiserver.yaml").read_text())
    return flags_of(manifest).get(f"--{name}", [None])[0]


def kubelet_file(lab, node):
    return lab.root(node) / "var/lib/kubelet/config.yaml"


def kubelet_setting(lab, node, name):
    return yaml.safe_load(kubelet_file(lab, node).read_text()).get(name)
