"""Reconfiguration: a change that works, and the ways in which one can fail."""

import time
from concurrent.futures import ThreadPoolExecutor

import urllib3
import yaml
from cryptography import x509

from labs.driver.commands import expect
from labs.driver.slipway import slipway
from labs.guest.kubeadm import API_VERSION
from labs.real.cluster import Cluster
from labs.real.hosts import Host, wait_for
from labs.real.layout import API_PORT, HOME, KUBELET_CONFIG_IN_USE
from labs.real.writer import Writer, while_writing
from slipway_operator.agent.static_pods import manifest_of
from slipway_operator.core.model import Json
from slipway_operator.core.status import STATUS

_HEADER = "max-age=31536000"
_NAME = "api.lab.example"
_LOG_SIZE = "50Mi"
_API_SERVER = manifest_of("kube-apiserver")
_CA = "/etc/kubernetes/pki/ca.crt"
_CANNOT_START = {"enable-admission-plugins": "NoSuchPlugin"}


def reconfigure(cluster: Cluster) -> None:
    _take_a_change(cluster)
    _refuse_a_gate(cluster)
    _survive_a_flag(cluster)


def _take_a_change(cluster: Cluster) -> None:
    before = files_of(cluster)
    began = time.time()
    kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
    api_server = api_server_with({"strict-transport-security-directives": _HEADER}, _NAME)
    while_writing(cluster, *reconfigure_command("change", api_server, kubelet | {"containerLogMaxSize": _LOG_SIZE}))

    expect("the header, the name and the kubelets' setting", in_force(cluster), ({_HEADER}, {True}, {_LOG_SIZE}))
    changed = {file for (node, file), content in files_of(cluster).items() if before.get((node, file)) != content}
    expect(
        "changed under /etc", changed, {_API_SERVER, *(f"/etc/kubernetes/pki/apiserver.{x}" for x in ("crt", "key"))}
    )
    for host in cluster.control_planes:
        # The other two may lose their leases while their API server is away, and then exit by themselves.
        restarted = [name for name in _stopped(host, began) if name in ("etcd", "kube-apiserver")]
        expect(f"restarted on {host.name}", restarted, ["kube-apiserver"])
    restarts = [host.exit_codes("restart kubelet", began) for host in cluster.hosts.values()]
    expect("each kubelet's restarts", restarts, [[0]] * len(cluster.hosts))
    stored = str(config_maps(cluster))
    expect("missing in the ConfigMaps", [each for each in (_HEADER, _NAME, _LOG_SIZE) if each not in stored], [])


def _refuse_a_gate(cluster: Cluster) -> None:
    began = time.time()
    slipway(cluster, *reconfigure_command("gate", api_server_with({"feature-gates": "NoSuchGate=true"})), exits=1)
    expect("the failure names the gate", "unrecognized feature gate: NoSuchGate" in _status(cluster, "gate"), True)
    expect(
        "restarted", [name for host in cluster.control_planes for name in _stopped(host, began) if "api" in name], []
    )
    slipway(cluster, "cancel", "reconfiguration/gate", "--wait")


def _survive_a_flag(cluster: Cluster) -> None:
    before = files_of(cluster), config_maps(cluster), in_force(cluster)
    began = time.time()
    while_writing(cluster, *reconfigure_command("broken", api_server_with(_CANNOT_START, "other.lab.example")), exits=1)
    status = _status(cluster, "broken")
    expect("the failure has the API server's words", "were put back" in status and "is unknown" in status, True)
    slipway(cluster, "cancel", "reconfiguration/broken", "--wait")
    touched = [host.name for host in cluster.control_planes if "kube-apiserver" in _stopped(host, began)]
    expect("control planes that tried it", len(touched), 1)
    after = files_of(cluster), config_maps(cluster), in_force(cluster)
    expect("the files, the ConfigMaps and what runs are as they were", after == before, True)
    cluster.wait_until_ready()


