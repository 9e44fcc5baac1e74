"""A round: a scenario's resources, from their creation until they are gone, and then the verdict."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from random import Random
from typing import ClassVar

from benchmarks.chaos import invariants
from benchmarks.chaos.audit import NODE_LOCK, acts_in
from benchmarks.chaos.evidence import DOWNLOAD, Evidence, Facts, Sight, spells_in, unwrapped
from benchmarks.chaos.person import PATIENCE, Broken, Person, Resource
from benchmarks.chaos.rules import breaches
from benchmarks.harness import await_true
from slipway_operator.core.objects import annotate, dig, is_true, name_of
from slipway_operator.core.status import PREFIX, Phase, Question, is_settled
from slipway_operator.lab import records
from slipway_operator.lab.admin import Rejected
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import NAMESPACE, Fleet

_GARBAGE_COLLECTION = 90
_LOOK_INTERVAL = 0.3
_MOST_EXTENSIONS = 5
WIDTH = 2
WORKER_ENV = {"SLIPWAY_RESYNC": "2"}
"""A lost workflow is found by the resync, and a minute for each would make the run slow."""
ROLLOUTS = ("Operation", "NodeRollout")
POLICY, FLEET = "MaintenancePolicy", "FleetRollout"
SMALL = Fleet(control_planes=1, workers=3, version="v1.33.0", pace=0.3, agents="shared", proxy=True, watch_silence=4)


class Scenario(ABC):
    """What is asked of one lab, round after round."""

    fleet: ClassVar[Fleet] = SMALL
    share: ClassVar[int] = 5
    """How many of a run's 200 faults it gets."""
    faults_in_a_round: ClassVar[int] = 8
    has_agents: ClassVar[bool] = False
    has_standing_worker: ClassVar[bool] = True
    is_rollout: ClassVar[bool] = False
    starts_rollouts: ClassVar[bool] = False
    """It is not steered as one rollout is, but the same rules judge what happens on the nodes."""
    command: ClassVar[str] = ""
    """For a rollout: words of a command that each node runs."""
    record_kind: ClassVar[str] = ""
    reboots: ClassVar[bool] = False
    is_one_shot: ClassVar[bool] = True
    """It can be cancelled, and it leaves nothing on the nodes once it has ended, even before it is deleted."""
    surveyed: ClassVar[tuple[str, ...]] = ()
    """What `survey` is asked about, besides the nodes."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.labs = [lab]
        """In a fleet, in the order in which they get a change."""
        self.kinds: Collection[str] = ()
        self.env: dict[str, str] = {}
        """For the person's commands."""
        self.inherited: dict[str, str] = {}
        """Annotations that the next round's resource takes over from the last."""

    @abstractmethod
    def keep_busy(self, current: "Round", chance: Random, **options: str) -> None:
        """Creates what the round lacks. It is called before each fault."""

    @abstractmethod
    def accept(self, current: "Round") -> list[str]:
        """What is wrong on the nodes, now that the work has ended."""

    def survey(self, node: str) -> Facts:
        """What the rules are to know of its files and packages."""
        return {}

    def tend(self, current: "Round") -> None:  # noqa: B027
        """What else the person does each time that they look."""

    def wind_up(self, current: "Round") -> None:  # noqa: B027
        """After the round's last fault."""

    def remains(self) -> list[str]:
        """What is left of this API's own, now that the resources are gone."""
        return []

    def close(self) -> None:  # noqa: B027
        """Ends what it has started beside the lab."""

    def is_over(self, resource: Resource) -> bool:
        """Whether its phase is its last word on the round's work."""
        obj = resource.obj
        if resource.kind == POLICY and not resource.controls.cancel:
            return is_true(obj, "Ready") and dig(obj, "status", "observedGeneration") == obj["metadata"]["generation"]
        return is_settled(obj) and resource.summary.phase in (Phase.SUCCEEDED, Phase.CANCELLED)

    def kill_agents(self) -> bool:
        return sum(lab.kill_agents() for lab in self.labs) > 0

    def stop_worker(self, current: "Round") -> bool:
        self.lab.kill_worker()
        current.note("stopped the worker")
        return True

    def start_worker(self, current: "Round") -> None:
        current.note("started the worker")
        self.lab.start_worker(WORKER_ENV)


