"""ControlPlaneUpgrade and MachineDeploymentUpgrade, which make a NodeUpgrade for each of their Machines."""

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.eks_anywhere import cluster_api
from slipway_operator.activities.eks_anywhere.cluster_api import ControlPlaneTemplate, MachineTemplate
from slipway_operator.activities.eks_anywhere.driver import UpgradeDriver
from slipway_operator.activities.eks_anywhere.models import (
    CONTROL_PLANE_UPGRADE,
    EKSA_SYSTEM,
    MACHINE_DEPLOYMENT_UPGRADE,
    NODE_UPGRADE,
    ControlPlaneUpgradeSpec,
    GroupUpgradeStatus,
    MachineDeploymentUpgradeSpec,
    NodeUpgradeSpec,
    Reference,
    finalizer_of,
)
from slipway_operator.activities.eks_anywhere.plan import (
    DONE_EARLIER,
    KUBE_VIP,
    KUBE_VIP_KEY,
    KUBEADM_FIRST,
    NODES,
    PlannedMachine,
    upgrader_name,
)
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.nodes import is_control_plane
from slipway_operator.core.objects import (
    OWNER_UID,
    annotate,
    annotations_of,
    changes,
    dig,
    is_deleting,
    labels_of,
    name_of,
)
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan, Stage
from slipway_operator.core.progress import Outcome, State
from slipway_operator.core.text import some


def reference_to(machine: Json) -> Reference:
    return Reference(kind="Machine", namespace=machine["metadata"]["namespace"], name=name_of(machine))


class GroupDriver(UpgradeDriver):
    machines_field = "spec.machinesRequireUpgrade"

    @classmethod
    def references(cls, owner: Json) -> list[Reference]:
        return [Reference.model_validate(each) for each in dig(owner, "spec", "machinesRequireUpgrade", default=[])]

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        machine = PlannedMachine.of(plan, node).machine.name
        name = f"{machine}-kubeadm-upgrader" if stage.name == KUBEADM_FIRST else upgrader_name(machine)
        return Ref(kind=NODE_UPGRADE, namespace=EKSA_SYSTEM, name=name)

    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json:
        owners = [plan.owner.as_owner()] if plan.owner.namespace == EKSA_SYSTEM else []
        record = NODE_UPGRADE.new(self.record_ref(plan, stage, node).name, EKSA_SYSTEM, ownerReferences=owners)
        return record | {"spec": PlannedMachine.of(plan, node).spec.wire()}

    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        """Counts the records whenever the engine's count changes. That count itself includes skipped nodes."""
        if is_deleting(owner) or dig(owner, "status", "ready") or overview.summary.finished:
            return
        if plan is None or dig(owner, "status", "upgraded") != overview.done + len(plan.detail.get(DONE_EARLIER, [])):
            upgraded = len(await self._upgraded(owner, plan))
            waiting = max(0, len(self.references(owner)) - upgraded)
            await self._write(owner, GroupUpgradeStatus(upgraded=upgraded, require_upgrade=waiting))

    async def complete(self, owner: Json, plan: Plan) -> list[str]:
        """A Machine that was deleted needs no upgrade. One that was skipped or excluded still does."""
        upgraded = await self._upgraded(owner, plan)
        version = plan.detail["version"]
        left = [
            name_of(machine)
            for machine in await self.remaining_machines(owner)
            if cluster_api.node_name_of(machine) not in upgraded and not is_deleting(machine)
        ]
        remarks = [f"It is not ready, since {some(left)} did not get {version}."] if left else await self.finish(plan)
        await self._write(owner, GroupUpgradeStatus(upgraded=len(upgraded), require_upgrade=len(left), ready=not left))
        return remarks

    async def finish(self, plan: Plan) -> list[str]:
        """Called when no Machine needs the upgrade any more, before `ready` says so. Returns remarks."""
        return []

    async def delete(self, owner: Json) -> None:
        """EKS Anywhere's own controller marks nothing, so what it made for this resource is known only by its name."""
        await super().delete(owner)
        names = {upgrader_name(reference.name) for reference in self.references(owner)}
        for record in await self.kube.list(NODE_UPGRADE, EKSA_SYSTEM):
            maker = labels_of(record).get(OWNER_UID)
            inherited = maker is None and name_of(record) in names and dig(record, "status", "completed")
            if inherited or maker == owner["metadata"]["uid"]:
                await self.kube.delete(Ref.to(NODE_UPGRADE, record))

    async def _upgraded(self, owner: Json, plan: Plan | None) -> set[str]:
        records = progress_of_all(self.kube, NODE_UPGRADE, Ref.to(self.kind, owner))
        upgraded = {each.node async for _, each in records if (each.stage, each.state) == (NODES, State.DONE)}
        return upgraded.union(plan.detail.get(DONE_EARLIER, []) if plan else [])

    async def _write(self, owner: Json, status: GroupUpgradeStatus) -> None:
        patch = {"status": status.model_dump()}
        await publish(self.kube, Ref.to(self.kind, owner), None, status=lambda _: patch, known=owner)


