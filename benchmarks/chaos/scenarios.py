"""What a chaos run asks of each API alone, round after round, and how it tells from the nodes that it was done."""

import base64
import json
import time
from abc import abstractmethod
from pathlib import Path
from random import Random
from typing import ClassVar

import yaml

from benchmarks.chaos import invariants
from benchmarks.chaos.rounds import ROLLOUTS, SMALL, WIDTH, Round, Scenario
from benchmarks.harness import await_true
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_observability.models import WORKER_LABEL
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.kinds import CONFIG_MAP, SECRET, SERVICE_ACCOUNT
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, finalizers_of, name_of
from slipway_operator.core.status import PREFIX, Phase
from slipway_operator.lab import pki
from slipway_operator.lab.demo import deploy_shop
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import NAMESPACE
from slipway_operator.lab.ssh_hosts import ANSIBLE_WORKER, SshHosts

_EXAMPLES = Path(__file__).parents[2] / "examples"
PACING = {"slipway.dev/max-unavailable": str(WIDTH), "slipway.dev/soft-taint": "true"}
_THREE_CONTROL_PLANES = SMALL.model_copy(update={"control_planes": 3, "workers": 3, "pace": 0.1})


def _example(path: str) -> list[Json]:
    return list(yaml.safe_load_all((_EXAMPLES / path).read_text()))


def _install(lab: Lab, crds: str) -> None:
    lab.kubectl("apply", "-f", _EXAMPLES / crds)
    lab.kubectl("wait", "-f", _EXAMPLES / crds, "--for=condition=Established")


def own_kubeconfig(lab: Lab) -> Path:
    """An administrator's, for another cluster that the lab plays or for a command. It is proxied and audited."""
    name = "other-cluster"
    lab.apply(SERVICE_ACCOUNT.new(name, NAMESPACE))
    lab.kubectl(
        "create", "clusterrolebinding", name, "--clusterrole=cluster-admin", f"--serviceaccount={NAMESPACE}:{name}"
    )
    token = lab.kubectl("create", "token", name, f"--namespace={NAMESPACE}", "--duration=24h").stdout.strip()
    return pki.write_kubeconfig(lab.home, name, token, proxy=True)


def kubelets_not_at(lab: Lab, version: str, nodes: list[str]) -> list[str]:
    found = {node: dig(lab.get("Node", node), "status", "nodeInfo", "kubeletVersion") for node in nodes}
    return [f"{node}'s kubelet is at {at}, not {version}" for node, at in found.items() if at != version]


class Single(Scenario):
    """Each round has one resource."""

    width: ClassVar[int] = WIDTH
    number = 1
    """Of the work in hand. A round that is stopped leaves its work to the next."""

    @abstractmethod
    def manifest(self, number: int) -> Json:
        """The resource for a round. Each number must give the nodes new work."""

    @abstractmethod
    def undone(self, number: int, since: float) -> list[str]:
        """What is wrong on the nodes, now that the resource claims success."""

    def set_the_scene(self, current: Round) -> None:
        """Before the round's resource is created."""

    def keep_busy(self, current: Round, chance: Random, **options: str) -> None:
        if current.own:
            return
        self.set_the_scene(current)
        current.survey("began")
        manifest = self.manifest(self.number)
        self.kinds = {manifest["kind"], *(ROLLOUTS if self.starts_rollouts else ())}
        current.note("allows", detail=self.width)
        if self.is_rollout:
            options["gates"] = "start"
            current.note("gated")
        annotations = manifest["metadata"].get("annotations", {}) | self.inherited
        annotations |= {PREFIX + key: value for key, value in options.items()}
        if self.inherited:
            current.note("answers inherited")
            self.inherited = {}
        self.lab.apply(manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}})
        current.look()

    def accept(self, current: Round) -> list[str]:
        subject = current.subject
        # A resource that is deleted has its last word in an Event.
        events = [each for each in self.lab.list("Event") if each["involvedObject"].get("uid") == subject.uid]
        last_words = [each["message"] for each in events] if subject.is_gone else [subject.summary.message]
        current.note("read the last word", detail="\n".join(last_words))
        if subject.is_gone or subject.summary.phase != Phase.SUCCEEDED or current.person.has_noted("skipped"):
            return []
        current.note("saw it all done")
        self.number += 1
        return self.undone(self.number - 1, current.began)