def agent_hangs(cluster: Cluster) -> None:
    """The first control plane's agent is frozen while its API server cannot start, so only systemd can help."""
    host = cluster.control_planes[0]
    before = files_of(cluster)
    command = (*reconfigure_command("hanging", api_server_with(_CANNOT_START)), "--ready-timeout", "30s")
    with Writer(cluster) as writer, ThreadPoolExecutor() as pool:
        ending = pool.submit(slipway, cluster, *command, exits=1)
        wait_for("the new manifest", lambda: ending.done() or "NoSuchPlugin" in host.path(_API_SERVER).read_text())
        agents = host.run("pgrep", "--full", f"[-]-node {host.name} --owner").split()
        host.run("kill", "-STOP", *agents)
        wait_for("the old manifest", lambda: "NoSuchPlugin" not in host.path(_API_SERVER).read_text())
        cluster.wait_until_ready()
        expect("runs of the script that puts files back", host.exit_codes("put-back.sh"), [0])
        host.run("kill", "-CONT", *agents)
        ending.result()
    expect(f"writes lost, of {len(writer.acknowledged)} acknowledged", writer.lost(), [])
    slipway(cluster, "cancel", "reconfiguration/hanging", "--wait")
    expect("the files are as they were", files_of(cluster) == before, True)


def leader_crashes(cluster: Cluster) -> None:
    """A flag that crashes only the leader passes while an old controller manager leads. The last one must stay."""
    before = config_maps(cluster)
    flags = {"extraArgs": [{"name": "cluster-signing-cert-file", "value": _CA.replace(".crt", ".key")}]}
    change = {"apiVersion": API_VERSION, "kind": "ClusterConfiguration", "controllerManager": flags}

    def having_it() -> int:
        manifests = (host.path(manifest_of("kube-controller-manager")).read_text() for host in cluster.control_planes)
        return sum("cert-file=/etc/kubernetes/pki/ca.key" in each for each in manifests)

    slipway(cluster, *reconfigure_command("leader", change), exits=1)
    expect("some control plane has the old controller manager", having_it() < len(cluster.control_planes), True)
    slipway(cluster, "cancel", "reconfiguration/leader", "--wait")
    expect("the ConfigMaps are as they were", config_maps(cluster) == before, True)
    slipway(cluster, "reconfigure", "--ignore-findings", "hand-edits", "--yes", "--wait")
    expect("control planes with the flag, once the ConfigMaps have been applied", having_it(), 0)


def in_force(cluster: Cluster) -> tuple[set[str | None], set[bool], set[str | None]]:
    """What the API servers and the kubelets themselves show of the three settings."""
    headers = set()
    named = set()
    for host in cluster.control_planes:
        with urllib3.HTTPSConnectionPool(host.address, API_PORT, ca_certs=str(host.path(_CA)), timeout=60) as pool:
            headers.add(pool.request("GET", "/livez").headers.get("Strict-Transport-Security"))
        names = host.presented(API_PORT).extensions.get_extension_for_class(x509.SubjectAlternativeName)
        named.add(_NAME in names.value.get_values_for_type(x509.DNSName))
    kubelets = (yaml.safe_load(host.path(KUBELET_CONFIG_IN_USE).read_text()) for host in cluster.hosts.values())
    return headers, named, {each.get("containerLogMaxSize") for each in kubelets}


def api_server_with(flags: dict[str, str], *names: str) -> Json:
    section: Json = {"extraArgs": [{"name": name, "value": value} for name, value in flags.items()]}
    section |= {"certSANs": ["127.0.0.1", *names]} if names else {}
    return {"apiVersion": API_VERSION, "kind": "ClusterConfiguration", "apiServer": section}


def reconfigure_command(name: str, *documents: Json) -> list[str]:
    file = HOME / f"{name}.yaml"
    file.write_text(yaml.safe_dump_all(documents))
    return ["reconfigure", "--name", name, "--filename", str(file), "--wait"]


def files_of(cluster: Cluster) -> dict[tuple[str, str], bytes]:
    """Those of Kubernetes and systemd under /etc, by node and path."""
    return {
        (name, f"/etc/{file.relative_to(host.path('/etc'))}"): file.read_bytes()
        for name, host in cluster.hosts.items()
        for folder in ("kubernetes", "systemd")
        for file in host.path(f"/etc/{folder}").rglob("*")
        if file.is_file()
    }


def config_maps(cluster: Cluster) -> list[Json]:
    found = cluster.get("configmaps", "kubeadm-config", "kubelet-config", "--namespace=kube-system")
    return [each["data"] for each in found["items"]]


def _stopped(host: Host, since: float) -> list[str]:
    return [event.subject for event in host.events(since) if event.what == "container stopping"]


def _status(cluster: Cluster, name: str) -> str:
    return str(cluster.get(f"reconfiguration/{name}")["metadata"]["annotations"][STATUS])
