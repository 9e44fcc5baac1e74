"""Scenarios that keep two or three resources at work together, beside hooks and a HealthCheck that the seed draws."""

import json
import re
import time
from contextlib import ExitStack
from itertools import count
from random import Random
from typing import ClassVar

from benchmarks.chaos.person import PATIENCE, Broken, Resource
from benchmarks.chaos.rounds import FLEET, POLICY, ROLLOUTS, SMALL, Round, Scenario
from benchmarks.chaos.rules.mixtures import BACK, OUT, SET, UNSET
from benchmarks.harness import await_true, running_lab
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import DEPLOYMENT
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import dig, name_of
from slipway_operator.core.status import fingerprint
from slipway_operator.core.versions import Version
from slipway_operator.lab.handle import Lab

SOAK = 6
GPU = "nvidia.com/gpu"
CANARY = "worker-1"
DEGRADED = "lab.invalid/degraded"
"""A label on a Node, while which the round's HealthCheck does not hold."""
_HOSTNAME = "kubernetes.io/hostname"
_MOST_AT_WORK = 3


def echo(word: str) -> list[Json]:
    return [{"name": word, "command": ["echo", word]}]


def selecting(nodes: list[str]) -> Json:
    return {"matchExpressions": [{"key": _HOSTNAME, "operator": "In", "values": nodes}]}


def claimed_by(policy: Resource) -> list[str]:
    return list(policy.obj["spec"]["nodeSelector"]["matchExpressions"][0]["values"])


def nodes_of(lab: Lab) -> list[str]:
    return [*lab.fleet.control_plane_names, *lab.fleet.worker_names]


def api_servers(lab: Lab) -> list[Version]:
    """A mirror pod is gone for a moment while its manifest is replaced."""

    def listed() -> list[Json]:
        return lab.list("Pod", "kube-system", labels="component=kube-apiserver")

    while len(pods := listed()) < lab.fleet.control_planes:
        await_true("the API servers' pods", lambda: len(listed()) == lab.fleet.control_planes, PATIENCE)
    return sorted(Version.parse(pod["spec"]["containers"][0]["image"].rpartition(":")[2]) for pod in pods)


def next_version(lab: Lab) -> Version:
    """An upgrade that was stopped among the control planes is finished first."""
    oldest, *_, newest = api_servers(lab) * 2
    return Version(newest.major, newest.minor, newest.patch + (oldest == newest))


