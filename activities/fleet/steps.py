"""The steps of a FleetRollout's own workflow, which alone write its summary. Each may run twice."""

from datetime import UTC, datetime
from functools import partial

from temporalio import activity

from slipway_operator.activities.admission import admit_packages, require_admission_policy
from slipway_operator.activities.context import Activities
from slipway_operator.activities.fleet.members import list_members
from slipway_operator.activities.fleet.models import FINALIZER
from slipway_operator.activities.fleet.plan import choose_clusters, packages_of
from slipway_operator.activities.fleet.promotion import ClusterTask, FleetStep, Promotion, validate
from slipway_operator.activities.fleet.status import closing_summary, in_a_word, status_for, summary_in
from slipway_operator.activities.requests import Publication, ResourceInput
from slipway_operator.activities.status import publish
from slipway_operator.core.controls import Controls
from slipway_operator.core.decisions import log_of, new_log, review
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import add_finalizer, digest, merged, remove_finalizer
from slipway_operator.core.policy import Policy
from slipway_operator.core.rbac import FLEET_POLICY
from slipway_operator.core.status import Event, Summary, fingerprint, summary_of
from slipway_operator.core.text import some
from slipway_operator.kube.waits import changes_to


class FleetNews(Model):
    step: FleetStep | None = None
    """None: nothing is left but to end."""
    clusters: list[str] = []
    """The clusters that have the step still to do."""
    stages: dict[str, str] = {}
    """How each stage's clusters stand."""
    summary: Summary = Summary()

    @property
    def mark(self) -> str:
        return digest([self.step, self.summary.phase, self.summary.questions, len(self.clusters)])


class NewsCall(ResourceInput):
    told: str
    """The mark of the last news."""


class FleetActivities(Activities):
    @activity.defn(name="fleet-choose-clusters")
    async def choose(self, call: ResourceInput) -> FleetNews:
        """Fix which clusters are in which stage, or adopt what the status says."""
        while (fleet := await self.kube.read(call.owner)) and not Promotion.of(fleet).stop:
            if Promotion.of(fleet).status.clusters:
                await self.kube.edit(call.owner, lambda current: add_finalizer(current, FINALIZER), known=fleet)
                break
            await self._freeze(call.owner, fleet)
        return await self._report(call.owner)

    async def _freeze(self, ref: Ref, fleet: Json) -> None:
        spec = validate(fleet)
        question = "what the author may do"
        kind = spec.template.kind
        await require_admission_policy(self.kube, FLEET_POLICY, ref.kind, "spec.template", question, reading=kind)
        await admit_packages(self.kube, ref.kind, "spec.template", packages_of(spec.template), policy=FLEET_POLICY)
        status = {"clusters": [each.wire() for each in choose_clusters(spec, await list_members(self.context))]}

        def change(current: Json) -> Json:
            is_same = fingerprint(current) == fingerprint(fleet) and not Promotion.of(current).status.clusters
            return {"status": status} if is_same else {}

        await publish(self.kube, ref, None, status=change, known=fleet)

    @activity.defn(name="fleet-await-news")
    async def await_news(self, call: NewsCall) -> FleetNews:
        """Keeps the summary current, and returns when the step has changed or something is worth telling."""

        async def look() -> FleetNews | None:
            news = await self._report(call.owner)
            return news if news.mark != call.told else None

        return await self.context.home.waits.until(look, changes_to(call.owner), deadline=None) or FleetNews()

    async def _report(self, ref: Ref) -> FleetNews:
        """Answers are reviewed first, so that an approval written before its question is removed and opens no stage."""
        fleet = await self.kube.edit(ref, _review_answers)
        if fleet:
            fleet = await publish(self.kube, ref, None, status=_move_on, known=fleet)
        if fleet is None or (step := (promotion := Promotion.of(fleet)).step) is None:
            return FleetNews()
        summary = summary_in(promotion, step).but(observed=fingerprint(fleet))
        await self._show(ref, fleet, summary)
        return FleetNews(
            step=step,
            clusters=[cluster.name for cluster in promotion.unfinished(step)],
            stages={stage: _standing(promotion, stage) for stage in promotion.stages},
            summary=summary,
        )

    @activity.defn(name="fleet-finish")
    async def finish(self, call: ResourceInput) -> Summary | None:
        if (fleet := await self.kube.read(call.owner)) is None:
            return None
        summary = summary_of(fleet)
        news = []
        if not summary.finished:
            summary = closing_summary(Promotion.of(fleet)).but(observed=fingerprint(fleet))
            news = [Event(reason=summary.phase, message=summary.message)]
        await self._show(call.owner, fleet, summary, *news)
        return summary

    @activity.defn(name="fleet-refuse")
    async def refuse(self, call: Publication) -> None:
        await self._show(call.owner, None, call.summary, *call.events)

    async def _show(self, ref: Ref, fleet: Json | None, summary: Summary, *events: Event) -> None:
        def keeping_cause(current: Json) -> Summary:
            return summary.but(retrying="" if summary.finished or summary.settled else summary_of(current).retrying)

        def along_with(current: Json) -> Json:
            """An answer that has just come is reviewed in this write, against the questions that its author saw."""
            return merged(_review_answers(current), remove_finalizer(current, FINALIZER) if summary.finished else {})

        status = partial(status_for, summary=summary, now=datetime.now(UTC))
        await publish(self.kube, ref, keeping_cause, status=status, events=events, along_with=along_with, known=fleet)


def _review_answers(fleet: Json) -> Json:
    log = log_of(fleet) or new_log(fleet, "", Policy())
    return review(log, fleet, Controls.of(fleet), Policy(), datetime.now(UTC)).patch


def _move_on(fleet: Json) -> Json:
    promotion = Promotion.of(fleet)
    if promotion.stop:
        return {"status": {"stopped": True}}
    step = promotion.step
    if step and step.task == ClusterTask.APPROVAL and promotion.may_begin(step.stage):
        return {"status": {"begunStages": [*promotion.status.begun_stages, step.stage]}}
    return {}


def _standing(promotion: Promotion, stage: str) -> str:
    clusters = promotion.in_stage(stage)
    words = dict.fromkeys(in_a_word(cluster) for cluster in clusters)
    return "; ".join(f"{word}: {some(c.name for c in clusters if in_a_word(c) == word)}" for word in words)
