"""Runs an Operation on the rollout engine: a RuntimeTaskGroup for each stage, and a RuntimeTask for each node in it."""

import uuid
from dataclasses import replace

from slipway_operator.activities.admission import admit_packages
from slipway_operator.activities.api import RolloutDriver
from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.kubeadm import backups, preflight, status, trial_steps, worker_steps
from slipway_operator.activities.kubeadm.actions import (
    FromMirror,
    InstallKubeadm,
    KubeadmUpgrade,
    Preflight,
    RestoreKubelet,
    SwitchControlPlane,
    UpgradeEtcd,
    UpgradeKubelet,
    WithBinaries,
    WithKubeadmOptions,
)
from slipway_operator.activities.kubeadm.discovery import (
    correctable_options,
    ignored_findings,
    latest_patches,
    read_control_plane,
    read_environment,
    read_kubeadm_files,
)
from slipway_operator.activities.kubeadm.etcd import chosen_tag, finding_for, version_of
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.kubeadm.models import OPERATION, TASK, TASK_GROUP, KubeadmOptions, spec_of
from slipway_operator.activities.kubeadm.plan import plan_operation
from slipway_operator.activities.kubeadm.rolled_back import RollbackMark
from slipway_operator.activities.kubeadm.steps import LIVE_OPTIONS
from slipway_operator.activities.kubeadm.trial import COMMITTING
from slipway_operator.activities.kubeadm.upgrade import open_minors
from slipway_operator.activities.reconfigure.rivals import reconfigurations_under_way
from slipway_operator.activities.rollout.engine import keep
from slipway_operator.activities.rollout.node.run import NodeRun, now
from slipway_operator.activities.rollout.visit.models import PACKAGES_OPTION
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials, kubelet_version
from slipway_operator.core.objects import (
    controller_of,
    dig,
    finalizers_of,
    fit,
    is_controlled_by,
    is_deleting,
    labels_of,
    name_of,
)
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan, Stage
from slipway_operator.core.progress import NodeProgress, Outcome, Verb
from slipway_operator.core.status import PREFIX, Event, summary_of
from slipway_operator.core.steps import ApiStep, OnNode
from slipway_operator.core.text import count, some
from slipway_operator.core.versions import Version

_MOST_FINDINGS = 50
_RECOVERY_MODES: dict[str, Verb] = {"RetryFailedCommand": "retry", "SkipFailedCommand": "skip"}
_CORRECTABLE: dict[str, type[WithBinaries]] = {
    action.name: action for action in (Preflight, InstallKubeadm, KubeadmUpgrade, UpgradeKubelet)
}


