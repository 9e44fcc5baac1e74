"""What a policy that is free starts next, or how long it sleeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.maintenance import troubles
from slipway_operator.activities.maintenance.children import Drafts
from slipway_operator.activities.maintenance.models import (
    EXTRAS,
    Intent,
    Memory,
    NodeCheck,
    Occasion,
    PackageCheck,
    Trouble,
    Work,
)
from slipway_operator.activities.maintenance.rollbacks import held_by_rollbacks
from slipway_operator.activities.maintenance.situation import DOING, PolicyVerdict, Situation, joined_at
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import is_true, name_of
from slipway_operator.core.plan import without_excluded
from slipway_operator.core.policy import window_state
from slipway_operator.core.status import Event, Phase, Summary
from slipway_operator.core.text import count, some
from slipway_operator.core.versions import Version, is_minor

_FIELD = "spec.kubernetesVersion"
_NEEDS = {Work.PACKAGES: "package updates", Work.REBOOT: "a reboot"}
_CHANGING = [doing for work, doing in DOING.items() if not work.is_check]


@dataclass(frozen=True)
class Survey:
    """The cluster. It is read only when the policy is free to start something."""

    nodes: Sequence[Json]
    control_plane: ControlPlane
    latest: Version | None = None
    rivals: Mapping[str, Intent] = field(default_factory=dict)
    refusals: Mapping[Work, str] = field(default_factory=dict)
    """Why some kinds of work cannot be started."""
    headings: Mapping[str, Version | None] = field(default_factory=dict)
    """The version that each of the rivals is on its way to."""


@dataclass(frozen=True)
class Gap:
    target: Version
    running: Version
    """The newest version anywhere in the cluster."""
    behind: list[Json]
    """The policy's own nodes that are not at the target."""
    blockers: list[str]
    """Control planes that must go first, and are not the policy's to upgrade."""
    old_pods: set[str]
    """The control planes whose static pods are not at the target."""


def measure_gap(intent: Intent, nodes: Sequence[Json], plane: ControlPlane, latest: Version | None) -> Gap:
    """`latest` is the mirror's answer for a minor. Raises BadInput for a version that would be a downgrade."""
    asked = intent.spec.kubernetes_version or ""
    running = {name_of(node): _versions_on(node, plane) for node in nodes}
    target = _target(asked, [version for versions in running.values() for version in versions], latest)
    lagging = [node for node in nodes if min(running[name_of(node)], default=target) < target]
    # A trial of a later minor is not at the target either, and an upgrade to that takes it back.
    astray = {name_of(node) for node in lagging} | {name for name, tried in plane.trials.items() if tried > target}
    behind = [node for node in nodes if name_of(node) in astray and intent.claims(node)]
    # An Operation refuses a cluster in which any node is ahead, so with work to do the others' nodes count too.
    compared = [name_of(node) for node in nodes if behind or intent.claims(node)]
    newest, where = max(((each, name) for name in compared for each in running[name]), default=(target, ""))
    if newest > target:
        raise BadInput(f"{_FIELD}: {asked} would be a downgrade, since {where} runs {newest}. Use {newest} or later.")
    blockers = [name_of(node) for node in lagging if is_control_plane(node) and not intent.claims(node)]
    old_pods = {name for name in running if (plane.version_on(name) or target) < target}
    return Gap(target, newest, behind, blockers, old_pods)


def _versions_on(node: Json, plane: ControlPlane) -> list[Version]:
    components = [version for version, _ in plane.pods.get(name_of(node), {}).values()]
    return [*components, *filter(None, [kubelet_version(node)])]


def _target(asked: str, running: Sequence[Version], latest: Version | None) -> Version:
    """The version to reach. If the mirror is silent or behind the cluster, that is the newest patch that runs."""
    if not is_minor(asked):
        return Version.parse(asked)
    patches = [version for version in (*running, latest) if version and str(version).startswith(f"{asked}.")]
    if not patches:
        raise BadInput(
            f"{_FIELD}: cannot tell the latest patch of {asked}, since the mirror serves the worker no "
            f"stable-{asked[1:]}.txt. Name it, as in {asked}.3."
        )
    return max(patches)


