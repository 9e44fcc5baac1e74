"""What the drivers of all three kinds share, and the driver of a NodeUpgrade that stands alone."""

from abc import abstractmethod
from collections.abc import Collection
from datetime import datetime
from functools import partial
from typing import ClassVar, NoReturn

from slipway_operator.activities.api import RolloutDriver
from slipway_operator.activities.context import Cluster, NotYet
from slipway_operator.activities.eks_anywhere import cluster_api, pods
from slipway_operator.activities.eks_anywhere.cluster_api import MACHINE, cluster_of, node_name_of
from slipway_operator.activities.eks_anywhere.models import (
    EKSA_SYSTEM,
    NODE_UPGRADE,
    NodeUpgradeSpec,
    Reference,
    finalizer_of,
)
from slipway_operator.activities.eks_anywhere.plan import (
    CONTROL_PLANE_GATE,
    DONE_EARLIER,
    KUBE_VIP,
    KUBE_VIP_KEY,
    RECORD,
    UPGRADE,
    PlannedMachine,
    StageWork,
    UpgradeOptions,
    behind,
    check_versions,
    stages_for,
)
from slipway_operator.activities.eks_anywhere.status import node_upgrade_status, refusal_status
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.rollout.node.records import owner_of_record
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.activities.rollout.remote import clean_up_in
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NAMESPACE, NODE, POD, Kind, Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import dig, is_deleting, name_of
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan, PlannedNode, Stage, arrange, without_excluded
from slipway_operator.core.progress import NodeProgress, Outcome
from slipway_operator.core.status import Phase, summary_of
from slipway_operator.core.steps import ApiStep
from slipway_operator.core.text import format_duration, some
from slipway_operator.core.trial import CONTROL_PLANE_PODS
from slipway_operator.core.versions import Version
from slipway_operator.kube.waits import Subject

_STATIC_PODS = Subject(POD, "kube-system", labels=CONTROL_PLANE_PODS)


