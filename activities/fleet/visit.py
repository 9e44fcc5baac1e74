"""One look at one member of a FleetRollout."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from slipway_operator.activities.admission import admit_packages
from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet import plan, releases, soak, tokens
from slipway_operator.activities.fleet.members import Removed, reach, read_member, why_unreachable
from slipway_operator.activities.fleet.models import ClusterState, ClusterStatus, FleetTemplate, Member
from slipway_operator.activities.fleet.promotion import (
    CANCEL,
    TO_SOAK,
    Promotion,
    answered,
    answers_for,
    failed,
    given_up,
    is_left_out,
    mirrored,
    moved,
    replaced,
    retried,
    unreachable,
)
from slipway_operator.activities.fleet.status import in_brief
from slipway_operator.activities.kubeadm.discovery import read_control_plane
from slipway_operator.activities.kubeadm.preflight import hops_of
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.activities.rollout.visit.models import PINS_OPTION, pack_pins
from slipway_operator.activities.rollout.visit.pins import PinStore
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NAMESPACE, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, dig, is_deleting, labels_of, merged
from slipway_operator.core.plan import Plan
from slipway_operator.core.policy import Options, window_state
from slipway_operator.core.rbac import FLEET_POLICY
from slipway_operator.core.soak import SoakClock
from slipway_operator.core.status import Phase, summary_of, with_options
from slipway_operator.core.text import format_duration
from slipway_operator.core.versions import Version
from slipway_operator.kube.errors import KubeError

_MOST_WARNINGS = 3


class OtherCluster(Exception):
    """The member's name leads to the cluster with this id, which is not the one that was checked."""


@dataclass
class Vigil:
    """What one run of an activity keeps between its looks at a soak."""

    clock: SoakClock = field(default_factory=SoakClock)
    change: soak.Change | None = None


