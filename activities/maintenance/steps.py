"""The steps of a policy's runbook. Each may run twice."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from temporalio import activity

from slipway_operator.activities.admission import require_admission_policy
from slipway_operator.activities.context import Activities, Context
from slipway_operator.activities.kubeadm.discovery import latest_patches, read_control_plane, read_mirror
from slipway_operator.activities.kubeadm.models import TASK
from slipway_operator.activities.maintenance import decisions
from slipway_operator.activities.maintenance.children import CHILD_KINDS, POLICY_LABEL, Child, live_options, steering
from slipway_operator.activities.maintenance.decisions import PolicyVerdict, Situation
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, Intent, Work, memory_of
from slipway_operator.activities.maintenance.plan import Survey, decide_from_cluster
from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.status import publish
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import essentials
from slipway_operator.core.objects import is_controlled_by, is_deleting, name_of
from slipway_operator.core.rbac import CHOOSES_PROGRAMS, COMMANDS_POLICY
from slipway_operator.core.status import PREFIX, fingerprint, summary_of
from slipway_operator.core.versions import Version, is_minor


async def read_situation(context: Context, policy: Json) -> Situation:
    ref = Ref.to(MAINTENANCE_POLICY, policy)
    kube = context.kube
    labelled = [
        obj for kind in CHILD_KINDS if await kube.serves(kind) for obj in await kube.list(kind, labels=POLICY_LABEL)
    ]
    situation = Situation(
        policy=ref,
        generation=policy["metadata"]["generation"],
        now=datetime.now(UTC),
        intent=None,
        memory=memory_of(policy),
        children=[child for obj in labelled if is_controlled_by(obj, ref.uid) and (child := Child.of(obj))],
        controls=Controls.of(policy),
        was_ready=decisions.is_ready(policy) and summary_of(policy).observed == fingerprint(policy),
    )
    if (child := situation.in_hand) and child.work not in (Work.UPGRADE, Work.RENEW) and child.summary.finished:
        records = progress_of_all(kube, TASK if child.work == Work.CHECK_CERTIFICATES else RECORD, child.ref)
        situation = replace(situation, reports={progress.node: progress.data async for _, progress in records})
    try:
        return replace(situation, intent=Intent.of(policy, context.default_options))
    except BadInput as error:
        return replace(situation, problem=str(error))


async def read_survey(context: Context, ref: Ref, intent: Intent) -> Survey:
    kube = context.kube
    rivals = {}
    for other in await kube.list(MAINTENANCE_POLICY):
        if name_of(other) != ref.name and not is_deleting(other):
            with suppress(BadInput):  # One that is invalid starts nothing.
                rivals[name_of(other)] = Intent.of(other, context.default_options)
    nodes = [essentials(node) async for node in kube.each(NODE)]
    return Survey(nodes, await read_control_plane(kube), await _latest_patch(context, intent), rivals)


async def _latest_patch(context: Context, intent: Intent) -> Version | None:
    asked = intent.spec.kubernetes_version or ""
    if not is_minor(asked):
        return None
    minor = int(asked.partition(".")[2])
    return (await latest_patches(*await read_mirror(context, intent.options), [minor])).get(minor)


class Assessment(Model):
    verdict: PolicyVerdict
    fingerprint: str


class VerdictCall(ResourceInput):
    verdict: PolicyVerdict
    fingerprint: str = ""
    """The fingerprint of the policy that was judged."""


class ChildCall(ResourceInput):
    child: Ref


class PolicyActivities(Activities):
    @activity.defn(name="policy-assess")
    async def assess(self, call: ResourceInput) -> Assessment | None:
        """Decides, and writes nothing. None: the policy is gone, and the garbage collector removes its children."""
        policy = await self.kube.read(call.owner)
        if policy is None or is_deleting(policy):
            return None
        situation = await read_situation(self.context, policy)
        verdict = decisions.decide_from_children(situation)
        if verdict is None:
            intent = Intent.of(policy, self.context.default_options)
            # The worker may choose programs, so it passes on such a choice only if its author's right was checked.
            if chosen := intent.given.keys() & CHOOSES_PROGRAMS:
                field = PREFIX + min(chosen)
                await require_admission_policy(self.kube, COMMANDS_POLICY, call.owner.kind, field, "who may set this")
            verdict = decide_from_cluster(situation, intent, await read_survey(self.context, call.owner, intent))
        return Assessment(verdict=verdict, fingerprint=fingerprint(policy))

    @activity.defn(name="policy-report")
    async def report(self, call: VerdictCall) -> None:
        verdict = call.verdict
        status = partial(decisions.policy_status, verdict=verdict, now=datetime.now(UTC))
        news = [event.but(occasion=call.fingerprint) for event in verdict.events]
        await publish(self.kube, call.owner, verdict.summary, status=status, events=news)

    @activity.defn(name="policy-start")
    async def start(self, call: VerdictCall) -> None:
        """Creates the child unless the policy has changed since the verdict. A repeat finds it by its name."""
        policy = await self.kube.read(call.owner)
        manifest = call.verdict.manifest
        if policy and (fingerprint(policy), memory_of(policy)) == (call.fingerprint, call.verdict.memory):
            kind = next(kind for kind in CHILD_KINDS if kind.name == manifest["kind"])
            await self.kube.ensure(kind, manifest)

    @activity.defn(name="policy-steer")
    async def steer(self, call: ChildCall) -> None:
        policy = await self.kube.read(call.owner)
        if policy is None:
            return

        def change(obj: Json) -> Json:
            child = Child.of(obj)
            if child is None or child.summary.finished:
                return {}
            try:
                options = live_options(child.work, Intent.of(policy, self.context.default_options))
            except BadInput:
                options = None
            return steering(obj, options, Controls.of(policy))

        await self.kube.edit(call.child, change)

    @activity.defn(name="policy-discard")
    async def discard(self, call: ChildCall) -> None:
        await self.kube.delete(call.child)
