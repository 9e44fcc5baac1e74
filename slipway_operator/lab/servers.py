"""The real servers: how each is started, and how to tell that it is ready."""

import json
import platform
from dataclasses import dataclass, field

from slipway_operator.core.model import Json
from slipway_operator.lab.processes import python_module
from slipway_operator.lab.settings import NAMESPACE, Home
from slipway_operator.worker.built_in_temporal import database_options

# Only what node maintenance meets. Each further controller costs watches and idle CPU.
_CONTROLLERS = (
    "clusterrole-aggregation,daemonset,deployment,disruption,garbagecollector,job,namespace,nodelifecycle,podgc,"
    "replicaset,replicationcontroller,root-ca-cert-publisher,serviceaccount,serviceaccount-token,statefulset,"
    "taint-eviction-controller,ttl-after-finished"
)


@dataclass(frozen=True)
class Server:
    argv: list[str]
    ready_url: str | None = None
    env: dict[str, str] = field(default_factory=lambda: {"GOGC": "200"})  # Trades memory for CPU.


def servers(home: Home) -> dict[str, Server]:
    client = [
        f"--kubeconfig={home.kubeconfig()}",
        "--secure-port=0",
        "--leader-elect=false",
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    ]
    controller_manager = [
        str(home.settings.programs / "kube-controller-manager"),
        *client,
        f"--controllers={_CONTROLLERS}",
        f"--service-account-private-key-file={home.pki / 'service-accounts.key'}",
        f"--root-ca-file={home.pki / 'ca.crt'}",
        f"--flex-volume-plugin-dir={home.state / 'flex'}",
        # A simulated kubelet reports its own death, so neither a busy machine nor a fleet without leases loses nodes.
        "--node-monitor-grace-period=8760h",
    ]
    return {
        "etcd": _etcd(home),
        "kube-apiserver": _api_server(home),
        "kube-controller-manager": Server(controller_manager),
        "kube-scheduler": Server([str(home.settings.programs / "kube-scheduler"), *client]),
        "temporal": _temporal(home),
        "machines": Server([*python_module("lab.machines"), str(home.path)], f"{home.machines_url}/readyz"),
    }


def _etcd(home: Home) -> Server:
    client, peer = (f"http://127.0.0.1:{port}" for port in (home.settings.ports.etcd, home.settings.ports.etcd_peer))
    argv = [
        str(home.settings.programs / "etcd"),
        f"--data-dir={home.state / 'etcd'}",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--unsafe-no-fsync",
        "--max-txn-ops=1024",
        "--logger=zap",
        "--log-level=error",
    ]
    on_arm = platform.machine() in ("aarch64", "arm64")
    return Server(argv, f"{client}/health", {"ETCD_UNSUPPORTED_ARCH": "arm64"} if on_arm else {})


def _api_server(home: Home) -> Server:
    argv = [
        str(home.settings.programs / "kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{home.settings.ports.etcd}",
        f"--secure-port={home.settings.ports.api}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={home.pki}",
        f"--tls-cert-file={home.pki / 'server.crt'}",
        f"--tls-private-key-file={home.pki / 'server.key'}",
        f"--client-ca-file={home.pki / 'ca.crt'}",
        f"--token-auth-file={home.pki / 'tokens.csv'}",
        "--authorization-mode=Node,RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={home.pki / 'service-accounts.key'}",
        f"--service-account-signing-key-file={home.pki / 'service-accounts.key'}",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged=true",
        "--disable-admission-plugins=TaintNodesByCondition",  # Simulated nodes are born Ready.
        "--enable-priority-and-fairness=false",
        "--max-requests-inflight=2000",
        "--max-mutating-requests-inflight=1000",
        "--profiling=false",
        # This etcd cannot report watch progress, which both features need.
        "--feature-gates=WatchList=false,SizeBasedListCostEstimate=false",
    ]
    if home.settings.audit:
        argv += [f"--audit-policy-file={home.state / 'audit-policy.json'}", f"--audit-log-path={home.audit}"]
    return Server(argv, f"{home.api_url()}/readyz")


def write_audit_policy(home: Home) -> None:
    """One line for each request by a worker or an agent, with the body of those that cordon, lock or command a node.

    A rollout that a policy or a hub creates is there with its uid.
    """
    ours: Json = {"userGroups": [f"system:serviceaccounts:{NAMESPACE}"]}
    kinds = {"": ["nodes"], "coordination.k8s.io": ["leases"], "slipway.dev": ["nodetasks", "nodetasks/status"]}
    rollouts = {"operator.kubeadm.x-k8s.io": ["operations"], "slipway.dev": ["noderollouts"]}

    def rule(level: str, verbs: list[str], by_group: dict[str, list[str]]) -> Json:
        resources = [{"group": group, "resources": plurals} for group, plurals in by_group.items()]
        return ours | {"level": level, "verbs": verbs, "resources": resources}

    rules = [
        rule("Request", ["create", "patch"], kinds),
        rule("RequestResponse", ["create"], rollouts),
        ours | {"level": "Metadata"},
    ]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules}
    (home.state / "audit-policy.json").write_text(json.dumps(policy))


def _temporal(home: Home) -> Server:
    ports = home.settings.ports
    argv = [
        str(home.settings.programs / "temporal"),
        "server",
        "start-dev",
        "--disable-config-file",
        "--ip=127.0.0.1",
        f"--port={ports.temporal}",
        f"--ui-port={ports.temporal_ui}",
        f"--http-port={ports.temporal_http}",
        f"--metrics-port={ports.temporal_metrics}",
        *database_options(home.state / "temporal.db", synchronous="NORMAL"),
    ]
    return Server(argv, f"http://127.0.0.1:{ports.temporal_http}/api/v1/namespaces/default/workflow-count")