class KubeadmDriver(RolloutDriver):
    record_kind = TASK
    options_model = KubeadmOptions

    @classmethod
    def needs_work(cls, owner: Json) -> bool:
        """An Operation that upstream's controller completed has no summary, and must not run again either."""
        completed = dig(owner, "status", "completionTime") and cls.finalizer not in finalizers_of(owner)
        return (not completed or summary_of(owner).finished) and super().needs_work(owner)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups: dict[tuple[str, str], Json | None] = {}
        """Each stage's RuntimeTaskGroup as of its last status update, which spares a read for each node."""

    @classmethod
    def options(cls, owner: Json) -> KubeadmOptions:
        options = KubeadmOptions.of(owner)
        spec = spec_of(owner)
        gates = [*options.gates, "node"] if spec.execution_mode == "Controlled" else options.gates
        return options.but(paused=options.paused or spec.paused or options.restored, gates=gates)

    @classmethod
    def pause(cls, paused: bool) -> Json:
        return {"spec": {"paused": paused}} | ({} if paused else super().pause(paused))

    def planned_fields(self, owner: Json) -> object:
        spec = spec_of(owner)
        fields = spec.model_dump(exclude={"paused", "execution_mode"}, exclude_defaults=True)
        return fields, spec.execution_mode == "DryRun"

    def objection(self, owner: Json, plan: Plan) -> str:
        if self.options(owner).restored:
            return f"{backups.STOPPED}."
        if spec_of(owner).execution_mode == "DryRun" and not plan.dry_run:
            return "spec.executionMode: it is too late for DryRun, since this operation has begun. Undo it, or cancel."
        return ""

    async def admit(self, owner: Json) -> None:
        options = self.options(owner)
        await admit_packages(self.kube, OPERATION, PREFIX + PACKAGES_OPTION, options.packages, options.pins)

    async def plan(self, owner: Json) -> Blueprint:
        environment = await read_environment(self.context, self.options(owner))
        nodes = [essentials(node, COMMITTING) async for node in self.kube.each(NODE)]
        spec = spec_of(owner)
        plane = await read_control_plane(self.kube)
        if spec.upgrade and plane.trials:
            await trial_steps.refuse_anothers_trial(self.kube, owner)
        if spec.upgrade and plane.versions():
            minors = open_minors(spec.upgrade, max(plane.versions()), environment.options.via)
            latest = await latest_patches(environment.release_url, environment.release_ca, minors)
            environment = replace(environment, latest=latest)
        plan = plan_operation(spec, environment, nodes, plane)
        if not (hops := preflight.hops_of(plan)):
            return plan
        await trial_steps.refuse_unfit(self.kube, environment, plan)
        found = await preflight.check_cluster(self.kube, environment, plan, hops)
        blockers = [f"{each} This will block." for each in found if each.blocks(environment.options.ignore_findings)]
        others = [str(each) for each in found if not each.blocks(environment.options.ignore_findings)]
        plan = plan.but(warnings=[*others[:_MOST_FINDINGS], *plan.warnings])
        return plan.warned(blockers=blockers[:_MOST_FINDINGS])

    def claim(self, owner: Json) -> Json:
        wanted = {status.OPERATION_LABEL: fit(name_of(owner), 63), status.UID_LABEL: str(uuid.uuid4())}
        return {key: value for key, value in wanted.items() if key not in labels_of(owner)}

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        return Ref(kind=TASK, name=status.task_name(plan.owner.name, stage, node))

    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json:
        group = self._groups.get((plan.owner.uid, stage.name)) or await self._ensure_group(owner, plan, stage)
        return status.new_task(plan.owner.name, group, stage, node)

    def record_status(self, record: Json, stage: Stage, progress: NodeProgress) -> Json:
        return status.task_status(stage, progress)

    def record_events(self, stage: Stage, before: NodeProgress, after: NodeProgress) -> list[Event]:
        return status.task_events(stage, before, after)

    def answer_on(self, record: Json) -> tuple[Verb, Json] | None:
        verb = _RECOVERY_MODES.get(dig(record, "spec", "recoveryMode"))
        return (verb, {"spec": {"recoveryMode": None}}) if verb else None

    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        if plan and overview.stage is not None and not is_deleting(owner):
            await backups.notice_a_restore(self.kube, owner, plan, overview)
            await self._show_group(owner, plan, plan.stages[overview.stage], overview)
        wanted = status.operation_status(owner, overview, now())
        news = status.pause_events(OPERATION.name, owner, wanted)
        await publish(
            self.kube, Ref.to(OPERATION, owner), None, status=lambda _: {"status": wanted}, events=news, known=owner
        )

    async def _show_group(self, owner: Json, plan: Plan, stage: Stage, overview: Overview) -> None:
        if overview.running or overview.done or overview.failed:
            group: Json | None = await self._ensure_group(owner, plan, stage)
        else:
            group = await self._group(plan, stage)
        keep(self._groups, (plan.owner.uid, stage.name), group)
        if group:
            ref = Ref.to(TASK_GROUP, group)
            wanted = status.group_status(group, stage, overview, now())
            news = status.pause_events(ref.kind.name, group, wanted)
            summary = status.group_summary(stage, overview)
            await publish(self.kube, ref, summary, status=lambda _: {"status": wanted}, events=news, known=group)

    async def _group(self, plan: Plan, stage: Stage) -> Json | None:
        group = await self.kube.get(TASK_GROUP, status.group_name(plan.owner.name, stage))
        return group if group and is_controlled_by(group, plan.owner.uid) else None

    async def _ensure_group(self, owner: Json, plan: Plan, stage: Stage) -> Json:
        if group := await self._group(plan, stage):
            return group
        group = await self.kube.ensure(TASK_GROUP, status.new_group(owner, plan.owner, stage))
        controller = controller_of(group) or {}
        if controller.get("uid") == plan.owner.uid:
            return group
        if controller.get("name") != plan.owner.name:
            raise NotYet(f"the RuntimeTaskGroup {name_of(group)} belongs to something else; delete it")
        await self.kube.delete(Ref.to(TASK_GROUP, group))
        return await self._ensure_group(owner, plan, stage)

    async def adjust(self, run: NodeRun, step: OnNode) -> OnNode:
        """kubeadm's options, etcd's tags and the package mirror are read afresh, so that a retry uses a fix."""
        if step.action == RestoreKubelet.name:
            await self._mark_rollback(run, RestoreKubelet.model_validate(step.arguments).version)
        if step.action == SwitchControlPlane.name:
            switch = await trial_steps.before_switch(run, SwitchControlPlane.model_validate(step.arguments))
            return step.but(arguments=switch.wire())
        if step.action == UpgradeEtcd.name:
            return step.but(arguments=_corrected_etcd(run, UpgradeEtcd.model_validate(step.arguments)).wire())
        action = _CORRECTABLE.get(step.action)
        is_live = run.plan.detail.get(LIVE_OPTIONS)
        if not action or not run.owner_object or not (is_live or action is KubeadmUpgrade):
            return step
        fitted = action.model_validate(step.arguments)
        try:
            options = correctable_options(run.owner_object)
            if isinstance(fitted, WithKubeadmOptions):
                config, patches = await read_kubeadm_files(self.context, options)
                errors = options.ignore_preflight_errors
                fitted = fitted.but(config=config, patches=patches, ignore_preflight_errors=errors)
        except BadInput:
            if is_live:
                raise
            return step  # A plan of 0.1.0 holds its own copy of the files.
        if isinstance(fitted, FromMirror) and fitted.release_url and options.package_repository:
            fitted = fitted.but(use_packages=True, package_repository=options.package_repository)
        if isinstance(fitted, KubeadmUpgrade) and run.plan.nodes[run.node].control_plane:
            for addon in await worker_steps.addons_of(self.context, run.owner_object):
                fitted = fitted.but(patches=fitted.patches | addon.adopted_patches)
            if not (fitted.dry_run or fitted.only_kube_proxy):
                fitted = await trial_steps.before_kubeadm(run, fitted)
        if isinstance(fitted, Preflight):
            patches = {
                release: chosen_tag(tag, options.etcd_tag)
                for release, tag in fitted.etcd_patches.items()
                if not is_ignored(finding_for(version_of(tag)), fitted.ignored)
            }
            fitted = fitted.but(etcd_patches=patches)
        return step.but(arguments=fitted.wire())

    async def _mark_rollback(self, run: NodeRun, kubelet: str) -> None:
        """The mark goes ahead of the command, so that no crash or cancel leaves the old kubelet without it."""
        running = max((await read_control_plane(self.kube)).versions(), default=Version.parse(kubelet))
        mark = RollbackMark(operation=run.plan.owner.uid, version=kubelet, cluster=str(running))
        await run.edit_node(lambda *_: mark.patch())

    async def perform(self, run: NodeRun, step: ApiStep) -> Outcome:
        return await worker_steps.perform(run, step)

    async def describe_node(self, run: NodeRun, node: Json) -> str:
        plane = await read_control_plane(self.kube)
        running = f"{plane.trials[run.node]} on trial" if run.node in plane.trials else plane.version_on(run.node)
        return await super().describe_node(run, node) + (f" and its control plane runs {running}" if running else "")

    async def holds_commit(self) -> str:
        return next((f"{each} to end" for each in await reconfigurations_under_way(self.kube)), "")

    async def break_off(self, owner: Ref, plan: Plan | None) -> list[str]:
        return await trial_steps.left_behind(self.kube)

    async def complete(self, owner: Json, plan: Plan) -> list[str]:
        """A node may have joined after planning or been skipped, and somebody should know."""
        target = plan.detail.get("target")
        if not target or plan.dry_run:
            return []
        version = Version.parse(target)
        behind = [name_of(node) async for node in self.kube.each(NODE) if (kubelet_version(node) or version) < version]
        remarks = []
        if behind:
            remarks.append(f"{count(len(behind), 'node')} not at {target}: {some(behind)}. Run it again for them.")
        addons = await worker_steps.addons_of(self.context, owner)
        if left := worker_steps.left_behind(await read_control_plane(self.kube), addons, version):
            remarks.append(f"Not upgraded: {some(left)}. Run it again to finish.")
        return remarks + await preflight.warnings_of_nodes(self.kube, plan)


def _corrected_etcd(run: NodeRun, action: UpgradeEtcd) -> UpgradeEtcd:
    owner = run.owner_object or {}
    overrides = (each.partition("/") for each in run.policy.override)
    return action.but(
        tag=chosen_tag(action.tag, correctable_options(owner).etcd_tag),
        patience=min(action.patience, run.policy.ready_timeout),
        excused=[node for check, _, node in overrides if check == "control-plane"],
        without_image=is_ignored(f"images/{run.node}", ignored_findings(owner)),
    )
