"""What each setting takes: which components it reaches, whether it needs a drain, or why it cannot be changed."""

from collections.abc import Iterable, Iterator

from slipway_operator.activities.kubeadm.removals import SECTIONS
from slipway_operator.activities.reconfigure.actions import CERTIFICATES, OnConfiguration
from slipway_operator.activities.reconfigure.merge import Difference, Path, as_list, settings
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET, Part
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig

CONTROL_PLANE = [CERTIFICATES, *SECTIONS]
_SERVICES = "every Service has its address from it"
_PODS = "the nodes' ranges and the network plugin's routes come from it"
_DOMAIN = "it is in CoreDNS, in every pod and in the issuer of every service account's token"
_ENDPOINT = "it is in the kubeconfigs of every node and user"
_PKI = "the certificates would have to move first"
_STORE = "the API server would lose sight of the cluster's data"
_DATA = "etcd would start without its data"
_MEMBER = "the other members know this one by it"
_ADDRESS = "the node's kubeconfigs and certificates hold it"
_ISSUER = "the tokens that pods hold would stop working. List the new issuer first, and the old one after it"
_IMAGES = "only an upgrade moves images. Edit the ConfigMap before the next one"
_CGROUPS = "the runtime must change with it, and running pods would be lost. Replace the nodes"
_ONE_NODES = "it belongs to each node, and not to all"


def _because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


_FIXED_FIELDS = {
    CLUSTER: {
        "networking.serviceSubnet": _SERVICES,
        "networking.podSubnet": _PODS,
        "networking.dnsDomain": _DOMAIN,
        "controlPlaneEndpoint": _ENDPOINT,
        "clusterName": _ENDPOINT,
        "kubernetesVersion": "that is an upgrade. Use: slipway upgrade",
        "certificatesDir": _PKI,
        "etcd.local.dataDir": _DATA,
        "etcd.external": _STORE,
        **_because(_IMAGES, "imageRepository etcd.local.imageRepository etcd.local.imageTag"),
        "dns": "kubeadm changes CoreDNS only in an upgrade. Edit its Deployment, and the ConfigMap to match",
        "proxy": "it only tells kubeadm whether to install kube-proxy. Edit the ConfigMap, and add or remove that",
        "featureGates": "these are kubeadm's own gates, which it reads when it builds a node. "
        "A component's gates go in its extraArgs, as feature-gates",
        **_because("it takes new keys and a new CA", "encryptionAlgorithm caCertificateValidityPeriod"),
    },
    KUBELET: {
        **_because(_CGROUPS, "cgroupDriver cgroupRoot cgroupsPerQOS"),
        **_because(_ONE_NODES, "containerRuntimeEndpoint imageServiceEndpoint providerID podCIDR"),
        **_because("a kubelet reads it only when its node joins", "registerNode registerWithTaints"),
        "clusterDomain": _DOMAIN,
        "staticPodPath": "the control plane's pods would stop",
        "podLogsDir": "the logs of running pods would be lost",
        "enableControllerAttachDetach": "the volumes that are attached would have no owner",
        "runOnce": "the kubelet would exit",
    },
    KUBE_PROXY: {
        "clusterCIDR": _PODS,
        "hostnameOverride": _ONE_NODES,
        "clientConnection.kubeconfig": "its DaemonSet mounts the file there",
    },
}
_FIXED_SETTINGS = {
    "kube-apiserver": {
        "--service-cluster-ip-range": _SERVICES,
        **_because(_STORE, "--etcd-servers --etcd-servers-overrides --etcd-prefix --storage-backend"),
        **_because(_ADDRESS, "--advertise-address --secure-port"),
        "the volume k8s-certs": _PKI,
    },
    "kube-controller-manager": {
        "--service-cluster-ip-range": _SERVICES,
        **_because(_PODS, "--cluster-cidr --allocate-node-cidrs --node-cidr-mask-size"),
        **_because(_PODS, "--node-cidr-mask-size-ipv4 --node-cidr-mask-size-ipv6"),
        "--cluster-name": "a cloud's load balancers are named after it",
    },
    "etcd": {
        **_because(_DATA, "--data-dir --wal-dir --force-new-cluster --config-file"),
        **_because(_MEMBER, "--name --initial-advertise-peer-urls --listen-peer-urls --advertise-client-urls"),
        **_because("etcd reads it only when a member joins", "--initial-cluster --initial-cluster-state"),
        "the volume etcd-data": _DATA,
    },
    KUBELET.stage: _FIXED_FIELDS[KUBELET],
}
"""By component, under the names that a node reports."""

_NEED_A_DRAIN = {
    # A kubelet that starts admits its pods again, and ends those that no longer fit.
    *("maxPods", "podsPerCore", "kubeReserved", "systemReserved", "evictionHard", "mergeDefaultEvictionSettings"),
    *("enforceNodeAllocatable", "allowedUnsafeSysctls", "localStorageCapacityIsolation"),
    *("topologyManagerPolicy", "topologyManagerPolicyOptions", "topologyManagerScope"),
    # The agent removes the state of the CPU and memory managers.
    *("cpuManagerPolicy", "cpuManagerPolicyOptions", "reservedSystemCPUs", "memoryManagerPolicy", "reservedMemory"),
    # These reach only the pods that start afterwards.
    *("clusterDNS", "resolvConf", "podPidsLimit", "cpuCFSQuota", "cpuCFSQuotaPeriod", "seccompDefault", "memorySwap"),
    *("singleProcessOOMKill", "userNamespaces", "memoryThrottlingFactor", "memoryReservationPolicy", "qosReserved"),
}
_DEFAULT_MAX_PODS = 110
_ISSUERS = "service-account-issuer"