class ControlPlaneDriver(GroupDriver):
    kind = CONTROL_PLANE_UPGRADE
    finalizer = finalizer_of(CONTROL_PLANE_UPGRADE)

    @classmethod
    def validate(cls, owner: Json) -> tuple[ControlPlaneUpgradeSpec, ControlPlaneTemplate]:
        spec = parse(ControlPlaneUpgradeSpec, owner.get("spec"), at="spec")
        if not spec.etcd_version:
            raise BadInput("spec.etcdVersion: is empty. Give the tag of etcd's image.")
        return spec, ControlPlaneTemplate.decode(spec.control_plane_spec_data, spec.kubernetes_version)

    def node_spec(self, owner: Json, machine: Json, node: Json, *, first: bool) -> NodeUpgradeSpec:
        if not is_control_plane(node):
            raise BadInput(f"{self.machines_field}: {name_of(machine)} is a worker. Use a MachineDeploymentUpgrade.")
        return NodeUpgradeSpec(
            machine=reference_to(machine),
            kubernetes_version=owner["spec"]["kubernetesVersion"],
            etcd_version=owner["spec"]["etcdVersion"],
            first_node_to_be_upgraded=first,
        )

    async def plan(self, owner: Json) -> Blueprint:
        spec, template = self.validate(owner)
        listed = await self.listed_machines(owner)
        recorded = []
        for machine in listed:
            config, infrastructure = await self._companions(machine, template)
            current = await self.kube.read(config)
            hardware = await self.kube.read(infrastructure)
            if current is None or hardware is None:
                absent = infrastructure if current else config
                raise BadInput(f"{self.machines_field}: Machine {name_of(machine)} has lost its {absent}. Restore it.")
            await cluster_api.rehearse(self.kube, config, template.config_patch(current), template.FIELD)
            cloned_from = annotations_of(hardware).get(cluster_api.CLONED_FROM)
            has = machine["spec"].get("version"), cloned_from, changes(current, template.config_patch(current))
            if has == (spec.kubernetes_version, template.infrastructure_template, False):
                recorded.append(name_of(machine))
        detail = {"version": spec.kubernetes_version, "template": template.spec}
        return await self.blueprint(owner, listed, detail, recorded)

    async def prepare(self, run: NodeRun) -> Outcome:
        """A ConfigMap that an earlier upgrade left would put its old kube-vip on the node, so it is overwritten."""
        outcome = await super().prepare(run)
        if outcome.result == "done":
            config_map = CONFIG_MAP.new(KUBE_VIP.name, KUBE_VIP.namespace, labels={OWNER_UID: run.plan.owner.uid})
            data = {KUBE_VIP_KEY: ControlPlaneTemplate(run.plan.detail["template"]).kube_vip}
            await run.cluster.kube.apply(CONFIG_MAP, config_map | {"data": data})
        return outcome

    async def record_upgrade(self, plan: Plan, target: PlannedMachine) -> None:
        template = ControlPlaneTemplate(plan.detail["template"])
        if machine := await self.kube.edit(target.machine, lambda _: template.machine_patch()):
            config, infrastructure = await self._companions(machine, template)
            await self.kube.edit(config, template.config_patch)
            await self.kube.edit(
                infrastructure, lambda _: annotate({cluster_api.CLONED_FROM: template.infrastructure_template})
            )
            await super().record_upgrade(plan, target)

    async def settle(self, owner: Ref, cluster: Cluster) -> None:
        await super().settle(owner, cluster)
        config_map = None if cluster is self.context.home else await cluster.kube.read(KUBE_VIP)
        if config_map and labels_of(config_map).get(OWNER_UID) == owner.uid:
            await cluster.kube.delete(Ref.to(CONFIG_MAP, config_map))

    async def _companions(self, machine: Json, template: ControlPlaneTemplate) -> tuple[Ref, Ref]:
        """Its KubeadmConfig, at the version that the template is written in, and its infrastructure machine."""
        config = await cluster_api.follow(self.kube, machine, "bootstrap", "configRef", version=template.api_version)
        return config, await cluster_api.follow(self.kube, machine, "infrastructureRef")