class UpgradeDriver(RolloutDriver):
    record_kind = NODE_UPGRADE
    options_model = UpgradeOptions
    keeps_finalizer = True
    uses_agents = False
    kind: ClassVar[Kind]
    machines_field: ClassVar[str]
    updates_machines: ClassVar[bool] = True

    @classmethod
    def needs_work(cls, owner: Json) -> bool:
        """What EKS Anywhere's own controller finished is not done again."""
        finished = dig(owner, "status", "ready") or dig(owner, "status", "completed")
        if finished and not summary_of(owner).workflow_id and not is_deleting(owner):
            return False
        return super().needs_work(owner)

    @classmethod
    @abstractmethod
    def validate(cls, owner: Json) -> object:
        """Raises BadInput for what is wrong whatever the cluster holds."""

    @classmethod
    @abstractmethod
    def references(cls, owner: Json) -> list[Reference]:
        """The Machines, in order. It must not fail on an invalid resource, which has to be deletable."""

    @abstractmethod
    def node_spec(self, owner: Json, machine: Json, node: Json, *, first: bool) -> NodeUpgradeSpec:
        """Raises BadInput when this kind is not for that node."""

    async def listed_machines(self, owner: Json) -> list[Json]:
        kind = await cluster_api.required_kind(self.kube, MACHINE)
        found = []
        for reference in self.references(owner):
            ref = cluster_api.resolve(kind, reference, owner)
            if (machine := await self.kube.read(ref)) is None:
                raise BadInput(f"{self.machines_field}: there is no Machine {ref.namespace}/{ref.name}. Correct it.")
            if not node_name_of(machine):
                self._wait_for_node(owner, machine)
            found.append(machine)
        if len(clusters := {cluster_of(machine) for machine in found}) > 1:
            names = some(f"{each.namespace}/{each.name}" for each in clusters)
            raise BadInput(f"{self.machines_field}: these Machines are of several clusters ({names}). List one's.")
        return found

    def _wait_for_node(self, owner: Json, machine: Json) -> NoReturn:
        limit = self.options(owner).ready_timeout
        name = name_of(machine)
        if now() < datetime.fromisoformat(machine["metadata"]["creationTimestamp"]) + limit:
            raise NotYet(f"Machine {name} has no node yet")
        raise BadInput(
            f"{self.machines_field}: Machine {name} has had no node for over {format_duration(limit)} (ready-timeout). "
            "Let it join, then retry."
        )

    async def blueprint(
        self, owner: Json, listed: list[Json], detail: Json, recorded: Collection[str] = ()
    ) -> Blueprint:
        """`recorded` names the Machines that say they have had this upgrade. Their kubelets have to agree."""
        version = owner["spec"]["kubernetesVersion"]
        policy = UpgradeOptions.of(owner)
        goal = f"Upgrade to {version}"
        if not listed:
            return Blueprint(goal=goal, nodes={}, stages=[], detail=detail)
        image = await pods.image_for(self.kube, version)
        cluster = await self.context.cluster(cluster_of(listed[0]))
        everyone = {name_of(node): node async for node in cluster.kube.each(NODE)}
        by_node = {node_name_of(machine): machine for machine in listed}
        if len(by_node) < len(listed):
            raise BadInput(f"{self.machines_field}: two of these Machines name the same node. List only one.")
        if missing := by_node.keys() - everyone.keys():
            raise BadInput(f"{self.machines_field}: the workload cluster has no node {some(missing)}. Correct it.")
        nodes = without_excluded([everyone[name] for name in by_node], policy)
        target = Version.parse(version)
        done = [
            name for name in by_node if name_of(by_node[name]) in recorded and kubelet_version(everyone[name]) == target
        ]
        nodes = [node for node in nodes if name_of(node) not in done]
        planned = {}
        for node in nodes:
            machine = by_node[name_of(node)]
            ref = Ref.to(cluster_api.at_version(MACHINE, machine["apiVersion"].rpartition("/")[2]), machine)
            spec = self.node_spec(owner, machine, node, first=node is nodes[0] and not done)
            planned[name_of(node)] = PlannedNode.of(node, **PlannedMachine(machine=ref, spec=spec).wire())
        control_plane = await _control_plane(cluster)
        servers = {name: running for name in control_plane.pods if (running := control_plane.version_on(name))}
        warnings = check_versions(nodes, servers, target)
        if done:
            warnings.append(f"Left out, since an earlier upgrade brought them to {version}: {some(done)}.")
        kubeadm_first = len(nodes) > 1 and bool(behind(servers, target))
        stages = stages_for(
            arrange(nodes, policy),
            version,
            drain=policy.drain,
            record=self.updates_machines,
            kubeadm_first=kubeadm_first,
        )
        return Blueprint(
            goal=f"{goal} with {image}",
            nodes=planned,
            stages=stages,
            cluster=cluster_of(listed[0]),
            warnings=warnings,
            detail=detail | ({DONE_EARLIER: done} if done else {}),
        )

    def record_status(self, record: Json, stage: Stage, progress: NodeProgress) -> Json:
        return node_upgrade_status(record, StageWork.of(stage), progress, now())

    async def perform(self, run: NodeRun, step: ApiStep) -> Outcome:
        if step.name == UPGRADE.name:
            return await pods.UpgraderRun(run).perform()
        if step.name == RECORD.name:
            await self.record_upgrade(run.plan, PlannedMachine.of(run.plan, run.node))
            return Outcome()
        if step.name == CONTROL_PLANE_GATE.name:
            return await _wait_for_control_plane(run)
        return await self.prepare(run)

    async def prepare(self, run: NodeRun) -> Outcome:
        ref = PlannedMachine.of(run.plan, run.node).machine
        machine = await self.kube.edit(ref, lambda current: cluster_api.hold_remediation(current, run.plan.owner.uid))
        if machine is None or is_deleting(machine):
            return run.gone().but(message=f"its Machine {ref.name} was deleted")
        if await run.cluster.kube.get(NAMESPACE, EKSA_SYSTEM) is None:
            privileged = {"pod-security.kubernetes.io/enforce": "privileged"}
            await run.cluster.kube.ensure(NAMESPACE, NAMESPACE.new(EKSA_SYSTEM, labels=privileged))
        return await pods.clear_leftover(run)

    async def record_upgrade(self, plan: Plan, target: PlannedMachine) -> None:
        await self.kube.edit(target.machine, lambda _: {"spec": {"version": target.spec.kubernetes_version}})

    async def running_on(self, owner: Ref, cluster: Cluster, node: str) -> str:
        return await pods.running_on(cluster.kube, owner.uid, node)

    async def let_go(self, run: NodeRun) -> None:
        ref = PlannedMachine.of(run.plan, run.node).machine
        uid = run.plan.owner.uid
        await pods.let_go(run.cluster.kube, uid, run.node)
        await self.kube.edit(ref, lambda machine: cluster_api.release_remediation(machine, uid))

    async def settle(self, owner: Ref, cluster: Cluster) -> None:
        # A planned cluster is always reached through its Secret, so the home cluster means that nothing was planned.
        if cluster is self.context.home:
            return
        await pods.let_go(cluster.kube, owner.uid)
        await cluster_api.release_all(self.kube, owner.uid)

    async def delete(self, owner: Json) -> None:
        """An upgrade that has ended has no plan any more, so its cluster is also looked for through its Machines."""
        ref = Ref.to(self.kind, owner)
        remaining = await self.remaining_machines(owner)
        plan = await read_plan(self.context, ref)
        nodes = set(map(node_name_of, remaining))
        for place in {*map(cluster_of, remaining), *([plan.cluster] if plan and plan.cluster else [])}:
            await clean_up_in(
                self.context, place, ref, owner, lambda cluster: pods.remove(cluster.kube, ref.uid, nodes)
            )
        await cluster_api.release_all(self.kube, ref.uid)

    async def remaining_machines(self, owner: Json) -> list[Json]:
        kind = await cluster_api.stored_kind(self.kube, MACHINE)
        refs = [cluster_api.resolve(kind, each, owner) for each in self.references(owner) if each.name] if kind else []
        return [machine for ref in refs if (machine := await self.kube.read(ref))]


