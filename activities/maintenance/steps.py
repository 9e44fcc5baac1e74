"""The steps of a policy's runbook. Each may run twice."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from temporalio import activity

from slipway_operator.activities.admission import admit_packages, require_admission_policy
from slipway_operator.activities.context import Activities, Context, NotYet
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.discovery import latest_patches, read_control_plane, read_mirror
from slipway_operator.activities.kubeadm.models import OPERATION, TASK
from slipway_operator.activities.kubeadm.rolled_back import MARK
from slipway_operator.activities.maintenance import decisions
from slipway_operator.activities.maintenance.children import (
    CHILD_KINDS,
    POLICY_LABEL,
    Child,
    Orders,
    kind_for,
    label_for,
    live_options,
    steering,
)
from slipway_operator.activities.maintenance.following import may_change, needs_records
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, Intent, Work, facts_of, memory_of
from slipway_operator.activities.maintenance.plan import Survey, decide_from_cluster
from slipway_operator.activities.maintenance.rollbacks import is_open_rollback, nodes_rolling_back
from slipway_operator.activities.maintenance.situation import PolicyVerdict, Situation
from slipway_operator.activities.maintenance.standing import Standing
from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.plan.store import DamagedPlan, read_plan
from slipway_operator.activities.rollout.visit.models import INSTALL_FAILED
from slipway_operator.activities.status import publish
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import essentials
from slipway_operator.core.objects import annotations_of, dig, is_controlled_by, is_deleting, labels_of, merged, name_of
from slipway_operator.core.rbac import CHOOSES_PROGRAMS, COMMANDS_POLICY
from slipway_operator.core.status import PREFIX, explanation, fingerprint, summary_of
from slipway_operator.core.versions import Version, is_minor
from slipway_operator.kube.client import Kube

_MOST_LINKED = 10


async def read_situation(context: Context, policy: Json) -> Situation:
    ref = Ref.to(MAINTENANCE_POLICY, policy)
    kube = context.kube
    served = [kind for kind in CHILD_KINDS if await kube.serves(kind)]
    labelled = [obj for kind in served for obj in await kube.list(kind, labels=f"{POLICY_LABEL}={label_for(ref)}")]
    ours = [obj for obj in labelled if is_controlled_by(obj, ref.uid)]
    upgrades = OPERATION in served and dig(policy, "spec", "kubernetesVersion")
    rollbacks = await _open_rollbacks(kube) if upgrades else []
    # The nodes are read after the rollbacks, so that one which ends meanwhile is seen by its mark.
    nodes = [_with_mark(node, {}) async for node in kube.each(NODE, metadata_only=True)]
    situation = Situation(
        policy=ref,
        generation=policy["metadata"]["generation"],
        now=datetime.now(UTC),
        intent=None,
        memory=memory_of(policy),
        children=[child for child in map(Child.of, ours) if child],
        nodes=nodes,
        rolling_back=nodes_rolling_back(rollbacks, nodes),
        controls=Controls.of(policy),
        was_ready=decisions.is_ready(policy) and summary_of(policy).observed == fingerprint(policy),
    )
    try:
        situation = replace(situation, intent=Intent.of(policy, context.default_options))
    except BadInput as error:
        situation = replace(situation, problem=str(error))
    if (child := situation.in_hand) is None:
        return situation
    plan = None
    with suppress(DamagedPlan):
        plan = await read_plan(context, child.ref)
    situation = replace(situation, standing=Standing.of(plan))
    if not needs_records(situation, child):
        return situation
    found = progress_of_all(kube, TASK if child.ref.kind == OPERATION else RECORD, child.ref)
    records = [
        # Only the cause of a failed installation is read from a log.
        (int(position.partition(".")[0]), each.but(log=each.log if INSTALL_FAILED in each.data else [], evicted=[]))
        async for position, each in found
    ]
    return replace(situation, standing=Standing.of(plan, records))


async def _open_rollbacks(kube: Kube) -> list[Json]:
    """Only an annotation marks a rollback. No policy makes one, so theirs are not even listed."""
    others = kube.each(OPERATION, labels=f"!{POLICY_LABEL}", metadata_only=True)
    refs = [Ref.to(OPERATION, each) async for each in others if is_open_rollback(each)]
    return [found for ref in refs if (found := await kube.read(ref))]


def _with_mark(node: Json, kept: Json) -> Json:
    marks = {key: value for key, value in annotations_of(node).items() if key == MARK}
    metadata = {key: node["metadata"][key] for key in ("name", "creationTimestamp")}
    return merged(kept, {"metadata": metadata | {"labels": labels_of(node), "annotations": marks}})


async def lets_child_go_on(context: Context, ref: Ref, child: Json, node: Json) -> bool:
    """The policy is read afresh, so that its rollout cannot run ahead of an edit, as when the worker has been down."""
    policy = await context.kube.read(ref)
    if policy is None or is_deleting(policy) or (known := Child.of(child)) is None:
        return False
    try:
        return may_change(known, Intent.of(policy, context.default_options), fingerprint(policy), node)
    except BadInput:
        return False


async def wants_reboots(context: Context, ref: Ref) -> bool:
    """By the field alone, since a mistake elsewhere in the policy takes no reboot back."""
    return bool(dig(await context.kube.read(ref) or {}, "spec", "reboot") == "IfRequired")


async def read_survey(context: Context, ref: Ref, intent: Intent, *, is_installed: bool = True) -> Survey:
    """A plan may be asked for before Slipway is installed, and then the installation is not judged."""
    kube = context.kube
    rivals = {}
    headings = {}
    for other in await kube.list_if_served(MAINTENANCE_POLICY):
        if name_of(other) != ref.name and not is_deleting(other):
            with suppress(BadInput):  # One that is invalid starts nothing.
                rivals[name_of(other)] = Intent.of(other, context.default_options)
                headings[name_of(other)] = decisions.heading_for(other)
    nodes = [_with_mark(node, essentials(node)) async for node in kube.each(NODE)]
    refusals = {}
    latest = None
    for work in filter(intent.goal, Work):
        try:
            if is_installed:
                await _admit(context, work, intent)
            latest = await _latest_patch(context, intent) if work == Work.UPGRADE else latest
        except BadInput as error:
            refusals[work] = str(error)
    plane = await read_control_plane(kube) if intent.goal(Work.UPGRADE) else ControlPlane({}, None)
    return Survey(nodes, plane, latest, rivals, refusals, headings)


async def _admit(context: Context, work: Work, intent: Intent) -> None:
    kind = kind_for(work)
    if not await context.kube.serves(kind):
        api = "kubeadm" if kind == OPERATION else "node-rollout"
        raise BadInput(f"The cluster has no kind {kind.name}. Switch it on with the chart's apis.{api}=true.")
    # The worker may choose programs, so it passes on such a choice only if its author's right was checked.
    if chosen := intent.options_for(work).keys() & CHOOSES_PROGRAMS:
        field = PREFIX + min(chosen)
        await require_admission_policy(context.kube, COMMANDS_POLICY, MAINTENANCE_POLICY, field, "who may set this")
    if work in (Work.PACKAGES, Work.CHECK_PACKAGES):
        await admit_packages(context.kube, MAINTENANCE_POLICY, "spec.packages", intent.spec.packages)


async def _latest_patch(context: Context, intent: Intent) -> Version | None:
    asked = intent.spec.kubernetes_version or ""
    if not is_minor(asked):
        return None
    minor = int(asked.partition(".")[2])
    return (await latest_patches(*await read_mirror(context, intent.options), [minor])).get(minor)


class Assessment(Model):
    verdict: PolicyVerdict
    fingerprint: str
    rollouts: list[Ref] = []
    """Those that it keeps, the newest first."""


class VerdictCall(ResourceInput):
    verdict: PolicyVerdict
    fingerprint: str = ""
    """The fingerprint of the policy that was judged."""


class ChildCall(ResourceInput):
    child: Ref
    orders: Orders = Orders()
    fingerprint: str = ""
    """The fingerprint of the policy that the orders follow from."""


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
            verdict = decide_from_cluster(situation, intent, await read_survey(self.context, call.owner, intent))
        kept = sorted((each for each in situation.children if each.ref not in verdict.discard), key=lambda c: -c.number)
        return Assessment(
            verdict=verdict, fingerprint=fingerprint(policy), rollouts=[c.ref for c in kept[:_MOST_LINKED]]
        )

    @activity.defn(name="policy-report")
    async def report(self, call: VerdictCall) -> list[str]:
        """Returns what the policy's page in the Temporal UI says."""
        verdict = call.verdict
        status = partial(decisions.policy_status, verdict=verdict, now=datetime.now(UTC))
        news = [event.but(occasion=call.fingerprint) for event in verdict.events]
        written = await publish(self.kube, call.owner, verdict.summary, status=status, events=news)
        # A policy that cannot count its tries would repeat them without end.
        kept = memory_of(written) if written else None
        if kept and verdict.memory and kept.concluded == verdict.memory.concluded and kept != verdict.memory:
            raise NotYet(f"the CRD {MAINTENANCE_POLICY.qualified} drops part of the status; apply this release's CRDs")
        facts = [f"{name}: {fact}" for name, fact in facts_of(written or {}).items() if fact]
        return [*explanation(summary_of(written)), *facts] if written else []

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
        """A request that has not been judged yet is not passed on. A resume would else overtake the edit beside it."""
        policy = await self.kube.read(call.owner)
        if policy is None or fingerprint(policy) != call.fingerprint:
            return

        def change(obj: Json) -> Json:
            child = Child.of(obj)
            if child is None or child.summary.finished:
                return {}
            try:
                options = live_options(child.work, Intent.of(policy, self.context.default_options))
            except BadInput:
                options = None
            return merged(steering(obj, options, Controls.of(policy)), call.orders.patch(obj, call.fingerprint))

        await self.kube.edit(call.child, change)

    @activity.defn(name="policy-discard")
    async def discard(self, call: ChildCall) -> None:
        await self.kube.delete(call.child)