def on_a_node(part: Part, path: Path) -> tuple[str, str]:
    """The component that a setting reaches, and the name by which a node reports it. Either may be empty."""
    if part != CLUSTER:
        return part.stage, path[0]
    for component, section in SECTIONS.items():
        prefix = tuple(section.split("."))
        if path[: len(prefix)] == prefix[: len(path)]:
            field, name, *_ = (*path[len(prefix) :], "", "")
            spelt = {"extraArgs": f"--{name}", "extraVolumes": f"the volume {name}"}.get(field, name)
            return CERTIFICATES if field.endswith("SANs") else component, spelt
    return "", ""


def components_of(part: Part, paths: Iterable[Path]) -> set[str]:
    return {on_a_node(part, path)[0] for path in paths} - {""}


def stated_in(part: Part, content: Json) -> set[str]:
    """Each COMPONENT/SETTING that is given a value. kubeadm writes out the unset fields of a kubelet's as zeros."""
    given = (path for path, value in settings(content, part.shape) if value is False or value not in (0, "0", "0s", ""))
    return {"/".join(on_a_node(part, path)) for path in given}


def why_fixed(component: str, setting: str) -> str:
    """pflag reads an underscore as a dash, and etcd takes each of its flags as a variable too."""
    if component == "etcd" and setting.startswith("ETCD_"):
        setting = "--" + setting.removeprefix("ETCD_").lower()
    return _FIXED_SETTINGS.get(component, {}).get(setting.replace("_", "-"), "")


def refusals(part: Part, old: Json, new: Json, changed: Iterable[Difference]) -> Iterator[str]:
    for each in changed:
        name = ".".join(each.path)
        if not _counts(part, each):
            continue
        why = next((why for field, why in _FIXED_FIELDS[part].items() if f"{name}.".startswith(f"{field}.")), "")
        if each.path[-1] == "encryption-provider-config" and each.after is None:
            why = "the API server could no longer read what it has encrypted"
        if each.path[-1] == _ISSUERS and not {*_issuers(old)} & {*_issuers(new)}:
            why = _ISSUER
        if why := why or why_fixed(*on_a_node(part, each.path)):
            yield f"{part.field}.{name} cannot be changed: {why}."
    if part == CLUSTER and dig(old, "etcd", "external") and dig(new, "etcd", "local") and not dig(old, "etcd", "local"):
        yield f"{part.field}.etcd.local cannot be set: this cluster's etcd is external."


def _counts(part: Part, change: Difference) -> bool:
    """kubeadm writes out some unset fields as zeros. But a flag may be empty, and a switch may be on by default."""
    is_switch = isinstance(change.before, bool) or isinstance(change.after, bool)
    may_default_to_on = part == KUBELET or change.path[0] == "featureGates"
    return bool(change.before or change.after) or "extraArgs" in change.path or (is_switch and may_default_to_on)


def _issuers(cluster: Json) -> list[str]:
    flags = as_list(dig(cluster, "apiServer", "extraArgs"))
    default = f"https://kubernetes.default.svc.{dig(cluster, 'networking', 'dnsDomain') or 'cluster.local'}"
    return [str(each.get("value")) for each in flags if each.get("name") == _ISSUERS] or [default]


def why_refused_on_a_node(component: str, setting: str, action: OnConfiguration) -> str:
    """For a difference that a node reports. It shows an edit of a ConfigMap only by what that would lead to."""
    cluster = action.new.cluster
    if component == CERTIFICATES and setting.startswith("kubernetes.default.svc."):
        return f"it comes from networking.dnsDomain, and {_DOMAIN}"
    endpoint = str(cluster.get("controlPlaneEndpoint", ""))
    if component == CERTIFICATES and setting in (endpoint, endpoint.rpartition(":")[0].strip("[]")):
        is_listed = setting in dig(cluster, "apiServer", "certSANs", default=[])
        return "" if is_listed else f"it comes from controlPlaneEndpoint, and {_ENDPOINT}"
    if setting == f"--{_ISSUERS}" and not action.from_a_file and len(_issuers(cluster)) == 1:
        return _ISSUER
    return why_fixed(component, setting)


def needing_a_drain(fields: Iterable[str], kubelet: Json, node: Json) -> list[str]:
    """Those of the kubelet's fields that this node must be drained for. More room for pods takes none."""
    room = int(dig(node, "status", "capacity", "pods", default=_DEFAULT_MAX_PODS))
    wanted = kubelet.get("maxPods") or _DEFAULT_MAX_PODS
    grows = isinstance(wanted, int) and wanted >= room
    return sorted(_NEED_A_DRAIN.intersection(fields) - ({"maxPods"} if grows else set()))


def cautions(part: Part, new: Json, changed: Iterable[Difference]) -> Iterator[str]:
    """What a change leaves for the person to do or to know."""
    by_name = {".".join(each.path): each for each in changed}
    for name in by_name.keys() & {"certificateValidityPeriod", "apiServer.timeoutForControlPlane"}:
        yield f"{name} restarts nothing. kubeadm uses it from its next renewal or upgrade on."
    if "serverTLSBootstrap" in by_name and new.get("serverTLSBootstrap"):
        yield "With serverTLSBootstrap, a node's logs and exec fail until its kubelet's CSR is approved."
    sets_eviction = any(name.startswith("evictionHard.") for name in by_name)
    if sets_eviction and 0 < len(new.get("evictionHard", ())) < 4 and not new.get("mergeDefaultEvictionSettings"):
        yield "The kubelet turns off each threshold that evictionHard does not list. See mergeDefaultEvictionSettings."
    if part == KUBE_PROXY and (mode := by_name.get("mode")) and "ipvs" in (mode.before, mode.after):
        yield "kube-proxy may leave the rules of its old mode behind. Afterwards, run: slipway reboot"