async def _control_plane(cluster: Cluster) -> ControlPlane:
    return ControlPlane.read(await cluster.kube.list(POD, _STATIC_PODS.namespace, labels=_STATIC_PODS.labels), None)


async def _wait_for_control_plane(run: NodeRun) -> Outcome:
    """A Ready node says nothing of its API server, and the next control plane must not go down before that is back."""
    version = Version.parse(PlannedMachine.of(run.plan, run.node).spec.kubernetes_version)

    async def look() -> WaitReason | Outcome:
        obstacle = (await _control_plane(run.cluster)).obstacle(run.node, version)
        return WaitReason(obstacle) if obstacle else Outcome()

    return await run.wait(look, _STATIC_PODS, limit=lambda policy: policy.ready_timeout)


class NodeUpgradeDriver(UpgradeDriver):
    kind = NODE_UPGRADE
    finalizer = finalizer_of(NODE_UPGRADE)
    machines_field = "spec.machine"
    updates_machines = False

    @classmethod
    def validate(cls, owner: Json) -> NodeUpgradeSpec:
        return parse(NodeUpgradeSpec, owner.get("spec"), at="spec")

    @classmethod
    def needs_work(cls, owner: Json) -> bool:
        """A NodeUpgrade that a group's upgrade made is only its record, and gets no workflow."""
        return owner_of_record(owner) is None and super().needs_work(owner)

    @classmethod
    def references(cls, owner: Json) -> list[Reference]:
        return [Reference.model_validate(dig(owner, "spec", "machine", default={}))]

    def node_spec(self, owner: Json, machine: Json, node: Json, *, first: bool) -> NodeUpgradeSpec:
        spec = self.validate(owner)
        if is_control_plane(node) and spec.first_node_to_be_upgraded and not spec.etcd_version:
            raise BadInput("spec.etcdVersion: the first control plane needs it. Add it.")
        return spec

    async def plan(self, owner: Json) -> Blueprint:
        self.validate(owner)
        blueprint = await self.blueprint(owner, await self.listed_machines(owner), {})
        if any(node.control_plane for node in blueprint.nodes.values()):
            cluster = await self.context.cluster(blueprint.cluster)
            if not dig(await cluster.kube.read(KUBE_VIP), "data", KUBE_VIP_KEY):
                raise BadInput(
                    f"spec.machine: a control plane needs {KUBE_VIP_KEY} in the workload cluster's ConfigMap "
                    f"{KUBE_VIP.namespace}/{KUBE_VIP.name}. Create it, or use a ControlPlaneUpgrade."
                )
        return blueprint

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        return plan.owner

    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json:
        return owner

    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        """Once there is a plan, the status follows the node's progress."""
        if plan is None and overview.summary.phase == Phase.FAILED:
            status = partial(refusal_status, message=overview.summary.message, now=now())
            await publish(self.kube, Ref.to(NODE_UPGRADE, owner), None, status=status, known=owner)
