"""What a policy that is free starts next, or how long it sleeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.maintenance.children import Drafts
from slipway_operator.activities.maintenance.decisions import DOING, PolicyVerdict, Situation
from slipway_operator.activities.maintenance.models import Intent, Occasion, Work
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


@dataclass(frozen=True)
class Survey:
    """The cluster. It is read only when the policy is free to start something."""

    nodes: Sequence[Json]
    control_plane: ControlPlane
    latest: Version | None = None
    rivals: Mapping[str, Intent] = field(default_factory=dict)


@dataclass(frozen=True)
class Gap:
    target: Version
    running: Version
    """The newest version anywhere in the cluster."""
    behind: list[Json]
    """The policy's own nodes that are not at the target."""
    blockers: list[str]
    """Control planes that must go first, and are not the policy's to upgrade."""


def measure_gap(intent: Intent, nodes: Sequence[Json], plane: ControlPlane, latest: Version | None) -> Gap:
    """`latest` is the mirror's answer for a minor. Raises BadInput for a version that would be a downgrade."""
    asked = intent.spec.kubernetes_version or ""
    running = {name_of(node): _versions_on(node, plane) for node in nodes}
    target = _target(asked, [version for versions in running.values() for version in versions], latest)
    lagging = [node for node in nodes if min(running[name_of(node)], default=target) < target]
    behind = [node for node in lagging if intent.claims(node)]
    # An Operation refuses a cluster in which any node is ahead, so with work to do the others' nodes count too.
    compared = [name_of(node) for node in nodes if behind or intent.claims(node)]
    newest, where = max(((each, name) for name in compared for each in running[name]), default=(target, ""))
    if newest > target:
        raise BadInput(f"{_FIELD}: {asked} would be a downgrade, since {where} runs {newest}. Use {newest} or later.")
    blockers = [name_of(node) for node in lagging if is_control_plane(node) and not intent.claims(node)]
    return Gap(target, newest, behind, blockers)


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
    return verdict.but(generation=at.generation, memory=at.memory, discard=at.surplus())


