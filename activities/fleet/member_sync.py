"""One look at one member: what its task calls for now, and how its entry in the hub's status changes by that."""

from collections.abc import Collection
from datetime import UTC, datetime

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet import progress, soak, template
from slipway_operator.activities.fleet.member_access import reach, read_member
from slipway_operator.activities.fleet.members import Member
from slipway_operator.activities.fleet.models import ClusterStatus, State
from slipway_operator.activities.fleet.progress import failed, moved
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.activities.fleet.status import in_brief
from slipway_operator.activities.rollout.engine import read_plan
from slipway_operator.activities.rollout.health.health_checks import judge
from slipway_operator.core.commands import NODE_NAME
from slipway_operator.core.errors import BadInput
from slipway_operator.core.health_checks import HEALTH_CHECK, checks_for
from slipway_operator.core.kinds import NODE, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, is_deleting, labels_of, name_of
from slipway_operator.core.policy import Options
from slipway_operator.core.soak import SoakClock
from slipway_operator.core.status import PREFIX, Phase, summary_of
from slipway_operator.core.text import format_duration, some
from slipway_operator.core.windows import window_state
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

_MOST_REMEMBERED = 50
_MOST_WARNINGS = 3


async def problems_now(kube: Kube) -> list[str]:
    return [ailment async for node in kube.each(NODE) for ailment in soak.ailments(node)][:_MOST_REMEMBERED]


async def latest_change(kube: Kube) -> str:
    return max([soak.last_change(node) async for node in kube.each(NODE)], default="0")


async def fault_in(kube: Kube, cluster: ClusterStatus, overrides: Collection[str]) -> str:
    """Empty when all is well."""
    faults: list[str] = []
    labels = {}
    async for node in kube.each(NODE):
        faults += soak.faults(node, cluster.problems_before, cluster.soak_from)
        if soak.is_judged(node, cluster.soak_from):
            labels[name_of(node)] = labels_of(node)
    if faults:
        return f"{some(faults)}."
    for check in checks_for(await kube.list_if_served(HEALTH_CHECK), labels):
        waived = {node for node in labels if {f"health/{check.name}", f"health/{check.name}/{node}"} & set(overrides)}
        nodes = sorted(set(check.only_on or labels) - waived)
        by_node = "nodeName" in check.spec.expression or NODE_NAME in check.spec.target.describe()
        for name in nodes if by_node else nodes[:1]:
            if finding := await judge(kube, check.spec, name):
                if finding.forbidden:  # A server that is starting says the same.
                    raise NotYet(f"HealthCheck {check.name}: {finding.what}. {finding.fix}")
                return f"HealthCheck {check.name} does not hold: {finding.what}."
    return ""


