"""One resource from its creation until it is gone, beside a person who only resumes it after a lost workflow."""

import time
from collections.abc import Callable

from benchmarks import invariants
from benchmarks.harness import await_true
from benchmarks.scenarios import WIDTH, Scenario
from resources.model import Json
from resources.objects import annotate, name_of
from resources.summary import Phase, Summary, is_settled, summary_of

_PATIENCE = 240
_GARBAGE_COLLECTION = 90


class Broken(Exception):
    """An invariant does not hold."""


class Round:
    def __init__(self, scenario: Scenario, number: int) -> None:
        self._scenario, self._lab, self._number = scenario, scenario.lab, number
        self._manifest = manifest = scenario.manifest(number)
        self._kind, self._name = manifest["kind"], name_of(manifest)
        self._namespace = manifest["metadata"].get("namespace", "default")
        self._began, self._asked, self._deleted = time.time(), 0, False
        self._create()

    def advance(self) -> bool:
        """Check a resource that has succeeded and delete it, and check again once it is gone. True means over."""
        obj = self._look()
        if obj is None:
            self._require_nothing_left()
            self._require_good_conduct()
            return True
        if not self._deleted and is_settled(obj):
            if (summary := summary_of(obj)).phase != Phase.SUCCEEDED:
                raise Broken(f"it did not succeed: {summary.wire()}")
            _require(self._scenario.undone(self._number, self._began, self._asked))
            self._require_good_conduct()
            if self._scenario.is_one_shot:
                _require(invariants.leftovers(self._lab))
            self._delete()
        return False

    def await_progress(self) -> None:
        """So that faults fall on every step, and not all on the recovery from the first."""

        def state() -> object:
            summary = self._summary()
            return len(self._lab.ledger(probes=True)), summary.phase, summary.message, summary.done

        before, deadline = state(), time.monotonic() + 15
        while not self.advance() and state() == before and time.monotonic() < deadline:
            time.sleep(0.1)

    def finish(self) -> None:
        self._await("it to succeed and then be deleted", self.advance)

    def recreate(self) -> bool:
        if self._deleted:
            return False
        self._delete()
        self._await("its deletion", lambda: self._look() is None)
        self._create()
        return True

    def cancel(self) -> bool:
        if self._deleted:
            return False
        self._annotate("cancel", "true")
        self._await("it to end", lambda: self._summary().phase in (Phase.CANCELLED, Phase.SUCCEEDED))
        _require(invariants.leftovers(self._lab))
        cancelled = self._summary().phase == Phase.CANCELLED
        return self.recreate() and cancelled

    def _create(self) -> None:
        self._lab.apply(self._manifest)
        self._asked, self._deleted = self._asked + 1, False

    def _delete(self) -> None:
        self._lab.delete(self._kind, self._name, self._namespace)
        self._deleted = True

    def _annotate(self, key: str, value: str | None) -> None:
        self._lab.patch(self._kind, self._name, annotate({f"slipway.dev/{key}": value}), self._namespace)

    def _look(self) -> Json | None:
        obj = self._lab.find(self._kind, self._name, self._namespace)
        if obj and not self._deleted and summary_of(obj).phase == Phase.PAUSED:
            self._annotate("paused", None)
        return obj

    def _summary(self) -> Summary:
        return summary_of(self._look() or {"metadata": {}})

    def _await(self, what: str, check: Callable[[], bool]) -> None:
        try:
            await_true(what, check, _PATIENCE)
        except TimeoutError as error:
            raise Broken(f"stuck: {error}. It says {self._summary().wire()}") from None

    def _require_good_conduct(self) -> None:
        runs = [run for run in self._lab.ledger() if run.start >= self._began]
        _require(invariants.repeated_commands(runs, self._asked))
        _require(invariants.overlapping_commands(runs))
        _require(invariants.broken_limits(self._lab.timeline(), WIDTH))
        _require(invariants.failed_workflows(self._lab, self._began))

    def _require_nothing_left(self) -> None:
        def left() -> list[str]:
            return [*invariants.leftovers(self._lab), *self._scenario.remains()]

        try:
            await_true("garbage collection", lambda: not left(), _GARBAGE_COLLECTION)
        except TimeoutError:
            _require(left())


def _require(problems: list[str]) -> None:
    if problems:
        raise Broken("\n".join(problems))