def decide_from_cluster(at: Situation, intent: Intent, survey: Survey) -> PolicyVerdict:
    """A refused policy tries again at the next check, since a label, another policy or the mirror may have changed."""
    try:
        verdict = _Agenda(at, intent, survey).next()
    except BadInput as error:
        summary = Summary(phase=Phase.FAILED, message=str(error))
        event = Event(reason="Refused", message=str(error), warning=True)
        until = at.now + intent.spec.check_interval
        verdict = PolicyVerdict(action="sleep", reason="Refused", summary=summary, until=until, events=[event])
    verdict = verdict.but(generation=at.generation, memory=verdict.memory or at.memory, discard=at.surplus())
    return troubles.with_troubles(at, verdict, is_idle=verdict.reason not in ("Refused", *_CHANGING))


def due_now(at: Situation, intent: Intent, survey: Survey) -> tuple[list[tuple[Work, Json]], Memory]:
    """The manifest of all that is due, in order and whatever the window says, and what holds the rest back."""
    agenda = _Agenda(at, intent, survey)
    memory = agenda.next().memory or at.memory
    return [(offer.work, offer.draft()) for offer in agenda.due], memory


class _Offer(NamedTuple):
    place: tuple[int, float]
    work: Work
    why: str
    draft: Callable[[], Json]