class Visit:
    """Each does one thing, and only what is safe to do again if its result is never written."""

    def __init__(self, hub: Context, promotion: Promotion, kind: Kind, name: str, clock: SoakClock) -> None:
        self._hub, self._promotion, self._kind, self._clock = hub, promotion, kind, clock
        self._me = promotion.cluster(name)
        self._pacing = promotion.pacing(self._me.stage)
        self._is_check = self._me.state == State.CHECKING

    async def make(self) -> ClusterStatus:
        if (answered := self._take_answer()) is not None:
            return answered
        me = self._me
        if me.state == State.PENDING:
            return moved(me, State.CHECKING)
        if me.failed and not (me.relayed or me.leaving or self._promotion.stop):
            return me
        try:
            member = await read_member(self._hub, me.name)
            if me.state == State.CHECKED:
                return await self._await_turn(member)
            context = await reach(self._hub, member)
            work = self._soak(context) if me.state in (State.APPLIED, State.SOAKING) else self._follow(member, context)
            return (await work).but(outage=None)
        except (KubeError, NotYet, BadInput) as error:
            self._clock.interrupt()
            if isinstance(error, KubeError) and error.is_final and not (me.uid or self._promotion.stop):
                return failed(self._promotion, me, f"it refuses the {self._kind.name}: {error}")
            return progress.unreachable(me, str(error), datetime.now(UTC))

    def _take_answer(self) -> ClusterStatus | None:
        """One to a question of the hub's own. It needs nothing from the member."""
        me, promotion = self._me, self._promotion
        if verb := promotion.controls.answer_to(promotion.outage_question(me)):
            left = (
                f" Its {self._ref()} may still be there, and go on."
                if me.state in (State.CHECKING, State.RUNNING)
                else ""
            )
            skipped = moved(me, State.SKIPPED, f"It was skipped while it was unreachable.{left}")
            return me.but(outage=None) if verb == "retry" else skipped
        verb = "" if me.relayed or not me.questions else promotion.controls.answer_to(me.questions[0])
        if not verb:
            return None
        if verb == "retry":
            return progress.retried(me)
        if me.state == State.SOAKING:
            return moved(me, State.SKIPPED, f"It got the change, and was skipped after {me.message}")
        return moved(me, me.state).but(leaving=True)

    async def _await_turn(self, member: Member) -> ClusterStatus:
        me = self._me
        own = Options.of(annotate({PREFIX + name: value for name, value in member.options.items()}))
        is_open, opens = window_state(own.window, own.time_zone, datetime.now(UTC))
        when = f", which opens {opens:%a %Y-%m-%d %H:%M} UTC" if opens else ""
        me = me.but(window_closed=not is_open, waiting_for="" if is_open else f"its window{when}")
        is_due = is_open and self._promotion.may_start(me.name)
        if not (is_due or me.outage):
            return me
        problems = await problems_now((await reach(self._hub, member)).kube)
        return moved(me, State.RUNNING).but(problems_before=problems) if is_due else me.but(outage=None)

    def _ref(self) -> Ref:
        name = template.resource_name(self._promotion.ref, self._me.attempt, check=self._is_check)
        return Ref(kind=self._kind, name=name, uid=self._me.uid)

    async def _follow(self, member: Member, context: Context) -> ClusterStatus:
        me, promotion = self._me, self._promotion
        resource = await context.kube.read(self._ref())
        stopping = promotion.stop or me.leaving
        if self._is_check and (stopping or me.plan):
            return await self._end_check(context, resource)
        if resource is None:
            if stopping:
                return moved(me, State.SKIPPED if me.leaving else State.CANCELLED)
            return (
                failed(promotion, me, f"{self._ref()} was deleted.") if me.uid else await self._create(member, context)
            )
        ref, summary = Ref.to(self._kind, resource), summary_of(resource)
        seen = progress.mirrored(promotion, me, ref, resource)
        succeeded = summary.finished and summary.phase == Phase.SUCCEEDED
        if self._is_check and (succeeded or any(question.answer == "approve" for question in summary.questions)):
            return await self._pass_check(context, ref, seen)
        if succeeded:
            soaks = self._pacing is None or self._pacing.soak
            return moved(seen, State.APPLIED if soaks else State.SUCCEEDED, seen.message)
        if summary.finished:
            stopped = moved(seen, State.SKIPPED if me.leaving else State.CANCELLED, seen.message)
            return stopped if stopping else failed(promotion, seen, f"{ref} was cancelled in that cluster.")
        if progress.is_left_out(promotion, me, resource):
            seen = seen.but(leaving=True)
        await context.kube.edit(ref, lambda current: self._steering(member, current, stopping), known=resource)
        return seen

    async def _create(self, member: Member, context: Context) -> ClusterStatus:
        me, promotion = self._me, self._promotion
        if promotion.spec is None or promotion.controls.paused:
            return me
        source = promotion.spec.template
        options = template.options_for(source, member, check=self._is_check)
        manifest = template.manifest(promotion.ref, self._ref().name, source, options, check=self._is_check)
        resource = await context.kube.ensure(self._kind, manifest)
        return progress.mirrored(promotion, me, Ref.to(self._kind, resource), resource)

    def _steering(self, member: Member, resource: Json, stopping: bool) -> Json:
        promotion, spec = self._promotion, self._promotion.spec
        if stopping:
            return annotate({f"{PREFIX}cancel": "true"})
        options = template.options_for(spec.template, member, check=self._is_check) if spec else None
        annotations = template.handing_on(resource, options, paused=promotion.controls.paused)
        return annotate(annotations | progress.answers_for(promotion, self._me, resource))

    async def _pass_check(self, context: Context, ref: Ref, seen: ClusterStatus) -> ClusterStatus:
        passed = moved(seen, State.CHECKING)
        if (plan := await read_plan(context, ref)) is None:
            return passed.but(plan="planned")
        warnings = [warning[:300] for warning in plan.warnings[:_MOST_WARNINGS]]
        return passed.but(plan=in_brief(plan), warnings=warnings)

    async def _end_check(self, context: Context, resource: Json | None) -> ClusterStatus:
        """Its turn may be a week away. No privileged pod should wait for that, and no plan grow so old."""
        me = self._me
        if resource:
            if not is_deleting(resource):
                await context.kube.delete(Ref.to(self._kind, resource))
            return moved(me, State.CHECKING).but(leaving=me.leaving, waiting_for=f"{self._ref()} to be deleted")
        state = State.SKIPPED if me.leaving else State.CHECKED if me.plan else State.PENDING
        return moved(me, state).but(attempt=1, resource="", uid="", done=0, total=0)

    async def _soak(self, context: Context) -> ClusterStatus:
        me, spec = self._me, self._promotion.spec
        if not me.soak_from:
            return moved(me, State.SOAKING).but(soak_from=await latest_change(context.kube))
        overrides = template.overrides_of(spec.template) if spec else []
        if fault := await fault_in(context.kube, me, overrides):
            return failed(self._promotion, me, f"its soak failed: {fault}")
        if self._pacing is None:
            self._clock.interrupt()
            return me
        wanted = self._pacing.soak
        me = me.but(soaked_seconds=self._clock.saw_healthy(me.soaked_seconds, wanted))
        if me.soaked_seconds < wanted.total_seconds():
            return me
        return moved(me, State.SUCCEEDED, f"It stayed healthy for {format_duration(wanted)}.").but(problems_before=[])
