"""Runs a NodeRollout on the rollout engine."""

from functools import partial

from slipway_operator.activities.admission import require_admission_policy
from slipway_operator.activities.api import RolloutDriver
from slipway_operator.activities.node_rollout import status
from slipway_operator.activities.node_rollout.actions import BOOT_ID, REQUIRED, CheckReboot
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT, RECORD, RecordSpec, options_of, spec_of
from slipway_operator.activities.node_rollout.plan import CHECK_REBOOT, plan_rollout
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.activities.rollout.node.tasks import run_on_node
from slipway_operator.activities.status import publish
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials
from slipway_operator.core.objects import dig, digest, fit, labels_of
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan, Stage
from slipway_operator.core.policy import Options
from slipway_operator.core.progress import NodeProgress, Outcome
from slipway_operator.core.rbac import COMMANDS_POLICY
from slipway_operator.core.status import ROUTINE, Event
from slipway_operator.core.steps import ApiStep, OnNode
from slipway_operator.kube import events
from slipway_operator.kube.waits import changes_to


class NodeRolloutDriver(RolloutDriver):
    record_kind = RECORD

    @classmethod
    def options(cls, owner: Json) -> Options:
        return options_of(owner)

    @classmethod
    def options_given(cls, owner: Json) -> set[str]:
        typed = {name.replace("_", "-") for name in spec_of(owner).policy.model_fields_set}
        return super().options_given(owner) | typed

    def planned_fields(self, owner: Json) -> object:
        return spec_of(owner).model_dump(exclude={"policy"}, exclude_defaults=True)

    async def plan(self, owner: Json) -> Blueprint:
        nodes = [essentials(node) async for node in self.kube.each(NODE)]
        return plan_rollout(spec_of(owner), self.options(owner), nodes)

    async def admit(self, owner: Json) -> None:
        if spec_of(owner).steps:
            await require_admission_policy(
                self.kube, COMMANDS_POLICY, NODE_ROLLOUT, "spec.steps", "who may run commands"
            )

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        return Ref(kind=RECORD, name=fit(f"{plan.owner.name}-{node}-{digest([plan.owner.uid, node], 5)}"))

    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json:
        record = RECORD.new(self.record_ref(plan, stage, node).name, ownerReferences=[plan.owner.as_owner()])
        return record | {"spec": RecordSpec(rollout=plan.owner.name, node_name=node).wire()}

    def record_status(self, record: Json, stage: Stage, progress: NodeProgress) -> Json:
        return status.record_status(progress)

    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        patch = partial(status.rollout_status, overview=overview, now=now())
        await publish(self.kube, Ref.to(NODE_ROLLOUT, owner), None, status=patch, known=owner)

    async def perform(self, run: NodeRun, step: ApiStep) -> Outcome:
        return await (_check_reboot if step.name == CHECK_REBOOT.name else _confirm_boot)(run)

    async def complete(self, owner: Json, plan: Plan) -> list[str]:
        records = progress_of_all(self.kube, RECORD, plan.owner)
        warnings = status.reboot_warnings({progress.node: progress.data async for _, progress in records})
        if warnings and ROUTINE not in labels_of(owner):  # A policy warns for its own checks.
            event = Event(reason="RebootWarning", message="\n".join(warnings), warning=True)
            await events.record(self.kube, plan.owner, event)
        return [f"Warning: {each}" for each in warnings]


async def _check_reboot(run: NodeRun) -> Outcome:
    outcome = await run_on_node(run, OnNode.doing(CheckReboot()))
    if outcome.result != "done" or outcome.data.get(REQUIRED):
        return outcome
    message = " ".join(status.doubts({run.node: outcome.data})) or "no reboot was required"
    return Outcome(result="needless", message=message, data=outcome.data)


async def _confirm_boot(run: NodeRun) -> Outcome:
    """Until its kubelet has reported since the boot, a Node's Ready condition is from before it."""
    progress = await run.record.progress()
    boot_id = progress.data.get(BOOT_ID) if progress else None

    async def observe() -> WaitReason | Outcome:
        if (node := await run.read_node()) is None:
            return run.gone()
        reported = dig(node, "status", "nodeInfo", "bootID")
        fresh = boot_id in (None, reported)
        return Outcome() if fresh else WaitReason(f"the kubelet to report boot {boot_id} (it reports {reported})")

    return await run.wait(observe, changes_to(run.node_ref), limit=lambda policy: policy.ready_timeout)