class Round:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.lab = scenario.lab
        self.person = Person(scenario.env)
        self.note = self.person.note
        self.resources: dict[str, Resource] = {}
        """By uid, with those that policies and fleets have made."""
        self.afterwards = ExitStack()
        """What faults leave to undo when the round is over."""
        self.began = time.time()
        self._audit_offsets = {lab: lab.home.audit.stat().st_size for lab in scenario.labs}
        self._later: list[tuple[float, Callable[[], object]]] = []
        self._looked_at = 0.0
        self._undone: list[str] = []
        self._sights: list[Sight] = []
        self._once_put_back: Callable[[], object] | None = None
        self._surveyed: set[str] = set()

    @property
    def own(self) -> list[Resource]:
        """Those that the person has created."""
        return [each for each in self.resources.values() if not each.parent]

    @property
    def at_work(self) -> list[Resource]:
        return [each for each in self.own if not (each.controls.stop or self.scenario.is_over(each))]

    @property
    def subject(self) -> Resource:
        """Of a round that has one resource."""
        return self.own[0]

    def look(self) -> None:
        found = set()
        for lab in self.scenario.labs:
            for obj in (obj for kind in self.scenario.kinds for obj in lab.list(kind)):
                resource = self.resources.setdefault(obj["metadata"]["uid"], Resource(lab, obj))
                resource.obj = obj
                found.add(resource.uid)
        for resource in self.resources.values():
            resource.is_gone = resource.uid not in found
        for resource in self.own:
            if not self.person.has_noted(sight := f"saw {resource.summary.phase}", about=resource):
                self.note(sight, about=resource)
        self._looked_at = time.monotonic()

    def later(self, seconds: float, act: Callable[[], object]) -> None:
        """The round goes on meanwhile, and does not end before."""
        self._later.append((time.time() + seconds, act))

    def survey(self, when: str, *nodes: str) -> None:
        fleet = self.lab.fleet
        for node in nodes or (*fleet.control_plane_names, *fleet.worker_names, *self.scenario.surveyed):
            if facts := self.scenario.survey(node):
                self.saw(when, node, facts)

    def saw(self, when: str, node: str, facts: Facts) -> None:
        self._sights.append(Sight(time.time(), when, node, facts))

    def once_put_back(self, act: Callable[[], object]) -> None:
        """When the subject next says that it has put something back, the node is surveyed and then this is done."""
        self._once_put_back = act

    def _see_what_is_put_back(self) -> None:
        if self._once_put_back and "put back" in self.subject.summary.message:
            for question in (each for each in self.person.failures(self.subject) if each.token not in self._surveyed):
                self._surveyed.add(question.token)
                self.survey("failed", question.node)
                act, self._once_put_back = self._once_put_back, None
                act()
                return

    def linger(self, seconds: float) -> None:
        end = time.time() + seconds
        self.go_on("time to pass", lambda: time.time() > end)

    @contextmanager
    def leaving(self, resources: list[Resource]) -> Iterator[None]:
        """The person answers neither these nor their rollouts meanwhile. They may have stalled afterwards."""
        for each in resources:
            each.left_until = inf
            each.may_fail = True
        yield
        for each in resources:
            each.left_until = 0

    def holder_of(self, node: str) -> Resource | None:
        self.look()
        lock = self.lab.find("Lease", NODE_LOCK + node, NAMESPACE)
        return self.resources.get(dig(lock, "spec", "holderIdentity", default=""))

    def advance(self) -> None:
        """The person looks at each resource, and does what it waits for."""
        time.sleep(max(0, self._looked_at + _LOOK_INTERVAL - time.monotonic()))
        self.look()
        for due in [each for each in self._later if each[0] <= time.time()]:
            self._later.remove(due)
            due[1]()
        self._see_what_is_put_back()
        for resource in list(self.resources.values()):
            parent = self.resources.get(resource.parent)
            # A fleet asks its members' questions itself, and a parent that is paused is resumed first.
            is_held = parent and (parent.controls.paused or parent.controls.stop or parent.left_until > time.time())
            if not (resource.is_gone or is_held):
                self.person.attend(resource, answers=not parent or parent.kind != FLEET)
        self.scenario.tend(self)

    def until(self, what: str, check: Callable[[], object]) -> bool:
        """Lets the round go on. False if its work ends first."""
        self.go_on(what, lambda: check() or not self.at_work)
        return bool(self.at_work)

    def go_on(self, what: str, check: Callable[[], object]) -> None:
        def step() -> object:
            self.advance()
            return check()

        self.wait(what, lambda: check() or step())

    def wait(self, what: str, check: Callable[[], object]) -> None:
        """It is stuck only once the nodes have stopped running commands."""
        for _ in range(_MOST_EXTENSIONS):
            with suppress(TimeoutError):
                return await_true(what, check, PATIENCE)
            runs = (run for lab in self.scenario.labs for run in lab.ledger(probes=True))
            if all(run.start < time.time() - PATIENCE / 2 for run in runs):
                break
        self.note("found no way out", detail=f"waited in vain for {what}")
        unfinished = [each for each in self.resources.values() if not (each.is_gone or each.summary.finished)]
        raise Broken("\n".join(["It is stuck.", *map(self.person.read_status, unfinished)]))

    def await_progress(self) -> None:
        """So that faults fall on every step, and not all on the recovery from the first."""

        def state() -> object:
            ledgers = [lab.home.ledger.exists() and lab.home.ledger.stat().st_size for lab in self.scenario.labs]
            return ledgers, [(each.summary.message, each.summary.done) for each in self.own]

        before = state()
        deadline = time.monotonic() + 15
        self.until("progress", lambda: state() != before or time.monotonic() > deadline)

    def set(self, **options: str | None) -> None:
        """Like the four methods after it, this writes to the subject as kubectl or a GitOps tool would."""
        self.subject.patch(annotate({PREFIX + key.replace("_", "-"): value for key, value in options.items()}))

    def failures(self) -> list[Question]:
        return self.person.failures(self.subject.refresh())

    def answer(self, verb: str, questions: list[Question]) -> None:
        self.person.note_answer(self.subject, verb, questions)
        self.set(**{verb: self.person.remember(verb, questions)})

    def cancel(self) -> None:
        self.note("meant to cancel")
        self.set(cancel="true")
        self.note("cancelled")

    def delete(self, resource: Resource) -> None:
        self.note("meant to delete", about=resource)
        with suppress(Rejected):
            resource.lab.delete(resource.kind, name_of(resource.obj), resource.namespace)
        self.note("deleted", about=resource.refresh())

    def finish(self) -> None:
        def has_ended(resource: Resource) -> bool:
            return resource.is_gone or (self.scenario.is_over(resource) and not resource.controls.deleting)

        self.scenario.wind_up(self)
        self.go_on("the work to end", lambda: not self._later and all(map(has_ended, self.own)))
        self.survey("ended")
        self._undone = self.scenario.accept(self)
        if self.scenario.is_one_shot and not self.person.has_noted("deleted"):
            _require(self._leftovers())
        for resource in self.own:
            self.delete(resource)
        self.go_on("the resources to be deleted", lambda: all(each.is_gone for each in self.own))
        self.note("saw all end")
        self.afterwards.close()
        with suppress(TimeoutError):
            await_true("garbage collection", lambda: not self._remains(), _GARBAGE_COLLECTION)
        _require([*self._remains(), *self.breaches()])
        _require([problem for each in self.evidence() for problem in invariants.broken_limits(each.moments, WIDTH)])
        _require(
            [f"`{each.words}` crashed:\n{each.output}" for each in self.person.commands if "Traceback" in each.output]
        )
        is_excused = self.person.excuses or self.person.has_noted("saw a failure", "answered", "lost the plan")
        if self.scenario.has_standing_worker and not is_excused:
            failed = invariants.failed_workflows(self.lab, self.began)
            _require([each for each in failed if len(self.own) == 1 or "-preflight/" not in each])

    def breaches(self) -> list[str]:
        return [breach for each in self.evidence() for breach in breaches(each)]

    def evidence(self) -> list[Evidence]:
        """For each cluster."""
        found: list[Evidence] = []
        for lab in self.scenario.labs:
            found.append(self._evidence(lab, found[-1] if found else None))
        return found

    def story(self) -> str:
        """With the last words of the commands that were workers."""
        served = [each for each in self.person.commands if "Temporal UI" in each.output]
        outputs = [f"$ slipway {' '.join(each.words)}\n{each.output[-1500:]}" for each in served[-4:]]
        return "\n\n".join([*(each.story() for each in self.evidence()), *outputs])

    def _evidence(self, lab: Lab, earlier: Evidence | None) -> Evidence:
        timeline = lab.timeline()
        elsewhere = {each.uid for each in self.resources.values() if each.lab is not lab and each.kind != FLEET}
        return Evidence(
            runs=unwrapped([run for run in lab.ledger() if run.start >= self.began]),
            downloads=[run for run in lab.ledger(DOWNLOAD, probes=True) if run.start >= self.began],
            sights=self._sights if lab is self.lab else [],
            moments=[moment for moment in timeline if moment.time >= self.began],
            spells=[spell for spell in spells_in(timeline) if spell.end >= self.began],
            slipway=acts_in(records.read_lines(lab.home.audit, self._audit_offsets[lab])),
            person=[act for act in self.person.notes if act.owner not in elsewhere],
            undone=self._undone if lab is self.lab else [],
            control_planes=lab.fleet.control_plane_names,
            is_rollout=self.scenario.is_rollout or self.scenario.starts_rollouts,
            has_agents=self.scenario.has_agents,
            names={uid: str(each) for uid, each in self.resources.items()},
            earlier=earlier,
        )

    def _leftovers(self) -> list[str]:
        return [problem for lab in self.scenario.labs for problem in invariants.leftovers(lab)]

    def _remains(self) -> list[str]:
        return [*self._leftovers(), *self.scenario.remains()]


def _require(problems: list[str]) -> None:
    if problems:
        raise Broken("\n".join(problems))
