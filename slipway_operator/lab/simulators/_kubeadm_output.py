"""What the simulated kubeadm writes: manifests, addons and the cluster's configuration."""

import yaml

from slipway_operator.core.kinds import DAEMON_SET, DEPLOYMENT, POD, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.simulators import certificates, etcd, static_pods
from slipway_operator.lab.versions import Version, parse_version

ADDONS = {"coredns": "dns", "kube-proxy": "proxy"}
"""In the order of their phases, each with its section of the ClusterConfiguration."""
_REPOSITORY = "images.lab.invalid"
_SECTIONS = {
    "kube-apiserver": ("apiServer",),
    "kube-controller-manager": ("controllerManager",),
    "kube-scheduler": ("scheduler",),
    "etcd": ("etcd", "local"),
}
# By the minor from which each is used.
_COREDNS = {0: "v1.11.3", 33: "v1.12.0", 34: "v1.12.1", 35: "v1.13.1", 36: "v1.14.2", 37: "v1.14.6"}
_ETCD = {0: "3.5.15-0", 32: "3.5.16-0", 33: "3.5.21-0", 34: "3.6.5-0", 35: "3.6.6-0", 36: "3.6.8-0", 37: "3.7.0-0"}


def images_of(version: Version) -> dict[str, str]:
    def tag(tags: dict[int, str]) -> str:
        return tags[max(minor for minor in tags if minor <= version.minor)]

    components = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")
    tags = dict.fromkeys(components, str(version)) | {"coredns": tag(_COREDNS), "pause": "3.10.1", "etcd": tag(_ETCD)}
    return {name: f"{_REPOSITORY}/{name}:{each}" for name, each in tags.items()}


def cluster_configuration(before: Json, version: Version) -> str:
    defaults = {
        "kind": "ClusterConfiguration",
        "clusterName": "kubernetes",
        "imageRepository": _REPOSITORY,
        "certificatesDir": certificates.FOLDER,
        "etcd": {"local": {"dataDir": "/var/lib/etcd"}},
    }
    api = f"kubeadm.k8s.io/{'v1beta4' if version.minor >= 31 else 'v1beta3'}"
    return yaml.safe_dump(defaults | before | {"apiVersion": api, "kubernetesVersion": str(version)})


def manifests(machine: Machine, version: Version, cluster: Json) -> dict[str, str]:
    """They follow the configuration's extraArgs, extraEnvs and extraVolumes."""
    found, images = {}, images_of(version)
    images["etcd"] = _etcd_image(machine, images["etcd"], cluster)
    external = dig(cluster, "etcd", "external", "endpoints")
    own = {
        "etcd": [
            f"--advertise-client-urls={etcd.url_of(machine)}",
            "--data-dir=/var/lib/etcd",
            f"--name={machine.name}",
        ],
        "kube-apiserver": [f"--etcd-servers={','.join(external or [etcd.url_of(machine)])}"],
    }
    for component in static_pods.COMPONENTS if machine.control_plane else ():
        if component == "etcd" and external:
            continue
        section = dig(cluster, *_SECTIONS[component], default={})
        spec = _pod_spec(machine, component, images[component], own.get(component, []), section)
        manifest = POD.new(component, "kube-system", labels={"component": component, "tier": "control-plane"})
        if component == "kube-apiserver":
            endpoint = {"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": "192.0.2.10:6443"}
            manifest["metadata"]["annotations"] = endpoint
        found[component] = yaml.safe_dump(manifest | {"spec": spec})
    return found


def _pod_spec(machine: Machine, component: str, image: str, flags: list[str], section: Json) -> Json:
    extra = section.get("extraArgs") or []
    pairs = extra.items() if isinstance(extra, dict) else [(each["name"], each["value"]) for each in extra]
    kept = [flag for flag in flags if flag[2:].partition("=")[0] not in dict(pairs)]
    port = machine.world.home.settings.ports.machines
    container: Json = {
        "name": component,
        "image": image,
        "command": [component, *kept, *(f"--{name}={value}" for name, value in pairs)],
    }
    for probe in ("startupProbe", "livenessProbe", *(["readinessProbe"] * (component != "kube-controller-manager"))):
        container[probe] = {
            "httpGet": {"host": "127.0.0.1", "port": port, "path": f"/static-pod/{machine.name}/{component}"}
        }
    spec: Json = {"hostNetwork": True, "priorityClassName": "system-node-critical", "containers": [container]}
    if variables := section.get("extraEnvs"):
        container["env"] = variables
    for each in section.get("extraVolumes") or ():
        source = {"path": each["hostPath"], "type": each.get("pathType", "")}
        spec.setdefault("volumes", []).append({"name": each["name"], "hostPath": source})
        mount = {"name": each["name"], "mountPath": each["mountPath"]}
        container.setdefault("volumeMounts", []).append(mount | ({"readOnly": True} if each.get("readOnly") else {}))
    return spec


def _etcd_image(machine: Machine, default: str, cluster: Json) -> str:
    """kubeadm never downgrades etcd."""
    pinned, file = dig(cluster, "etcd", "local", "imageTag"), machine.path(f"{static_pods.MANIFESTS}/etcd.yaml")
    present = [str(yaml.safe_load(file.read_text())["spec"]["containers"][0]["image"])] if file.exists() else []
    return max([f"{_REPOSITORY}/etcd:{pinned}" if pinned else default, *present], key=_tag)


def _tag(image: str) -> Version:
    return parse_version(image.rpartition(":")[2].partition("-")[0])


def addon(name: str, version: Version) -> tuple[Kind, Json]:
    """Neither runs a pod unless a test asks for one, since that would slow every lab down."""
    labels = {"k8s-app": name}
    pod: Json = {"containers": [{"name": name, "image": images_of(version)[name]}]}
    spec: Json = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    if name == "kube-proxy":
        pod["nodeSelector"] = {"lab.slipway.dev/kube-proxy": "true"}
    else:
        spec["replicas"] = 0
    kind = DAEMON_SET if name == "kube-proxy" else DEPLOYMENT
    return kind, kind.new(name, "kube-system", labels=labels) | {"spec": spec}