class Kubeadm(Single):
    fleet = _THREE_CONTROL_PLANES
    share = 8
    has_agents = is_rollout = True
    command = "kubeadm upgrade"
    record_kind = "RuntimeTask"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        deploy_shop(lab)

    def version(self, number: int) -> str:
        return f"v1.33.{number}"

    def manifest(self, number: int) -> Json:
        spec = {"upgrade": {"kubernetesVersion": self.version(number)}}
        return OPERATION.new("up", annotations=PACING) | {"spec": spec}

    def undone(self, number: int, since: float) -> list[str]:
        fleet = self.lab.fleet
        return [
            *kubelets_not_at(self.lab, self.version(number), [*fleet.control_plane_names, *fleet.worker_names]),
            *invariants.broken_order(self.lab.timeline(), fleet.control_plane_names, fleet.version),
            *(f"it keeps the finalizer {name}" for name in finalizers_of(self.lab.get(OPERATION.name, "up"))),
        ]


class NodeRollout(Single):
    fleet = _THREE_CONTROL_PLANES
    share = 12
    has_agents = is_rollout = reboots = True
    command = "echo second"
    record_kind = "RolloutRecord"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        deploy_shop(lab)

    def manifest(self, number: int) -> Json:
        steps = [{"name": word, "command": ["echo", word, str(number)]} for word in ("first", "second")]
        return NODE_ROLLOUT.new("patch", annotations=PACING) | {"spec": {"steps": steps, "reboot": "Always"}}

    def undone(self, number: int, since: float) -> list[str]:
        wanted = [f"echo first {number}", f"echo second {number}", "systemctl reboot"]
        ran = {
            node: [run.command for run in self.lab.ledger(node=node) if run.start >= since and not run.exit]
            for node in map(name_of, self.lab.list("Node"))
        }
        return [f"{node} ran {commands}" for node, commands in ran.items() if commands != wanted]


class MaintenancePolicy(Single):
    """Each round takes an upgrade, a check of the nodes and a reboot."""

    fleet = SMALL.model_copy(update={"workers": 2, "pace": 0.1})
    has_agents = starts_rollouts = True
    is_one_shot = False
    _REBOOTED = "worker-2"

    def manifest(self, number: int) -> Json:
        (self.lab.root(self._REBOOTED) / "run/reboot-required").touch()
        spec = {"kubernetesVersion": f"v1.33.{number}", "reboot": "IfRequired"}
        return MAINTENANCE_POLICY.new("cluster", annotations=PACING) | {"spec": spec}

    def undone(self, number: int, since: float) -> list[str]:
        fleet = self.lab.fleet
        rebooted = [run.node for run in self.lab.ledger("systemctl reboot") if run.start >= since]
        return [
            *kubelets_not_at(self.lab, f"v1.33.{number}", [*fleet.control_plane_names, *fleet.worker_names]),
            *([] if rebooted == [self._REBOOTED] else [f"these were rebooted: {rebooted}"]),
            *invariants.leftovers(self.lab),
        ]

    def remains(self) -> list[str]:
        return [f"{name_of(obj)} is left" for kind in (OPERATION, NODE_ROLLOUT) for obj in self.lab.list(kind.name)]


class EksAnywhere(Single):
    share = 8
    is_rollout = True
    command = "upgrader upgrade kubelet-kubectl"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        deploy_shop(lab)
        lab.set_version("cp-1", kubelet="v1.33.99", control_plane="v1.33.99")
        _install(lab, "eks-anywhere/stand-in-crds.yaml")
        lab.apply(_EXAMPLES / "eks-anywhere/cluster.yaml")
        lab.apply(
            SECRET.new("demo-kubeconfig", "eksa-system") | {"stringData": {"value": own_kubeconfig(lab).read_text()}}
        )

    def manifest(self, number: int) -> Json:
        (upgrade,), version = _example("eks-anywhere/machine-deployment-upgrade.yaml"), f"v1.33.{number}-eks-1-33-1"
        images = {version: f"images.lab.invalid/upgrader:{version}"}
        self.lab.apply(CONFIG_MAP.new("in-place-upgrade", "eksa-system") | {"data": images})
        machine = json.loads(base64.b64decode(upgrade["spec"]["machineSpecData"])) | {"version": version}
        data = base64.b64encode(json.dumps(machine).encode()).decode()
        upgrade["spec"] |= {"kubernetesVersion": version, "machineSpecData": data}
        return upgrade

    def undone(self, number: int, since: float) -> list[str]:
        workers, version = self.lab.fleet.worker_names, f"v1.33.{number}"
        machines = [self.lab.get("Machine", f"demo-{node}", "eksa-system") for node in workers]
        stale = [name_of(each) for each in machines if not each["spec"]["version"].startswith(f"{version}-")]
        return [*kubelets_not_at(self.lab, version, workers), *(f"{name} has its old version" for name in stale)]

    def remains(self) -> list[str]:
        held = [name_of(each) for each in self.lab.list("Machine") if dig(each, "metadata", "annotations")]
        left = [*self.lab.list("NodeUpgrade"), *self.lab.list("Pod", "eksa-system")]
        return [*(f"{name} is kept from remediation" for name in held), *(f"{name_of(obj)} is left" for obj in left)]