class Mixture(Scenario):
    """Each kind of work is a method that types the command which starts it."""

    fleet = SMALL.model_copy(update={"workers": 2, "pace": 0.05})
    faults_in_a_round = 12
    has_agents = starts_rollouts = True
    is_one_shot = False
    works: ClassVar[tuple[str, ...]] = ()
    """What it draws from, whenever fewer than two resources are at work."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.kinds = ROLLOUTS
        self._numbers = count(1)
        self.furnish(lab)

    def furnish(self, lab: Lab) -> None:
        for node in lab.fleet.worker_names:
            lab.patch(
                "Node", node, {"status": {"capacity": {GPU: "4"}, "allocatable": {GPU: "4"}}}, subresource="status"
            )
        labels = {"app": "web"}
        pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "web:1"}]}}
        if lab.fleet.workers > 1:
            lab.apply(
                DEPLOYMENT.new("web", "default") | {"spec": {"selector": {"matchLabels": labels}, "template": pod}}
            )

    def keep_busy(self, current: Round, chance: Random, **options: str) -> None:
        wanted = 2 if current.own else chance.randint(2, _MOST_AT_WORK)
        self.guard(current, chance)
        self.lead(current, chance)
        while len(current.at_work) < wanted:
            busy = {each.work for each in current.own if not (each.is_gone or self.is_over(each))}
            self.start(current, chance, chance.choice([work for work in self.works if work not in busy] or ["reboot"]))

    def lead(self, current: Round, chance: Random) -> None:
        """Starts the resource that the scenario is named after, if the round lacks it."""

    def guard(self, current: Round, chance: Random, *, with_a_check: bool = False) -> None:
        """Once for each round, and before its first rollout, since a plan takes them in."""
        if current.person.has_noted("chose the guards"):
            return
        current.note("chose the guards")
        ready = "object.status.conditions.exists(c, c.type == 'Ready' && c.status == 'True')"
        well = f"{ready} && !object.spec.?unschedulable.orValue(false) && !('{DEGRADED}' in object.metadata.labels)"
        guards: dict[str, Json] = {
            "a hook": NODE_HOOK.new("balancer")
            | {"spec": {"before": echo(OUT), "after": echo(BACK), "undo": echo(BACK)}},
            "a hook that runs once": NODE_HOOK.new("noout")
            | {"spec": {"once": True, "before": echo(SET), "after": echo(UNSET), "undo": echo(UNSET)}},
            "a health check": HEALTH_CHECK.new("storage")
            | {"spec": {"target": {"apiVersion": "v1", "resource": "nodes"}, "expression": well}},
        }
        for what in sorted({*chance.sample(list(guards), chance.randint(1, 2)), *["a health check"] * with_a_check}):
            for lab in self.labs:
                lab.apply(guards[what])
                current.afterwards.callback(lab.delete, guards[what]["kind"], name_of(guards[what]))
            current.note(f"added {what}")

    def start(self, current: Round, chance: Random, work: str, **details: object) -> Resource:
        self.guard(current, chance)
        current.go_on("room for more work", lambda: len(current.at_work) < _MOST_AT_WORK)
        resource: Resource = getattr(self, work)(current, chance, **details)
        resource.work = work
        return resource

    def tend(self, current: Round) -> None:
        """Preflight refuses a cluster in which another rollout has a node down just then."""
        for resource in current.resources.values():
            if dig(resource.obj, "spec", "upgrade"):
                resource.may_fail = resource.summary.stage <= 1

    def make_way(self, current: Round) -> None:
        """Before a command that starts work."""

    def launch(self, current: Round, lab: Lab, *words: str) -> Resource | None:
        """The resource that the command has created, if it has."""

        def created() -> Resource | None:
            current.look()
            return next((each for each in current.own if each.uid not in known), None)

        self.make_way(current)
        known = set(current.resources)
        command = current.person.type(lab, *words, until=created)
        if resource := created():
            resource.typed = words
            resource.commands.append(command)
        return resource

    def _insist(self, current: Round, lab: Lab, *words: str, gated: bool = False) -> Resource:
        """A fault that still waits for a request may refuse the command."""
        words = (*words, "--yes", *["--gates", "start"] * gated)
        for _ in range(5):
            if resource := self.launch(current, lab, *words):
                if gated:
                    current.note("gated", about=resource)
                return resource
        raise Broken(f"{words} starts nothing: {current.person.commands[-1].output}")

    def _apply(self, current: Round, lab: Lab, manifest: Json, *, gated: bool = False) -> Resource:
        file = lab.home.state / f"{name_of(manifest)}.json"
        file.write_text(json.dumps(manifest))
        return self._insist(current, lab, "apply", "-f", str(file), gated=gated)

    def _some_nodes(self, lab: Lab, chance: Random, *, just_one: bool) -> list[str]:
        """A worker node, and perhaps another node. A cluster's only control plane is spared."""
        first = chance.choice(lab.fleet.worker_names)
        others = nodes_of(lab) if lab.fleet.control_planes > 1 else lab.fleet.worker_names
        others = [] if just_one else [node for node in others if node != first]
        return sorted({first, chance.choice(others or [first])})

    def _expect(self, current: Round, resource: Resource, nodes: list[str], command: str) -> Resource:
        for node in nodes:
            current.note("expects", node, resource, command)
        return resource

    def reboot(self, current: Round, chance: Random, gated: bool = False) -> Resource:
        lab = chance.choice(self.labs)
        nodes = self._some_nodes(lab, chance, just_one=gated)
        is_taken = any(each.work == "reboot" and not each.is_gone for each in current.own)
        words = ["-l", f"{_HOSTNAME} in ({','.join(nodes)})", *["--name", f"kernel-{next(self._numbers)}"] * is_taken]
        resource = self._insist(current, lab, "reboot", *words, gated=gated or chance.random() < 0.3)
        return self._expect(current, resource, nodes, "systemctl reboot")

    def commands(self, current: Round, chance: Random, gated: bool = False, nodes: list[str] | None = None) -> Resource:
        lab = chance.choice(self.labs)
        nodes = nodes or self._some_nodes(lab, chance, just_one=gated)
        name = f"patch-{next(self._numbers)}"
        manifest = NODE_ROLLOUT.new(name) | {"spec": {"nodeSelector": selecting(nodes), "steps": echo(name)}}
        resource = self._apply(current, lab, manifest, gated=gated or chance.random() < 0.3)
        return self._expect(current, resource, nodes, f"echo {name}")

    def canary(self, current: Round, chance: Random) -> Resource:
        words = ["--name", f"canary-{next(self._numbers)}", "--canary-nodes", CANARY, "--soak", f"{SOAK}s"]
        resource = self._insist(current, self.lab, "reboot", "-l", "!node-role.kubernetes.io/control-plane", *words)
        resource.may_fail = True
        current.note("soaks", CANARY, resource, SOAK)
        return self._expect(current, resource, self.lab.fleet.worker_names, "systemctl reboot")

    def upgrade(self, current: Round, chance: Random) -> Resource:
        version = next_version(self.lab)
        behind = [name_of(node) for node in self.lab.list("Node") if kubelet_version(node) != version]
        resource = self._insist(current, self.lab, "upgrade", "--to", str(version), gated=chance.random() < 0.3)
        return self._expect(current, resource, behind, "restart kubelet")

    def accept(self, current: Round) -> list[str]:
        return []


