"""What a MaintenancePolicy would do now, by the same decisions as its workflow's."""

from dataclasses import dataclass, replace

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.maintenance import troubles
from slipway_operator.activities.maintenance.children import kind_for
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, Intent, Work
from slipway_operator.activities.maintenance.plan import due_now
from slipway_operator.activities.maintenance.rollbacks import noting_rollbacks
from slipway_operator.activities.maintenance.situation import Situation
from slipway_operator.activities.maintenance.steps import read_situation, read_survey
from slipway_operator.activities.rollout.engine import make_plan
from slipway_operator.activities.rollout.plan.endless_drains import LIVE_PODS
from slipway_operator.activities.rollout.plan.upgraders import upgrader_in, upgrader_warnings
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import merged
from slipway_operator.core.policy import window_state
from slipway_operator.core.text import format_duration
from slipway_operator.starter.drafts import Draft
from slipway_operator.starter.review import Review, missing_releases, review
from slipway_operator.starter.views.plan import section_lines
from slipway_operator.starter.views.text import clock
from slipway_operator.worker.enrolment import DRIVERS

_CHECKS = {
    Work.CHECK_CERTIFICATES: "Read the certificates, and renew them if they are within the margin.",
    Work.CHECK_PACKAGES: "Ask the nodes for package updates, and drain and update those that have any.",
    Work.CHECK_REBOOTS: "Ask the nodes whether they need a reboot, and drain and reboot those that do.",
}


@dataclass(frozen=True)
class PolicyReview:
    owner: Ref
    agenda: list[str]
    """All that is due, in order."""
    waits: list[str]
    """Why the first of it would not begin at once."""
    blockers: list[str]
    warnings: list[str]
    first: Review | None
    """The first rollout that changes nodes. Any later one is planned from what that leaves."""

    def lines(self) -> list[str]:
        due = [f"  {number}. {each}" for number, each in enumerate(self.agenda, 1)]
        lines = [f"{self.owner} would do this now:", *due] if due else [f"{self.owner} would do nothing now."]
        lines += [*self.waits, *section_lines({"Blockers": self.blockers, "Warnings": self.warnings})]
        return [*lines, "", *self.first.lines()] if self.first else lines

    def json(self) -> Json:
        told = {"agenda": self.agenda, "waits": self.waits, "blockers": self.blockers, "warnings": self.warnings}
        return {"owner": self.owner.model_dump(mode="json"), **told, "plan": self.first and self.first.json()}

    @property
    def blocks(self) -> bool:
        return bool(self.blockers or (self.first and self.first.blocks))


async def review_policy(context: Context, draft: Draft) -> PolicyReview:
    """Raises BadInput for what the policy would refuse."""
    stored = await draft.stored(context.kube) or {"metadata": {"uid": "new"}}
    policy = merged(
        {"metadata": {"uid": stored["metadata"]["uid"], "generation": 1}}, await draft.foreseen(context.kube)
    )
    intent = Intent.of(policy, context.default_options)
    at = await read_situation(context, policy)
    at = replace(at, memory=noting_rollbacks(at, troubles.released(at, at.memory)))
    survey = await read_survey(context, at.policy, intent, is_installed=await context.kube.serves(MAINTENANCE_POLICY))
    due, memory = due_now(at, intent, survey)
    if refusals := [each.message for each in memory.obstacles if each.reason == "Refused"]:
        raise BadInput("\n".join(dict.fromkeys(refusals)))
    reviews = {work: await _review(context, work, manifest) for work, manifest in due if not work.is_check}
    first = next(iter(reviews.values()), None)
    held = [*memory.troubles, *memory.obstacles]
    upgraders = set() if first else {upgrader_in(pod) async for pod in context.kube.each(POD, fields=LIVE_PODS)}
    return PolicyReview(
        owner=draft.ref,
        agenda=[_CHECKS.get(work) or f"{reviews[work].plan.goal}." for work, _ in due],
        waits=_waits(at, intent),
        blockers=[each.message for each in held if troubles.is_serious(each)],
        warnings=[
            *(each.message for each in held if not troubles.is_serious(each)),
            *upgrader_warnings(upgraders - {""}),
        ],
        first=first,
    )


async def _review(context: Context, work: Work, manifest: Json) -> Review:
    kind = kind_for(work)
    try:
        plan = await make_plan(DRIVERS[kind](context), kind, manifest)
    except NotYet as error:
        raise BadInput(str(error)) from None
    if missing := await missing_releases(context, plan):
        raise BadInput(f"spec.kubernetesVersion: {missing[-1]}")
    return await review(context, plan)


def _waits(at: Situation, intent: Intent) -> list[str]:
    is_open, opens = window_state(intent.options.window, intent.options.time_zone, at.now)
    waits = {
        "It is suspended, so it starts nothing until that is lifted.": at.controls.paused,
        "It is cancelled, so it starts nothing until that is lifted.": at.controls.cancel,
        f"It first finishes or ends {at.in_hand and at.in_hand.ref}.": at.in_hand,
        f"It waits for its window, which opens {clock(opens or at.now)}.": not is_open,
        f"It checks again every {format_duration(intent.spec.check_interval)}.": True,
    }
    return [wait for wait, applies in waits.items() if applies]