class NodeObservability(Single):
    share = 4
    is_one_shot = False
    _DROP_IN = "etc/systemd/system/crio.service.d/10-mco-profile-unix-socket.conf"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.fault("no-crio-drop-in")
        _install(lab, "node-observability/lab/machine-config-crds.yaml")
        await_true("the nodes to join a pool", lambda: len(lab.list("Node", labels=WORKER_LABEL)) == lab.fleet.workers)

    def manifest(self, number: int) -> Json:
        (config,) = _example("node-observability/profiling.yaml")
        config["spec"]["nodeSelector"] = {WORKER_LABEL: ""}
        return config

    def _profiling(self) -> list[str]:
        return [node for node in self.lab.fleet.worker_names if (self.lab.root(node) / self._DROP_IN).exists()]

    def undone(self, number: int, since: float) -> list[str]:
        return [f"{node} does not profile" for node in set(self.lab.fleet.worker_names) - set(self._profiling())]

    def remains(self) -> list[str]:
        made = map(name_of, [*self.lab.list("MachineConfig"), *self.lab.list("MachineConfigPool")])
        ours = [name for name in made if "nodeobservability" in name and not name.startswith("rendered-")]
        return [*(f"{node} still profiles" for node in self._profiling()), *(f"{name} is left" for name in ours)]


class Gardener(Single):
    share = 8
    is_one_shot = False

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        namespace, cluster, self._runtime = _example("gardener/gvisor.yaml")
        secret = SECRET.new("gardener", name_of(namespace)) | {
            "stringData": {"kubeconfig": own_kubeconfig(lab).read_text()}
        }
        for manifest in (namespace, cluster, secret):
            lab.apply(manifest)
        labels = {"worker.gardener.cloud/pool": "sandboxed", "worker.gardener.cloud/cri-name": "containerd"}
        for node in lab.fleet.worker_names:
            lab.patch("Node", node, {"metadata": {"labels": labels}})
        lab.fault("slow", None, "restart containerd", seconds=3, count=0)

    def manifest(self, number: int) -> Json:
        self._runtime["spec"]["providerConfig"]["configFlags"] = {"net-raw": json.dumps(number % 2 == 0)}
        return self._runtime

    def undone(self, number: int, since: float) -> list[str]:
        flag = f'net-raw = "{json.dumps(number % 2 == 0)}"'
        restarted = {run.node for run in self.lab.ledger("restart containerd") if run.start >= since}
        return [
            f"{node}'s containerd does not run with {flag}"
            for node in self.lab.fleet.worker_names
            if node not in restarted or flag not in (self.lab.root(node) / "etc/containerd/runsc.toml").read_text()
        ]

    def remains(self) -> list[str]:
        installers = self.lab.list("DaemonSet", labels="app.kubernetes.io/name=slipway-installer")
        return [f"{name_of(obj)} is left" for obj in [*installers, *self.lab.list("RuntimeClass")]]


class DataPlane(Single):
    fleet = SMALL.model_copy(update={"control_planes": 0, "workers": 0})
    has_agents = True
    _SERVICES: ClassVar = {
        "compute-0": ["install", "activate"],
        "compute-1": ["install", "activate"],
        "network-0": ["install"],
    }

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self._hosts = SshHosts(lab)
        self._hosts.start(list(self._SERVICES))
        self._hosts.start_worker()
        *services, self._plane = _example("dataplane/two-roles.yaml")
        for service in services:
            lab.apply(service)

    def manifest(self, number: int) -> Json:
        for host in self._SERVICES:
            (self._hosts.root(host) / "journal").write_text("")
        return self._plane

    def undone(self, number: int, since: float) -> list[str]:
        ran = {host: (self._hosts.root(host) / "journal").read_text().split() for host in self._SERVICES}
        return [f"{host} ran {ran[host]}" for host, wanted in self._SERVICES.items() if ran[host] != wanted]

    def remains(self) -> list[str]:
        kinds = ("OpenStackDataPlaneRole", "OpenStackDataPlaneNode")
        return [f"{name_of(obj)} is left" for kind in kinds for obj in self.lab.list(kind)]

    def kill_agents(self) -> bool:
        """Its nearest thing to an agent is the Ansible worker."""
        self.lab.kill(ANSIBLE_WORKER)
        time.sleep(0.5)
        self._hosts.start_worker()
        return True