class Rollouts(Mixture):
    fleet = Mixture.fleet.model_copy(update={"control_planes": 3})
    share = 20
    works = ("reboot", "commands", "canary", "upgrade")


class Policies(Mixture):
    """One policy for the cluster, or one for each of two pools, and a rollout of the person's own."""

    share = 24
    works = ("reboot", "commands")

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self.kinds = (*ROLLOUTS, POLICY)

    def policies(self, current: Round) -> list[Resource]:
        return [each for each in current.own if each.kind == POLICY and not each.controls.stop]

    def lead(self, current: Round, chance: Random, options: Json | None = None) -> None:
        """With options, which a fault gives, they have no upgrade to do."""
        if any(each.kind == POLICY and not each.is_gone for each in current.own):
            return
        *most, last = nodes = nodes_of(self.lab)
        kubelets = [version for node in self.lab.list("Node") if (version := kubelet_version(node))]
        version = min(kubelets) if options else next_version(self.lab)
        self.ask_for_a_reboot(chance.choice(self.lab.fleet.worker_names))
        for pool in chance.choice([[nodes], [most, [last]]]):
            self.start(current, chance, "policy", nodes=pool, version=version, options=options or {})

    def policy(self, current: Round, chance: Random, nodes: list[str], version: Version, options: Json) -> Resource:
        spec: Json = {"kubernetesVersion": str(version), "reboot": "IfRequired"}
        spec |= {"nodeSelector": selecting(nodes), "policy": options}
        manifest = MAINTENANCE_POLICY.new(f"pool-{next(self._numbers)}") | {"spec": spec}
        resource = self._apply(current, self.lab, manifest)
        current.note("wants", about=resource, detail=version, at=current.began)
        current.note("claims", about=resource, detail=" ".join(nodes), at=current.began)
        return resource

    def ask_for_a_reboot(self, node: str) -> str:
        (self.lab.root(node) / "run/reboot-required").touch()
        return node

    def edit(self, current: Round, policy: Resource, spec: Json) -> None:
        """As kubectl or a GitOps tool would."""
        current.note("gave it work", about=policy, detail=spec)
        if "kubernetesVersion" in spec:
            current.note("wants", about=policy, detail=spec["kubernetesVersion"])
        policy.patch({"spec": spec})

    def tend(self, current: Round) -> None:
        """A version that was taken back too late is refused, and the status says which to name."""
        super().tend(current)
        for policy in self.policies(current):
            advised = re.search(r"Use (v\S+) or later", policy.summary.message)
            if advised and policy.summary.observed == fingerprint(policy.obj) and policy.left_until < time.time():
                self.edit(current, policy, {"kubernetesVersion": advised[1]})

    def wind_up(self, current: Round) -> None:
        """What a policy has put off waits for its next check. Such frequent checks all along would slow the run."""
        for policy in self.policies(current):
            self.edit(current, policy, {"checkInterval": "15s"})

    def is_over(self, resource: Resource) -> bool:
        """A pool cannot get a version that the control plane lacks, and it waits for that."""
        if resource.kind != POLICY or "cp-1" in claimed_by(resource) or resource.controls.stop:
            return super().is_over(resource)
        others = [Resource(self.lab, obj) for obj in self.lab.list(POLICY) if obj["metadata"]["uid"] != resource.uid]
        is_ahead = Version.parse(resource.obj["spec"]["kubernetesVersion"]) > api_servers(self.lab)[0]
        is_alone = all(each.controls.stop for each in others) and not dig(resource.obj, "status", "active")
        return super().is_over(resource) or (is_ahead and is_alone)

    def accept(self, current: Round) -> list[str]:
        lacks = []
        rolled_back = {act.node for act in current.person.notes if act.what == "rolls back"}
        for policy in self.policies(current):
            wanted = Version.parse(policy.obj["spec"]["kubernetesVersion"])
            for node in claimed_by(policy) if Scenario.is_over(self, policy) else ():
                if (kubelet_version(self.lab.get("Node", node)) or wanted) < wanted and node not in rolled_back:
                    lacks.append(f"{node} is not at {wanted}")
                if (self.lab.root(node) / "run/reboot-required").exists():
                    lacks.append(f"{node} still asks for a reboot")
        return lacks

    def remains(self) -> list[str]:
        return [f"{name_of(obj)} is left" for kind in ROLLOUTS for obj in self.lab.list(kind)]