class _Agenda:
    """In order: the version, since an upgrade renews certificates too, then the certificates, then reboots."""

    def __init__(self, at: Situation, intent: Intent, survey: Survey) -> None:
        self._at = at
        self._spec = intent.spec
        self._options = intent.options
        self._own = _claim(intent, survey)
        self._drafts = Drafts(at.policy, at.generation, at.memory.started + 1, intent, survey.nodes)
        self._gap: Gap | None = None
        if intent.spec.kubernetes_version:
            self._gap = measure_gap(intent, survey.nodes, survey.control_plane, survey.latest)
        self._work: list[tuple[Work, str, Json]] = []
        self._checks: list[tuple[Occasion | None, Work, Json]] = []
        self._owed: list[str] = []
        """What is known to be wrong, or not known yet."""
        self._doubts: list[str] = []
        self._facts = [] if self._own else ["no node matches its selector"]
        self._wake_at = [at.now + intent.spec.check_interval]

    def next(self) -> PolicyVerdict:
        self._consider_version()
        self._consider_certificates()
        self._consider_reboots()
        is_open, changes_at = window_state(self._options.window, self._options.time_zone, self._at.now)
        # Work goes before checks, and the oldest check first, so that even a short interval starves nothing.
        self._checks.sort(key=lambda check: (check[0].generation, check[0].time.timestamp()) if check[0] else (0, 0))
        due = [*self._work, *((work, "", manifest) for _, work, manifest in self._checks)]
        if due and is_open:
            verdict = self._start(*due[0])
        elif due:
            verdict = self._sleep(changes_at or min(self._wake_at), closed=True)
        else:
            verdict = self._sleep(min(self._wake_at), closed=False)
        return verdict.but(target=str(self._gap.target) if self._gap else "")

    def _start(self, work: Work, why: str, manifest: Json) -> PolicyVerdict:
        ref = f"{manifest['kind'].lower()}/{name_of(manifest)}"
        summary = Summary(phase=Phase.RUNNING, message=f"{DOING[work]} with {ref}.")
        is_routine = work.is_check and self._at.was_ready and not self._owed
        events = [] if work.is_check else [Event(reason="Started", message=f"{ref}: {why}")]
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
        if not self._owed:
            message = "\n".join([*warnings, f"Up to date: {'; '.join(self._facts)}."])
            summary = Summary(phase=Phase.SUCCEEDED, message=message)
            reason = "CannotTell" if warnings else "UpToDate"
            return PolicyVerdict(action="sleep", reason=reason, summary=summary, until=until, events=events)
        window = f"the maintenance window, which opens {until:%a %Y-%m-%d %H:%M} UTC"
        waiting_for, reason = (window, "WindowClosed") if closed else ("the next check", "Waiting")
        summary = Summary(phase=Phase.PENDING, waiting_for=waiting_for, message="\n".join([*self._owed, *warnings]))
        return PolicyVerdict(action="sleep", reason=reason, summary=summary, until=until, events=events)

    def _is_stale(self, last: Occasion | None) -> bool:
        if last is None or last.generation != self._at.generation:
            return True
        expires = last.time + self._spec.check_interval
        self._wake_at += [expires] if expires > self._at.now else []
        return expires <= self._at.now

    def _consider_version(self) -> None:
        gap = self._gap
        last = self._at.memory.last_upgrade
        if gap is None or not self._own:
            return
        if not gap.behind:
            self._facts.append(f"{count(len(self._own), 'node')} at {gap.target}")
            return
        why = f"Not at {gap.target}: {some(map(name_of, gap.behind))}."
        if gap.blockers:
            self._owed.append(f"{why} The control plane {some(gap.blockers)} must go first, and is not this policy's.")
            return
        self._owed.append(why)
        # A node that the last upgrade left out is tried again at the next check, and not at once.
        tried = last and last.version == str(gap.target) and max(map(_joined, gap.behind)) < last.start_time
        if not tried or self._is_stale(last):
            self._work.append((Work.UPGRADE, why, self._drafts.upgrade(gap.target, gap.running)))

    def _consider_certificates(self) -> None:
        margin = self._spec.renew_certificates_within
        last = self._at.memory.certificates
        if margin is None:
            return
        control_planes = [node for node in self._own if is_control_plane(node)]
        if not control_planes:
            raise BadInput("spec.renewCertificatesWithin: this policy has no control plane. Remove it, or select them.")
        if self._is_stale(last) and (reachable := _reachable(control_planes)):
            self._checks.append((last, Work.CHECK_CERTIFICATES, self._drafts.certificate_check(reachable)))
        if last is None or not last.generation:
            self._owed.append("The certificates are yet to be read.")
        elif last.renewable_expiry and last.renewable_expiry - margin <= self._at.now:
            why = f"A certificate expires on {last.renewable_expiry:%Y-%m-%d}."
            self._owed.append(why)
            if last.generation == self._at.generation:
                self._work.append((Work.RENEW, why, self._drafts.renewal(last.renewable)))
        else:
            self._facts.append(f"certificates valid until {last.expiry:%Y-%m-%d}" if last.expiry else "no certificates")

    def _consider_reboots(self) -> None:
        last = self._at.memory.reboots
        if self._spec.reboot == "Never" or not self._own:
            return
        reachable = _reachable(self._own)
        if self._is_stale(last) and reachable:
            self._checks.append((last, Work.CHECK_REBOOTS, self._drafts.reboot_check(reachable)))
        self._doubts = last.doubts if last else []
        required = set(last.required if last else ())
        if last is None:
            self._owed.append("The nodes are yet to be asked whether they need a reboot.")
        elif wanting := [node for node in self._own if name_of(node) in required]:
            why = f"A reboot is required on {some(map(name_of, wanting))}."
            self._owed.append(why)
            if not last.tried:
                self._work.append((Work.REBOOT, why, self._drafts.reboot(wanting)))
        else:
            silent = {name_of(node) for node in self._own} - {name_of(node) for node in reachable}
            fact = "no other node requires a reboot" if self._doubts else "no reboot required"
            self._facts.append(fact + (f" (not Ready, so not asked: {some(silent)})" if silent else ""))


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


def _joined(node: Json) -> datetime:
    return datetime.fromisoformat(node["metadata"]["creationTimestamp"])