class MachineDeploymentDriver(GroupDriver):
    kind = MACHINE_DEPLOYMENT_UPGRADE
    finalizer = finalizer_of(MACHINE_DEPLOYMENT_UPGRADE)

    @classmethod
    def validate(cls, owner: Json) -> tuple[MachineDeploymentUpgradeSpec, MachineTemplate]:
        spec = parse(MachineDeploymentUpgradeSpec, owner.get("spec"), at="spec")
        return spec, MachineTemplate.decode(spec.machine_spec_data, spec.kubernetes_version)

    def node_spec(self, owner: Json, machine: Json, node: Json, *, first: bool) -> NodeUpgradeSpec:
        name = name_of(machine)
        deployment = owner["spec"]["machineDeployment"]["name"]
        if is_control_plane(node):
            raise BadInput(f"{self.machines_field}: {name} is a control plane. Use a ControlPlaneUpgrade for it.")
        if labels_of(machine).get(cluster_api.DEPLOYMENT_NAME, deployment) != deployment:
            raise BadInput(f"{self.machines_field}: {name} does not belong to MachineDeployment {deployment}. Drop it.")
        return NodeUpgradeSpec(machine=reference_to(machine), kubernetes_version=owner["spec"]["kubernetesVersion"])

    async def plan(self, owner: Json) -> Blueprint:
        spec, template = self.validate(owner)
        ref, machine_set = await self._current_machine_set(owner, spec)
        if template.spec["clusterName"] != (cluster := dig(machine_set, "spec", "clusterName")):
            raise BadInput(f"{template.FIELD}: its clusterName should be {cluster}, as in {ref}. Correct it.")
        await cluster_api.rehearse(self.kube, ref, template.patch(machine_set), template.FIELD)
        detail = {"version": spec.kubernetes_version, "machineSet": ref.wire(), "template": template.spec}
        listed = await self.listed_machines(owner)
        recorded = []
        # If the set has this version too, the upgrade is for something else, and a Machine's version proves nothing.
        if dig(machine_set, "spec", "template", "spec", "version") != spec.kubernetes_version:
            recorded = [name_of(each) for each in listed if each["spec"].get("version") == spec.kubernetes_version]
        return await self.blueprint(owner, listed, detail, recorded)

    async def finish(self, plan: Plan) -> list[str]:
        """A MachineSet that has become current since the plan has a newer template, which must not be overwritten."""
        ref = Ref.model_validate(plan.detail["machineSet"])
        if await self.kube.edit(ref, MachineTemplate(plan.detail["template"]).patch):
            return [f"Updated {ref}."]
        return [f"{ref} is gone, so there was none to update."]

    async def _current_machine_set(self, owner: Json, spec: MachineDeploymentUpgradeSpec) -> tuple[Ref, Json]:
        field = "spec.machineDeployment"
        kind = await cluster_api.required_kind(self.kube, cluster_api.MACHINE_DEPLOYMENT)
        ref = cluster_api.resolve(kind, spec.machine_deployment, owner)
        if (deployment := await self.kube.read(ref)) is None:
            raise BadInput(f"{field}: there is no MachineDeployment {ref.namespace}/{ref.name}. Correct it.")
        if not (revision := annotations_of(deployment).get(cluster_api.REVISION)):
            raise BadInput(
                f"{field}: {ref} has no annotation {cluster_api.REVISION}. Let Cluster API reconcile it, then retry."
            )
        kind = await cluster_api.required_kind(self.kube, cluster_api.MACHINE_SET)
        for machine_set in await self.kube.list(
            kind, ref.namespace, labels=f"{cluster_api.DEPLOYMENT_NAME}={ref.name}"
        ):
            if annotations_of(machine_set).get(cluster_api.REVISION) == revision:
                return Ref.to(kind, machine_set), machine_set
        raise BadInput(f"{field}: {ref} has no MachineSet of revision {revision}. Let Cluster API make it, then retry.")