class Visit:
    """It does one thing, which is safe to repeat if its result is never written."""

    def __init__(self, hub: Context, promotion: Promotion, kind: Kind, name: str, vigil: Vigil) -> None:
        self._hub = hub
        self._promotion = promotion
        self._kind = kind
        self._vigil = vigil
        self._me = promotion.cluster(name)
        self._pacing = promotion.pacing(self._me.stage)
        self._is_check = self._me.state == ClusterState.CHECKING

    async def make(self) -> ClusterStatus:
        me = self._me
        promotion = self._promotion
        if (after_answer := answered(promotion, me)) is not None:
            return after_answer
        if me.state == ClusterState.PENDING:
            return moved(me, ClusterState.CHECKING)
        if me.failed and not (me.relayed or me.leaving or promotion.stop):
            return me
        member = None
        try:
            member = await read_member(self._hub, me.name)
            if me.state == ClusterState.CHECKED:
                return await self._await_turn(member)
            context = await self._reach(member)
            if not (me.cluster or promotion.stop):
                return me.but(cluster=await _id_of(context))
            return (await (self._soak(context) if me.state in TO_SOAK else self._follow(member, context))).but(
                outage=None
            )
        except OtherCluster as found:
            return replaced(promotion, me, str(found))
        except (KubeError, NotYet, BadInput) as error:
            self._vigil.clock.interrupt()
            return self._after(error, member)

    def _after(self, error: Exception, member: Member | None) -> ClusterStatus:
        me = self._me
        promotion = self._promotion
        if isinstance(error, KubeError) and error.is_final and not (me.uid or promotion.stop):
            return failed(promotion, me, f"it refuses the {self._kind.name}: {error}")
        now = datetime.now(UTC)
        for_good = isinstance(error, Removed) or bool(member and tokens.has_expired(member, now))
        away = unreachable(me, why_unreachable(member, error), now, for_good=for_good)
        return given_up(me) if (promotion.stop or me.leaving) and away.outage and away.outage.lasting else away

    async def _reach(self, member: Member) -> Context:
        context = await reach(self._hub, member)
        if self._me.cluster and (found := await _id_of(context)) != self._me.cluster:
            raise OtherCluster(found)
        return context

    async def _await_turn(self, member: Member) -> ClusterStatus:
        me = self._me
        own = Options.of(with_options(member.options))
        is_open, opens = window_state(own.window, own.time_zone, datetime.now(UTC))
        when = f", which opens {opens:%a %Y-%m-%d %H:%M} UTC" if opens else ""
        me = me.but(window_closed=not is_open, waiting_for="" if is_open else f"its window{when}")
        is_due = is_open and self._promotion.may_start(me.name)
        if not (is_due or me.outage):
            return me
        started = await soak.before_the_change((await self._reach(member)).kube, moved(me, ClusterState.RUNNING))
        return started if is_due else me.but(outage=None)

    def _ref(self) -> Ref:
        name = plan.resource_name(self._promotion.ref, self._me.attempt, check=self._is_check)
        return Ref(kind=self._kind, name=name, uid=self._me.uid)

    async def _follow(self, member: Member, context: Context) -> ClusterStatus:
        me = self._me
        promotion = self._promotion
        resource = await context.kube.read(self._ref())
        stopping = promotion.stop or me.leaving
        if resource and not me.uid and labels_of(resource).get(plan.FLEET_UID_LABEL) != promotion.ref.uid:
            if not stopping:
                return failed(promotion, me, f"{self._ref()} is someone else's. A retry takes another name.")
            resource = None
        if self._is_check and (stopping or me.plan):
            return await self._end_check(context, resource)
        if promotion.spec and not stopping:  # An older admission policy lets packages be named after the start.
            wanted = plan.packages_of(promotion.spec.template)
            await admit_packages(self._hub.kube, promotion.ref.kind, "spec.template", wanted, policy=FLEET_POLICY)
        if resource is None:
            if stopping:
                return moved(me, ClusterState.SKIPPED if me.leaving else ClusterState.CANCELLED)
            if me.uid:
                return failed(promotion, me, f"{self._ref()} was deleted.")
            return await self._create(member, context)
        ref = Ref.to(self._kind, resource)
        summary = summary_of(resource)
        seen = mirrored(promotion, me, ref, resource)
        succeeded = summary.finished and summary.phase == Phase.SUCCEEDED
        passed = succeeded or (self._is_check and any(question.answer == "approve" for question in summary.questions))
        if passed:
            await self._take_pins(context, ref)
        if self._is_check and passed:
            return await self._pass_check(context, ref, seen)
        if succeeded:
            if self._pacing and not self._pacing.soak:
                return moved(seen, ClusterState.SUCCEEDED, seen.message).but(problems_before=[], old_software=[])
            applied = moved(seen, ClusterState.APPLIED, seen.message)
            return await soak.after_the_change(context.kube, applied, await soak.read_change(context, ref))
        # A rollout that was cancelled before any worker took it up will never begin, and its worker may never come.
        if summary.finished or (stopping and not summary.workflow_id and Controls.of(resource).cancel):
            stopped = moved(seen, ClusterState.SKIPPED if me.leaving else ClusterState.CANCELLED, seen.message)
            return stopped if stopping else failed(promotion, seen, f"{ref} was cancelled in that cluster.")
        if is_left_out(promotion, me, resource):
            seen = seen.but(leaving=True)
        await context.kube.edit(ref, lambda current: self._steering(member, current, stopping), known=resource)
        return seen

    async def _create(self, member: Member, context: Context) -> ClusterStatus:
        me = self._me
        promotion = self._promotion
        if promotion.spec is None or promotion.controls.paused:
            return me
        source = promotion.spec.template
        options = plan.options_for(source, member, check=self._is_check)
        manifest = plan.manifest_for(promotion.ref, self._ref().name, source, options, check=self._is_check)
        if releases.asked_for(source):
            if not (self._is_check or me.releases) and (adopted := await self._adopt_releases(source)) != me:
                return adopted
            spec, via = releases.pinned(source, promotion.status.releases, await _version_of(context))
            # This `via` stays out of the options that are handed on, or the next look would take it away again.
            manifest = merged(manifest | {"spec": spec}, with_options({"via": via}) if via else {})
        if plan.packages_of(source) and (pins := await PinStore(self._hub, promotion.ref).read()):
            manifest = merged(manifest, with_options({PINS_OPTION: pack_pins(pins)}))
        resource = await context.kube.ensure(self._kind, merged(manifest, plan.hub_mark(member)))
        return mirrored(promotion, me, Ref.to(self._kind, resource), resource)

    async def _take_pins(self, context: Context, ref: Ref) -> None:
        """The first check to pass chooses a system's versions. Each rollout adds those that only its nodes needed.

        A later check adds nothing to that system, since it may have begun before there was anything to go by.
        """
        spec = self._promotion.spec
        if (spec is None or plan.packages_of(spec.template)) and (theirs := await PinStore(context, ref).read()):
            await PinStore(self._hub, self._promotion.ref).add(
                lambda chosen: {name: each for name, each in theirs.items() if not (self._is_check and name in chosen)}
            )

    async def _adopt_releases(self, source: FleetTemplate) -> ClusterStatus:
        """Earlier releases of Slipway chose none. The first stage's clusters say what they got, or else the check."""
        status = self._promotion.status
        begun = [each for each in status.clusters if each.uid and each.state != ClusterState.CHECKING]
        first = [each for each in begun if each.stage == begun[0].stage]
        found = status.releases
        for each in first:
            with suppress(KubeError, NotYet, BadInput):
                found = releases.joined(found, await self._releases_in(each, source))
        if not first:
            found = releases.joined(found, [status.clusters[0].plan])
        elif not releases.target_of(source, found):
            return failed(
                self._promotion,
                self._me,
                f"the hub cannot tell which patch of {releases.asked_for(source)} {first[0].name} got. Retry when "
                "that cluster answers, or cancel this and name the patch in a new FleetRollout.",
            )
        return self._me.but(releases=found)

    async def _releases_in(self, cluster: ClusterStatus, source: FleetTemplate) -> list[str]:
        there = await reach(self._hub, await read_member(self._hub, cluster.name))
        if frozen := await read_plan(there, Ref(kind=self._kind, name=cluster.resource, uid=cluster.uid)):
            return _releases_of(frozen, None)
        running = await _version_of(there) if cluster.state in (*TO_SOAK, ClusterState.SUCCEEDED) else None
        return [str(running)] if running and releases.target_of(source, [str(running)]) == running else []

    def _steering(self, member: Member, resource: Json, stopping: bool) -> Json:
        promotion = self._promotion
        spec = promotion.spec
        if stopping:
            return CANCEL
        options = plan.options_for(spec.template, member, check=self._is_check) if spec else None
        annotations = plan.handing_on(resource, options, paused=promotion.controls.paused)
        return merged(annotate(annotations | answers_for(promotion, self._me, resource)), plan.hub_mark(member))

    async def _pass_check(self, context: Context, ref: Ref, seen: ClusterStatus) -> ClusterStatus:
        passed = moved(seen, ClusterState.CHECKING)
        if (frozen := await read_plan(context, ref)) is None:
            return passed.but(plan="planned")
        warnings = [warning[:300] for warning in frozen.warnings[:_MOST_WARNINGS]]
        planned = _releases_of(frozen, await _version_of(context)) if "target" in frozen.detail else []
        return passed.but(plan=in_brief(frozen), warnings=warnings, releases=planned)

    async def _end_check(self, context: Context, resource: Json | None) -> ClusterStatus:
        """Deletes the check. The cluster's turn may be a week away, too long for privileged pods or a plan to wait."""
        me = self._me
        if resource:
            if not is_deleting(resource):
                await context.kube.delete(Ref.to(self._kind, resource))
            return moved(me, ClusterState.CHECKING).but(leaving=me.leaving, waiting_for=f"{self._ref()} to be deleted")
        me = me.but(resource="", uid="", done=0, total=0)
        if not me.leaving and releases.disagree(self._promotion.status.releases, me.releases):
            # Another cluster's check passed first, with another patch. This one is checked again with that.
            return retried(me).but(plan="", warnings=[], releases=[])
        state = ClusterState.SKIPPED if me.leaving else ClusterState.CHECKED if me.plan else ClusterState.PENDING
        return moved(me, state).but(attempt=1)

    async def _soak(self, context: Context) -> ClusterStatus:
        me = self._me
        vigil = self._vigil
        spec = self._promotion.spec
        if not me.soak_from:
            vigil.clock.interrupt()
            return moved(me, ClusterState.SOAKING).but(soak_from=await soak.latest_change(context.kube))
        if me.as_found:
            vigil.change = soak.Change(
                {}, releases.target_of(spec.template, self._promotion.status.releases) if spec else None
            )
        vigil.change = vigil.change or await soak.read_change(
            context, Ref(kind=self._kind, name=me.resource, uid=me.uid)
        )
        verdict = await soak.verdict_on(
            context.kube, me, vigil.change, plan.overrides_of(spec.template) if spec else []
        )
        if verdict.gone:
            message = f"its soak failed: {verdict.fault}. A retry soaks the nodes that it has now."
            return failed(self._promotion, me.but(as_found=True, old_software=[]), message)
        if verdict.fault:
            return failed(self._promotion, me, f"its soak failed: {verdict.fault}.")
        if self._pacing is None:
            vigil.clock.interrupt()
            return me
        wanted = self._pacing.soak
        me = me.but(soaked_seconds=vigil.clock.saw_healthy(me.soaked_seconds, wanted))
        if me.soaked_seconds < wanted.total_seconds():
            return me
        passed = moved(me, ClusterState.SUCCEEDED, f"It stayed healthy for {format_duration(wanted)}.")
        return passed.but(problems_before=[], old_software=[])


async def _id_of(context: Context) -> str:
    return str(dig(await context.kube.get(NAMESPACE, "kube-system"), "metadata", "uid", default=""))[:8]


async def _version_of(context: Context) -> Version | None:
    return max((await read_control_plane(context.kube)).versions(), default=None)


def _releases_of(upgrade: Plan, running: Version | None) -> list[str]:
    """A hop that only finishes the minor which the cluster has reached was not chosen, and binds no other."""
    hops = [str(hop) for hop in hops_of(upgrade) if not running or hop.minor > running.minor]
    return releases.joined([upgrade.detail["target"]], hops)
