"""One resource from its creation until it is gone, beside an operator who notes all that they do and see."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks import invariants
from benchmarks.evidence import Act, Evidence, acts_in, spells_in
from benchmarks.harness import await_true
from benchmarks.rules import breaches
from benchmarks.scenarios import WIDTH, Scenario
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, name_of
from slipway_operator.core.status import PREFIX, Phase, Question, Summary, summary_of
from slipway_operator.lab import records

_PATIENCE = 120
_GARBAGE_COLLECTION = 90
_TIME_TO_READ = 1.0


class Broken(Exception):
    """A rule or an invariant does not hold."""


class Round:
    """The operator approves the start, resumes after a lost workflow, and retries only what a fault has made fail."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.lab = scenario.lab
        self.afterwards = ExitStack()
        """What faults leave to undo when the round is over."""
        self.excuses = 0
        """How many more failures the faults so far can explain."""
        self.beyond_repair = False
        """A failure is to be cancelled, not retried."""
        self.answers: dict[str, str] = {}
        """The last token given, by annotation."""
        self.uid = ""
        self._manifest = scenario.manifest(scenario.number)
        self._address = self._manifest["kind"], name_of(self._manifest)
        self._namespace = self._manifest["metadata"].get("namespace", "default")
        self._began = time.time()
        self._audit_offset = self.lab.home.audit.stat().st_size
        self._notes: list[Act] = []
        self._asked_at: dict[str, float] = {}
        self._undone: list[str] = []
        self._over = False

    def create(self, **options: str) -> None:
        """Does nothing if a fault has created the resource already."""
        if self.uid:
            return
        if self.scenario.is_rollout:
            options["gates"] = "start"
            self.note("gated")
        annotations = self._manifest["metadata"].get("annotations", {}) | self.scenario.inherited
        annotations |= {PREFIX + key: value for key, value in options.items()}
        if self.scenario.inherited:
            self.note("answers inherited")
            self.scenario.inherited = {}
        metadata = self._manifest["metadata"] | {"annotations": annotations}
        self.uid = self.lab.apply(self._manifest | {"metadata": metadata})["metadata"]["uid"]

    @property
    def is_at_work(self) -> bool:
        return not self._noted("cancelled", "deleted")

    def note(self, what: str, node: str = "", *, at: float | None = None) -> None:
        self._notes.append(Act(at or time.time(), what, node))

    def set(self, **options: str | None) -> None:
        annotations = {PREFIX + key.replace("_", "-"): value for key, value in options.items()}
        self.lab.patch(*self._address, annotate(annotations), self._namespace)

    def answer(self, verb: str, questions: list[Question]) -> None:
        for question in questions:
            self.note("approved" if verb == "approve" else "answered", question.node)
            self._asked_at[question.token] = float("inf")
        self.answers[PREFIX + verb] = tokens = ",".join(question.token for question in questions)
        self.set(**{verb: tokens})

    def cancel(self) -> None:
        self.note("cancelled")
        self.set(cancel="true")

    def delete(self) -> None:
        self.note("deleted")
        self.lab.delete(*self._address, self._namespace)

    def summary(self) -> Summary:
        return summary_of(self._look() or {"metadata": {}})

    def failures(self) -> list[Question]:
        """Those that have not been answered."""
        asked = [each for each in self.summary().questions if each.answer == "retry"]
        return [each for each in asked if self._asked_at.get(each.token) != float("inf")]

    def advance(self) -> bool:
        """Answers what is asked, deletes a resource that has ended, and judges one that is gone. True means over."""
        if self._over:
            return True
        obj = self._look()
        if obj is None:
            self._close()
        elif self._noted("deleted"):
            pass
        elif self.scenario.is_over(obj) and summary_of(obj).phase in (Phase.SUCCEEDED, Phase.CANCELLED):
            self._accept(summary_of(obj).phase)
        elif self.is_at_work:
            self._reply(summary_of(obj))
        return self._over

    def until(self, what: str, check: Callable[[], object]) -> bool:
        """Lets the round go on. False if its work ends first."""
        self.wait(what, lambda: check() or self.advance() or not self.is_at_work)
        return self.is_at_work

    def wait(self, what: str, check: Callable[[], object]) -> None:
        try:
            await_true(what, check, _PATIENCE)
        except TimeoutError as error:
            raise Broken(f"stuck: {error}. It says {self.summary().wire()}") from None

    def await_progress(self) -> None:
        """So that faults fall on every step, and not all on the recovery from the first."""

        def state() -> object:
            summary = self.summary()
            return self.lab.home.ledger.exists() and self.lab.home.ledger.stat().st_size, summary.message, summary.done

        before, deadline = state(), time.monotonic() + 15
        while not self.advance() and state() == before and time.monotonic() < deadline:
            time.sleep(0.2)

    def finish(self) -> None:
        self.wait("it to end and then be deleted", self.advance)

    def evidence(self) -> Evidence:
        timeline = self.lab.timeline()
        audit = records.read_lines(self.lab.home.audit, self._audit_offset)
        return Evidence(
            runs=[run for run in self.lab.ledger() if run.start >= self._began],
            moments=[moment for moment in timeline if moment.time >= self._began],
            spells=[spell for spell in spells_in(timeline) if spell.end >= self._began],
            slipway=list(acts_in(audit)),
            operator=self._notes,
            undone=self._undone,
            control_planes=self.lab.fleet.control_plane_names,
            is_rollout=self.scenario.is_rollout or self.scenario.starts_rollouts,
            has_agents=self.scenario.has_agents,
        )

    def _noted(self, *whats: str) -> bool:
        return any(act.what in whats for act in self._notes)

    def _look(self) -> Json | None:
        obj = self.lab.find(*self._address, self._namespace)
        phase = summary_of(obj).phase if obj else None
        if phase and not self._noted(f"saw {phase}"):
            self.note(f"saw {phase}")
        if obj and phase == Phase.PAUSED and self.is_at_work:
            self.lab.patch(*self.scenario.steered(obj), annotate({f"{PREFIX}paused": None}), self._namespace)
        return obj

    def _reply(self, summary: Summary) -> None:
        """After a moment, in which nothing may happen that needs the answer."""
        now = time.time()
        read = [each for each in summary.questions if now - self._asked_at.setdefault(each.token, now) > _TIME_TO_READ]
        if approvals := [each for each in read if each.answer == "approve"]:
            self.answer("approve", approvals)
        failures = [each for each in read if each.answer == "retry"]
        if self.beyond_repair and (failures or summary.phase == Phase.FAILED):
            self.cancel()
        elif failures:
            self.excuses -= len(failures)
            if self.excuses < 0:
                raise Broken(f"it failed for no fault's reason: {summary.wire()}")
            self.answer("retry", failures)

    def _accept(self, phase: Phase) -> None:
        if phase == Phase.SUCCEEDED and not self._noted("skipped"):
            self._undone = self.scenario.undone(self.scenario.number, self._began)
            self.scenario.number += 1
        if self.scenario.is_one_shot:
            _require(invariants.leftovers(self.lab))
        self.delete()

    def _close(self) -> None:
        def left() -> list[str]:
            return [*invariants.leftovers(self.lab), *self.scenario.remains()]

        self._over = True
        self.afterwards.close()
        try:
            await_true("garbage collection", lambda: not left(), _GARBAGE_COLLECTION)
        except TimeoutError:
            _require(left())
        evidence = self.evidence()
        _require([*breaches(evidence), *invariants.broken_limits(evidence.moments, WIDTH)])
        if not (self.excuses or self.beyond_repair or self._noted("answered")):
            _require(invariants.failed_workflows(self.lab, self._began))


def _require(problems: list[str]) -> None:
    if problems:
        raise Broken("\n".join(problems))