class Fleets(Mixture):
    """A minor's newest patch goes to a member, soaks there, and goes on to the hub's own cluster."""

    fleet = Mixture.fleet.model_copy(update={"workers": 1})
    share = 18
    faults_in_a_round = 10
    works = ("reboot", "commands")

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self._stack = ExitStack()
        self._patches = count(1)
        self.member = self._stack.enter_context(running_lab(self.fleet, audit=True, worker=False, temporal=False))
        self.furnish(self.member)
        self.labs = [self.member, lab]
        self.kinds = (*ROLLOUTS, FLEET)
        self.env = {"TEMPORAL_ADDRESS": lab.temporal_address}
        for name, cluster, flags in (("dev", self.member, ["--no-own-worker"]), ("prod", lab, [])):
            if (added := lab.slipway("fleet", "add", name, "--kubeconfig", cluster.kubeconfig, *flags)).exit_code:
                raise Broken(added.output)

    def release_a_patch(self) -> None:
        self.lab.call("release", version=f"v1.33.{next(self._patches)}")

    def lead(self, current: Round, chance: Random) -> None:
        if not any(each.kind == FLEET for each in current.own):
            self.start(current, chance, "promotion")

    def promotion(self, current: Round, chance: Random) -> Resource:
        self.release_a_patch()
        template = {"kind": "Operation", "spec": {"upgrade": {"kubernetesVersion": "v1.33"}}}
        stages = [
            {"name": "dev", "clusters": ["dev"], "soak": f"{SOAK}s"},
            {"name": "prod", "clusters": ["prod"], "approval": chance.random() < 0.5},
        ]
        manifest = FLEET_ROLLOUT.new(f"up-{next(self._numbers)}") | {"spec": {"template": template, "stages": stages}}
        resource = self._apply(current, self.lab, manifest)
        resource.may_fail = True
        current.note("soaks", about=resource, detail=SOAK)
        current.afterwards.callback(self._remove_its_rollouts, current, resource)
        return resource

    def _remove_its_rollouts(self, current: Round, promotion: Resource) -> None:
        for each in current.resources.values():
            if each.parent == promotion.uid and not each.is_gone:
                current.delete(each)

    def accept(self, current: Round) -> list[str]:
        versions = {kubelet_version(node) for lab in self.labs for node in lab.list("Node")}
        succeeded = any(each.kind == FLEET and each.summary.phase == "Succeeded" for each in current.own)
        return [f"the kubelets are at {sorted(map(str, versions))}"] if succeeded and len(versions) > 1 else []

    def close(self) -> None:
        self._stack.close()
