"""What a policy's decisions need from the cluster."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from activities.context import Context
from activities.kubeadm.mirror import latest_patches
from activities.kubeadm.reading import read_control_plane, read_mirror
from activities.rollout.records import progress_of_all
from resources.errors import BadInput
from resources.kinds import NODE, Ref
from resources.kubeadm.models import TASK
from resources.maintenance.children import CHILD_KINDS, POLICY_LABEL, Child
from resources.maintenance.intent import Intent
from resources.maintenance.models import MAINTENANCE_POLICY, Work, memory_of
from resources.maintenance.situation import Situation, Survey
from resources.maintenance.status import is_ready
from resources.model import Json
from resources.node_rollout.models import RECORD
from resources.nodes import essentials
from resources.objects import dig, is_controlled_by, is_deleting, name_of
from resources.summary import fingerprint, is_switched_on, summary_of, user_annotations
from resources.versions import Version, is_minor


def is_suspended(policy: Json) -> bool:
    return bool(dig(policy, "spec", "suspend")) or is_switched_on(policy, "paused")


async def read_situation(context: Context, policy: Json) -> Situation:
    ref, kube = Ref.to(MAINTENANCE_POLICY, policy), context.kube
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
        suspended=is_suspended(policy),
        cancelled=is_switched_on(policy, "cancel"),
        retries=[token.strip() for token in user_annotations(policy).get("retry", "").split(",")],
        was_ready=is_ready(policy) and summary_of(policy).observed == fingerprint(policy),
    )
    if (child := situation.in_hand) and child.work not in (Work.UPGRADE, Work.RENEW) and child.summary.finished:
        records = progress_of_all(kube, TASK if child.work == Work.CHECK_CERTIFICATES else RECORD, child.ref)
        situation = replace(situation, reports={progress.node: progress.data async for _, progress in records})
    try:
        return replace(situation, intent=Intent.of(policy, context.default_options))
    except BadInput as error:
        return replace(situation, problem=str(error))


async def read_survey(context: Context, ref: Ref, intent: Intent) -> Survey:
    kube, rivals = context.kube, {}
    for other in await kube.list(MAINTENANCE_POLICY):
        if name_of(other) != ref.name and not is_deleting(other):
            with suppress(BadInput):  # One that is invalid starts nothing.
                rivals[name_of(other)] = Intent.of(other, context.default_options)
    nodes = [_with_age(node) async for node in kube.each(NODE)]
    return Survey(nodes, await read_control_plane(kube), await _latest_patch(context, intent), rivals)


def _with_age(node: Json) -> Json:
    small = essentials(node)
    small["metadata"]["creationTimestamp"] = node["metadata"]["creationTimestamp"]
    return small


async def _latest_patch(context: Context, intent: Intent) -> Version | None:
    asked = intent.spec.kubernetes_version or ""
    if not is_minor(asked):
        return None
    minor = int(asked.partition(".")[2])
    return (await latest_patches(*await read_mirror(context, intent.options), [minor])).get(minor)