class _Agenda:
    """In order: the version, since an upgrade renews certificates too, then certificates, packages and reboots.

    Every rollout that drains takes the packages and the reboots along, whether or not a check has found any due. So a
    node is drained once, whichever comes first. A renewal drains no node, and goes alone.
    """

    def __init__(self, at: Situation, intent: Intent, survey: Survey) -> None:
        self._at = at
        self._intent = intent
        self._spec = intent.spec
        self._options = intent.options
        self._survey = survey
        self._own = _claim(intent, survey)
        self._not_ready = _names(self._own) - _names(_reachable(self._own))
        self._memory = at.memory.but(obstacles=[])
        number = at.memory.started + 1
        self._drafts = Drafts(at.policy, at.generation, at.controls.fingerprint, number, intent, survey.nodes)
        self._target = ""
        self._due: list[_Offer] = []
        self._later: set[str] = set()
        """The nodes whose upgrade is about to begin, and will take their packages and reboots along."""
        self._owed: list[str] = []
        """What is known to be wrong, or not known yet."""
        self._doubts: list[str] = []
        self._facts = [] if self._own else ["no node matches its selector"]
        self._wake_at = [at.now + intent.spec.check_interval]

    def next(self) -> PolicyVerdict:
        wanting = {work: self._wanting(work) for work in EXTRAS if self._intent.goal(work)}
        duties: dict[Work, Callable[[], None]] = {
            Work.UPGRADE: self._consider_version,
            Work.RENEW: self._consider_certificates,
        }
        duties |= {work: partial(self._consider_nodes, work, nodes) for work, nodes in wanting.items()}
        for work, consider in duties.items():
            try:
                consider()
            except BadInput as error:
                self._obstacle(work, "Refused", str(error))
        is_open, changes_at = window_state(self._options.window, self._options.time_zone, self._at.now)
        if self._due and is_open:
            verdict = self._start(self.due[0])
        elif self._due:
            verdict = self._sleep(changes_at or min(self._wake_at), closed=True)
        else:
            self._memory = self._memory.but(apart=[])
            verdict = self._sleep(min(self._wake_at), closed=False)
        return self._with_check_times(verdict).but(target=self._target, memory=self._memory)

    def _with_check_times(self, verdict: PolicyVerdict) -> PolicyVerdict:
        """The version is looked at each time. The nodes are asked only while the window is open."""
        memory = self._memory
        checks = {Work.PACKAGES: memory.packages, Work.REBOOT: memory.reboots, Work.RENEW: memory.certificates}
        if not (asked := [last for work, last in checks.items() if self._intent.goal(work)]):
            return verdict.but(last_check=self._at.now)
        is_open, opens = window_state(self._options.window, self._options.time_zone, verdict.until or self._at.now)
        last_check = max((last.time for last in asked if last), default=None)
        return verdict.but(last_check=last_check, next_check=None if is_open else opens)

    @property
    def due(self) -> list[_Offer]:
        return sorted(self._due, key=lambda each: (each.place, each.work.is_check))

    def _offer(self, work: Work, why: str, draft: Callable[[], Json], last: Occasion | None = None) -> None:
        """A new upgrade or renewal goes first. All else goes by how long it has waited, so that none starves."""
        ours = [each for each in self._memory.troubles if each.work == work]
        if refusal := self._survey.refusals.get(work):
            self._obstacle(work, "Refused", refusal)
        elif not any(self._holds(each) for each in ours if not each.nodes):
            place = (last.generation, last.time.timestamp()) if last else (0 if work.is_check else -1, 0)
            tried = [(self._at.generation, each.time.timestamp()) for each in ours if each.time]
            self._due.append(_Offer(max([place, *tried]), work, why, draft))

    def _holds(self, trouble: Trouble) -> bool:
        return trouble.time is None or not self._has_passed(trouble.time)

    def _held(self, work: Work, due: Sequence[Json], version: str = "") -> set[str]:
        """Those of the nodes that are due which are in trouble, and are not to be tried now."""
        joined = {name_of(node): joined_at(node) for node in due}
        memory = troubles.still_due(self._memory, work, joined)
        self._memory = troubles.without_repeats(self._at, memory, work, version, joined)
        return self._in_trouble(work)

    def _in_trouble(self, work: Work) -> set[str]:
        ours = [each for each in self._memory.troubles if each.work == work]
        return {node for each in ours if each.nodes and self._holds(each) for node in each.nodes}

    def _lacks_canaries(self, work: Work, due: Sequence[Json], held: set[str]) -> bool:
        """The other nodes do not go untried because those that were to go first are in trouble."""
        canaries = _names(due) & {*self._options.canary_nodes}
        if lacks := bool(canaries) and canaries <= held:
            self._obstacle(work, troubles.WAITING, f"The canary {some(canaries)} must go first.")
        return lacks

    def _extras(self, work: Work, due: set[str], leaders: set[str]) -> tuple[list[Work], set[str]]:
        """What a rollout for the nodes that are due takes along, and which nodes it leaves out because of that.

        Those get a rollout of their own afterwards. The `leaders` cannot be left out, and nor can the canaries.
        """
        extras: list[Work] = []
        left_out: set[str] = set()
        canaries = _names(self._own) & {*self._options.canary_nodes}
        absent = self._not_ready | self._later | {*(self._at.rolling_back if work == Work.UPGRADE else ())}
        for extra in EXTRAS:
            if extra == work or not self._intent.goal(extra) or extra in (*self._survey.refusals, *self._memory.apart):
                continue
            holding = [each for each in self._memory.troubles if each.work == extra and self._holds(each)]
            # A node whose download has failed may come, since another failure costs it only its packages.
            unfit = absent | {node for each in holding if not troubles.is_harmless(each) for node in each.nodes}
            first = leaders | (canaries if extra == Work.PACKAGES else canaries & due)
            if all(each.nodes for each in holding) and not unfit & first and due - left_out - unfit:
                extras.append(extra)
                left_out |= unfit
        return extras, left_out

    def _obstacle(self, work: Work, reason: str, message: str) -> None:
        found = troubles.trouble(self._at, work, reason, message).but(token="")
        self._memory = self._memory.but(obstacles=[*self._memory.obstacles, found])

    @property
    def _is_well(self) -> bool:
        return not (self._owed or self._memory.troubles or self._memory.obstacles)

    def _start(self, offer: _Offer) -> PolicyVerdict:
        work = offer.work
        manifest = offer.draft()
        ref = f"{manifest['kind'].lower()}/{name_of(manifest)}"
        summary = Summary(phase=Phase.RUNNING, message=f"{DOING[work]} with {ref}.")
        is_routine = work.is_check and self._at.was_ready and self._is_well
        events = [] if work.is_check else [Event(reason="Started", message=f"{ref}: {offer.why}")]
        return PolicyVerdict(
            action="start",
            reason=DOING[work],
            summary=None if is_routine else summary,
            manifest=manifest,
            events=events,
        )

    def _sleep(self, until: datetime, *, closed: bool) -> PolicyVerdict:
        warnings = [f"Warning: {doubt}" for doubt in self._doubts]
        events = [Event(reason="RebootWarning", message=doubt, warning=True) for doubt in self._doubts]
        if self._is_well:
            message = "\n".join([*warnings, f"Up to date: {'; '.join(self._facts)}."])
            summary = Summary(phase=Phase.SUCCEEDED, message=message)
            reason = "CannotTell" if warnings else "UpToDate"
            return PolicyVerdict(action="sleep", reason=reason, summary=summary, until=until, events=events)
        window = f"the maintenance window, which opens {until:%a %Y-%m-%d %H:%M} UTC"
        waiting_for, reason = (window, "WindowClosed") if closed else ("the next check", "Waiting")
        summary = Summary(phase=Phase.PENDING, waiting_for=waiting_for, message="\n".join([*self._owed, *warnings]))
        return PolicyVerdict(action="sleep", reason=reason, summary=summary, until=until, events=events)

    def _is_stale(self, last: Occasion | None) -> bool:
        return last is None or last.generation != self._at.generation or self._has_passed(last.time)

    def _has_passed(self, since: datetime) -> bool:
        """Whether a check interval has. If not, the policy wakes when it has."""
        expires = since + self._spec.check_interval
        self._wake_at += [expires] if expires > self._at.now else []
        return expires <= self._at.now

    def _consider_version(self) -> None:
        survey = self._survey
        if not self._spec.kubernetes_version:
            return
        if refusal := survey.refusals.get(Work.UPGRADE):
            raise BadInput(refusal)
        gap = measure_gap(self._intent, survey.nodes, survey.control_plane, survey.latest)
        self._target = str(gap.target)
        held = self._held(Work.UPGRADE, gap.behind, self._target)
        if not gap.behind:
            self._facts += [f"{count(len(self._own), 'node')} at {gap.target}"] if self._own else []
            return
        why = f"Not at {gap.target}: {some(map(name_of, gap.behind))}."
        self._owed.append(why)
        rolled_back = held_by_rollbacks(self._at, gap.behind, gap.target, survey.control_plane)
        self._memory = self._memory.but(obstacles=[*self._memory.obstacles, *rolled_back])
        held |= {node for each in rolled_back for node in each.nodes}
        free = [node for node in gap.behind if name_of(node) not in held]
        if gap.blockers:
            message = f"The control plane {some(gap.blockers)} must go first, and is not this policy's."
            blockers = [node for node in survey.nodes if name_of(node) in gap.blockers]
            ahead = [survey.rivals[name] for name, to in survey.headings.items() if to and to >= gap.target]
            if all(any(rival.claims(node) for rival in ahead) for node in blockers):
                self._later = _names(free)
                message += " That is under way, so packages and reboots wait for the upgrade too."
            self._obstacle(Work.UPGRADE, troubles.WAITING, message)
        elif free and (first := held & gap.old_pods):
            self._obstacle(Work.UPGRADE, troubles.WAITING, f"The control plane {some(first)} must go first.")
        elif free and not self._lacks_canaries(Work.UPGRADE, gap.behind, held):
            # A node that the last upgrade left out is tried again at the next check, and not at once.
            last = self._memory.last_upgrade
            tried = last and last.version == self._target and max(map(joined_at, free)) < last.start_time
            if not tried or self._is_stale(last):
                self._offer(Work.UPGRADE, why, partial(self._upgrade, gap, free, held), last if tried else None)

    def _upgrade(self, gap: Gap, free: Sequence[Json], held: set[str]) -> Json:
        """A worker that is several minors behind cannot be left for later, since kubeadm must cross each with it."""
        far = [node for node in free if (kubelet_version(node) or gap.target).minor < gap.target.minor - 1]
        leaders = _names([*filter(is_control_plane, free), *far])
        extras, left_out = self._extras(Work.UPGRADE, _names(free), leaders)
        is_partial = bool(left_out & _names(free))
        return self._drafts.upgrade(gap.target, gap.running, held | left_out, extras, is_partial=is_partial)

    def _consider_certificates(self) -> None:
        margin = self._spec.renew_certificates_within
        last = self._memory.certificates
        if margin is None:
            return
        control_planes = [node for node in self._own if is_control_plane(node)]
        if not control_planes:
            raise BadInput("spec.renewCertificatesWithin: this policy has no control plane. Remove it, or select them.")
        if self._is_stale(last) and (reachable := _reachable(control_planes)):
            self._offer(Work.CHECK_CERTIFICATES, "", partial(self._drafts.certificate_check, reachable), last)
        if last is None or not last.generation:
            self._owed.append("The certificates are yet to be read.")
        elif last.renewable_expiry and last.renewable_expiry - margin <= self._at.now:
            why = f"A certificate expires on {last.renewable_expiry:%Y-%m-%d}."
            self._owed.append(why)
            if not self._held(Work.RENEW, control_planes) and last.generation == self._at.generation:
                self._offer(Work.RENEW, why, partial(self._drafts.renewal, last.renewable))
        else:
            self._held(Work.RENEW, [])
            self._facts.append(f"certificates valid until {last.expiry:%Y-%m-%d}" if last.expiry else "no certificates")

    def _wanting(self, work: Work) -> list[Json]:
        """The nodes that may need packages, or a reboot. One in trouble does until a check or a rollout says not."""
        last = self._memory.check_for(work)
        troubled = {node for each in self._memory.troubles if each.work == work for node in each.nodes}
        nodes = [node for node in self._own if name_of(node) in troubled or (last and last.may_require(name_of(node)))]
        self._held(work, nodes)
        return nodes

    def _consider_nodes(self, work: Work, wanting: Sequence[Json]) -> None:
        """Packages, or reboots."""
        if not self._own:
            return
        last = self._memory.check_for(work)
        check = Work.CHECK_PACKAGES if work == Work.PACKAGES else Work.CHECK_REBOOTS
        reachable = _reachable(self._own)
        if self._is_stale(last) and reachable:
            self._offer(check, "", partial(self._drafts.node_check, check, reachable), last)
        if last is None:
            self._owed.append(f"The nodes are yet to be asked whether they need {_NEEDS[work]}.")
            return
        self._doubts += last.doubts
        if not wanting:
            silent = f" (not Ready, so not asked: {some(self._not_ready)})" if self._not_ready else ""
            self._facts.append(self._all_clear(work) + silent)
            return
        why = _found(last) if last.required else f"Another try on {some(_names(wanting))}."
        self._owed += [why] if last.required else []
        held = self._in_trouble(work) | self._not_ready
        free = _names(wanting) - held - self._later
        # A canary gets packages first even if it had none pending, since more may have come out since the check.
        among = self._own if work == Work.PACKAGES else wanting
        is_current = work == Work.REBOOT or last.generation == self._at.generation
        if free and not self._lacks_canaries(work, among, held | self._later) and is_current and not last.tried:
            self._offer(work, why, partial(self._visit, work, free, held), last.but(generation=self._at.generation))

    def _visit(self, work: Work, free: set[str], held: set[str]) -> Json:
        extras, left_out = self._extras(work, free, set())
        canaries = {*self._options.canary_nodes} - held if Work.PACKAGES in (work, *extras) else set()
        names = (free | canaries) - left_out - self._later
        return self._drafts.visit(work, extras, [node for node in self._own if name_of(node) in names])

    def _all_clear(self, work: Work) -> str:
        if work == Work.REBOOT:
            return "no other node requires a reboot" if self._doubts else "no reboot required"
        packages = self._memory.packages
        reboots = self._memory.reboots
        notes = [f"kept back: {packages.kept_back}"] if packages and packages.kept_back else []
        if reboots and reboots.required and not self._intent.goal(Work.REBOOT):
            notes.append(f"spec.reboot is Never, so reboot {reboots.names} yourself")
        return "no package updates pending" + "".join(f" ({note})" for note in notes)


def _found(check: NodeCheck) -> str:
    return check.in_words if isinstance(check, PackageCheck) else f"A reboot is required on {check.names}."


def _claim(intent: Intent, survey: Survey) -> list[Json]:
    """The policy's nodes. It refuses one that another policy claims, and a mistyped name among the exclusions."""
    own = [node for node in without_excluded(survey.nodes, intent.options) if intent.claims(node)]
    for name, rival in sorted(survey.rivals.items()):
        if shared := [name_of(node) for node in own if rival.claims(node)]:
            raise BadInput(
                f"spec.nodeSelector: maintenancepolicy/{name} claims {some(shared)} too, so neither starts anything. "
                "Narrow one of the two."
            )
    return own


def _reachable(nodes: Sequence[Json]) -> list[Json]:
    """A node that is down cannot answer a check, and should not hold up the care of the others."""
    return [node for node in nodes if is_true(node, "Ready")]


def _names(nodes: Sequence[Json]) -> set[str]:
    return set(map(name_of, nodes))
