"""The cluster that real kubeadm builds on the hub's nodes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex

import yaml

from labs.driver.cluster import KubeadmCluster
from labs.driver.commands import run, say
from labs.guest.kubeadm import API_VERSION, STATIC_PODS
from labs.real import external_etcd
from labs.real.hosts import BRIDGE, Host, wait_for
from labs.real.layout import API_PORT, HOME, HUB, MIRROR_PORT, TARGET, Layout
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_true, labels_of
from slipway_operator.lab.settings import Ports

ENDPOINT = f"{HUB}:{API_PORT}"
# These ask about the kernel, the hardware, and programs that only a real kubelet and kube-proxy would use.
_IGNORED_PREFLIGHT_ERRORS = (
    "SystemVerification",
    "NumCPU",
    "Swap",
    "FileContent--proc-sys-net-ipv4-ip_forward",
    "FileExisting-conntrack",
    "FileExisting-iptables",
)


class Cluster(KubeadmCluster):
    agent_image = ""
    release_url = f"http://{HUB}:{MIRROR_PORT}"
    mirror_address = HUB

    def __init__(self, layout: Layout) -> None:
        super().__init__(HOME)
        self.layout = layout
        self.hosts: dict[str, Host] = {}
        self._token = f"{token_hex(3)}.{token_hex(8)}"
        self._certificate_key = token_hex(32)

    @property
    def control_planes(self) -> list[Host]:
        return [self.hosts[name] for name in self.layout.control_planes]

    @property
    def static_pods(self) -> set[str]:
        return set(STATIC_PODS) - ({"etcd"} if self.layout.external_etcd else set())

    def admin_conf(self) -> str:
        return self.control_planes[0].path("/etc/kubernetes/admin.conf").read_text()

    def create(self) -> None:
        self._start_hosts()
        first, *others = self.control_planes
        etcd = external_etcd.install(self.control_planes) if self.layout.external_etcd else {}
        say(f"kubeadm init on {first.name}, at {self.layout.first_version}")
        self._kubeadm(first, ["init", "--upload-certs"], self._init_config(first, etcd))
        self.write_kubeconfig()
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(self._join, self.hosts[name]) for name in self.layout.workers]
            for host in others:  # etcd takes one new member at a time.
                self._join(host)
            for joining in workers:
                joining.result()
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            objects = self.get("nodes,pods", "--namespace=kube-system")["items"]
            static = [each for each in objects if labels_of(each).get("tier") == "control-plane"]
            complete = len(static) == len(self.static_pods) * len(self.control_planes)
            return complete and all(is_true(each, "Ready") for each in objects)

        wait_for("the nodes and the pods of kube-system", ready)

    def upgrade_command(self, name: str) -> list[str]:
        """That check of kubeadm's looks for cgroups, and the nodes have none."""
        return ["upgrade", "--to", TARGET, "--name", name, "--ignore-preflight-errors", "SystemVerification"]

    def kubeadm_upgrades(self, since: float) -> list[int]:
        """The exit codes on all nodes."""
        return [code for host in self.hosts.values() for code in host.exit_codes("kubeadm upgrade", since)]

    def api_server_versions(self) -> set[str]:
        return {each["gitVersion"] for each in self.api_server_reports()}

    def api_server_reports(self) -> list[Json]:
        """What each says under /version, asked at its own address."""
        servers = (f"--server=https://{host.address}:{API_PORT}" for host in self.control_planes)
        return [json.loads(self.kubectl("get", "--raw=/version", server)) for server in servers]

    def serials(self, *ports: int) -> set[int]:
        """Of the certificates that the control planes present there."""
        return {host.presented(port).serial_number for host in self.control_planes for port in ports}

    def etcd_members(self) -> dict[int, str]:
        """Each member's own word on its version, by its id."""
        first, pki = self.control_planes[0], "/etc/kubernetes/pki/etcd"
        words = ("--command-timeout=60s", "--write-out=json", "endpoint", "status", "--cluster")
        if self.layout.external_etcd:
            endpoints = json.loads(external_etcd.etcdctl(first, *words))
        else:
            client = (f"--cacert={pki}/ca.crt", f"--cert={pki}/peer.crt", f"--key={pki}/peer.key")
            endpoints = json.loads(first.run(self.layout.new_etcd / "etcdctl", *client, *words))
        return {each["Status"]["header"]["member_id"]: each["Status"]["version"] for each in endpoints}

    def _start_hosts(self) -> None:
        # The hub has a network to itself, so every port is free.
        ports = {name: 7233 + number for number, name in enumerate(Ports.model_fields)}
        self.lay_out(self.layout.tools, Ports(**ports | {"api": API_PORT, "machines": MIRROR_PORT}))
        run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
        run("ip", "address", "add", f"{HUB}/24", "dev", BRIDGE)
        self.processes.start("balancer", [sys.executable, "-P", "-m", "labs.real.balancer"])
        self.hosts = {name: Host(self.layout, name) for name in self.layout.nodes}
        for host in self.hosts.values():
            host.set_up()

    def _join(self, host: Host) -> None:
        say(f"kubeadm join on {host.name}")
        token = {"apiServerEndpoint": ENDPOINT, "token": self._token, "unsafeSkipCAVerification": True}
        config = _for_node("JoinConfiguration") | {"discovery": {"bootstrapToken": token}}
        if host in self.control_planes:
            config["controlPlane"] = self._as_control_plane(host)
        self._kubeadm(host, ["join"], [config])

    def _init_config(self, host: Host, etcd: Json) -> list[Json]:
        init = _for_node("InitConfiguration") | self._as_control_plane(host)
        cluster = {
            "apiVersion": API_VERSION,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": self.layout.first_version,
            "controlPlaneEndpoint": ENDPOINT,
            "encryptionAlgorithm": "ECDSA-P256",
            "apiServer": {"certSANs": ["127.0.0.1"]},
            "etcd": etcd,
        }
        return [init | {"bootstrapTokens": [{"token": self._token}]}, cluster]

    def _as_control_plane(self, host: Host) -> Json:
        return {"localAPIEndpoint": {"advertiseAddress": host.address}, "certificateKey": self._certificate_key}

    def _kubeadm(self, host: Host, words: list[str], config: list[Json]) -> None:
        host.write("/root/kubeadm.yaml", yaml.safe_dump_all(config))
        (host.logs / "kubeadm.log").write_text(host.run("kubeadm", *words, "--config=/root/kubeadm.yaml"))


def _for_node(kind: str) -> Json:
    registration = {"ignorePreflightErrors": list(_IGNORED_PREFLIGHT_ERRORS)}
    return {"apiVersion": API_VERSION, "kind": kind, "nodeRegistration": registration}
