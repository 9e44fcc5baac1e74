"""The stand-in for whoever runs Slipway. They type commands, follow advice, and note all that they do and see."""

import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.chaos.audit import parent_of
from benchmarks.chaos.evidence import Act
from benchmarks.chaos.terminal import Command
from benchmarks.harness import await_true
from slipway_operator.core.controls import Controls
from slipway_operator.core.decisions import decisions_of
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, name_of
from slipway_operator.core.status import PREFIX, Phase, Question, Summary, summary_of
from slipway_operator.lab.handle import Lab

PATIENCE = 120
_TIME_TO_READ = 1.0


class Broken(Exception):
    """A rule or an invariant does not hold."""


@dataclass(eq=False)
class Resource:
    lab: Lab
    obj: Json
    """As it was last seen."""
    work: str = ""
    typed: tuple[str, ...] = ()
    """The command that started it."""
    is_gone: bool = False
    beyond_repair: bool = False
    """A failure is to be cancelled, not retried."""
    may_fail: bool = False
    """Other work can make it fail, as by rebooting a node that it soaks."""
    left_until: float = 0
    """The person does not look after it before then."""
    approves_from: float = 0
    commands: list[Command] = field(default_factory=list)
    """Those that have named it, and so may be its worker."""

    @property
    def uid(self) -> str:
        return str(self.obj["metadata"]["uid"])

    @property
    def kind(self) -> str:
        return str(self.obj["kind"])

    @property
    def namespace(self) -> str:
        return str(self.obj["metadata"].get("namespace", ""))

    @property
    def parent(self) -> str:
        return parent_of(self.obj)

    @property
    def summary(self) -> Summary:
        return summary_of(self.obj)

    @property
    def controls(self) -> Controls:
        return Controls.of(None if self.is_gone else self.obj)

    @property
    def argument(self) -> list[str]:
        return [str(self), *(["-n", self.namespace] if self.namespace else [])]

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{name_of(self.obj)}"

    def refresh(self) -> "Resource":
        found = self.lab.find(self.kind, name_of(self.obj), self.namespace)
        self.is_gone = not found or found["metadata"]["uid"] != self.uid
        self.obj = found if found and not self.is_gone else self.obj
        return self

    def patch(self, patch: Json) -> None:
        self.obj = self.lab.patch(self.kind, name_of(self.obj), patch, self.namespace)


class Person:
    """They approve what asks for it, resume what has paused, and retry only what a fault has made fail.

    A note that lets Slipway do more is made before the command, and one that holds it back afterwards.
    """

    def __init__(self, env: dict[str, str]) -> None:
        self.notes: list[Act] = []
        self.commands: list[Command] = []
        self.excuses = 0
        """How many more failures the faults so far can explain."""
        self.answers: dict[str, str] = {}
        """The last tokens given, by annotation."""
        self._env = env
        self._asked_at: dict[str, float] = {}
        self._answered: set[str] = set()

    def note(
        self, what: str, node: str = "", about: Resource | None = None, detail: object = "", *, at: float = 0
    ) -> None:
        self.notes.append(Act(at or time.time(), what, node, about.uid if about else "", str(detail)))

    def has_noted(self, *whats: str, about: Resource | None = None) -> bool:
        return any(act.what in whats and (not about or act.owner == about.uid) for act in self.notes)

    def type(
        self, lab: Lab, *words: str, until: Callable[[], object] = bool, serving: Resource | None = None
    ) -> Command:
        """Returns when the command has ended, or has done what `until` looks for and runs on."""
        if words[0] not in ("status", "plan"):
            self.note("typed", detail=shlex.join(words))
        if serving:
            self.note("took up", about=serving)
        command = Command(lab, words, self._env)
        if serving:
            serving.commands.append(command)
        self.commands.append(command)
        try:
            await_true(f"`{shlex.join(words)}`", lambda: not command.is_running or until(), PATIENCE)
        except TimeoutError as error:
            raise Broken(f"{error}. It says:\n{command.output}") from None
        if command.exit_code:
            self.note(f"saw it exit {command.exit_code}", detail=command.output[-300:])
        return command

    def take_up(self, resource: Resource, *words: str, until: Callable[[], object]) -> Command:
        """For a command that goes on with the resource's work, if the cluster has no worker."""
        return self.type(resource.lab, *words, until=until, serving=resource)

    def steer(self, resource: Resource, verb: str, *flags: str, shows: Callable[[Controls], object]) -> bool:
        """Whether the command has taken effect."""
        self.take_up(resource, verb, *resource.argument, *flags, until=lambda: shows(resource.refresh().controls))
        return bool(shows(resource.refresh().controls))

    def read_status(self, resource: Resource) -> str:
        text = self.type(resource.lab, "status", *resource.argument).output
        self.note("read the status", about=resource, detail=text)
        return text

    def read_plan(self, resource: Resource) -> bool:
        if not self.has_noted("read the plan", about=resource):
            shown = self.type(resource.lab, "plan", *resource.argument, "-o", "json")
            if not shown.exit_code:
                self.note("read the plan", about=resource, detail=shown.output)
        return self.has_noted("read the plan", about=resource)

    def advice(self, resource: Resource, verb: str) -> list[str]:
        """The first command with that verb, and for this resource, which the status prints."""
        line = re.search(
            rf"\bslipway ({verb} {re.escape(str(resource))}( .*)?)$", self.read_status(resource), re.MULTILINE
        )
        return shlex.split(line[1]) if line else []

    def failures(self, resource: Resource) -> list[Question]:
        """Those that have not been answered."""
        return [each for each in self._open_questions(resource) if each.answer == "retry"]

    def note_answer(self, resource: Resource, verb: str, questions: list[Question]) -> None:
        for question in questions:
            self.note("approved" if verb == "approve" else "answered", question.node, resource)
        if verb != "approve":
            self.note("retried" if verb == "retry" else "skipped", about=resource)

    def remember(self, verb: str, questions: list[Question]) -> str:
        """Returns the tokens, as their annotation holds them."""
        self._answered |= {question.token for question in questions}
        self.answers[PREFIX + verb] = ",".join(question.token for question in questions)
        return self.answers[PREFIX + verb]

    def attend(self, resource: Resource, *, answers: bool) -> None:
        """Answers a question after a moment, in which nothing may happen that needs the answer."""
        now = time.time()
        for question in self.failures(resource):
            if question.token not in self._asked_at:
                self.note("saw a failure", question.node, resource, resource.summary.message)
        asked = self._open_questions(resource)
        read = [each for each in asked if now - self._asked_at.setdefault(each.token, now) > _TIME_TO_READ and answers]
        is_suspended = dig(resource.obj, "spec", "suspend")
        failures = [each for each in read if each.answer == "retry"]
        if resource.controls.stop or resource.summary.finished or now < resource.left_until:
            return
        if resource.beyond_repair and (failures or resource.summary.phase == Phase.FAILED):
            self.note("meant to cancel", about=resource)
            if self._follow(resource, "cancel", lambda controls: controls.cancel):
                self.note("cancelled", about=resource)
        elif failures:
            if self.excuses <= 0 and not resource.may_fail:
                raise Broken(f"{resource} failed for no fault's reason: {resource.summary.message}")
            self.excuses -= self._answer(resource, "retry", failures[:1]) and not resource.may_fail
        elif read and now >= resource.approves_from:
            self.read_plan(resource)
            self._answer(resource, "approve", read[:1])
        elif resource.controls.paused and resource.summary.phase in (Phase.PAUSED, Phase.FAILED) and not is_suspended:
            self.note("resumed", about=resource)
            self._follow(resource, "resume", lambda controls: not controls.paused)

    def _open_questions(self, resource: Resource) -> list[Question]:
        """An answer is refused if its question has just been withdrawn, as by a pause. Then it is asked again."""
        refused = {each.subject.partition(" ")[2] for each in decisions_of(resource.obj) if each.verb == "refused"}
        return [
            each
            for each in resource.summary.questions
            if each.token not in self._answered or (each.token in refused and not resource.controls.answer_to(each))
        ]

    def _answer(self, resource: Resource, verb: str, questions: list[Question]) -> bool:
        """The command names the node, or it would also answer a question that the person has not noted."""
        self.note_answer(resource, verb, questions)
        flags = [word for question in questions if question.node for word in ("--node", question.node)]
        taken = self._follow(resource, verb, lambda controls: all(map(controls.answer_to, questions)), *flags)
        if taken:
            self.remember(verb, questions)
        return taken

    def _follow(self, resource: Resource, verb: str, shows: Callable[[Controls], object], *flags: str) -> bool:
        before = resource.summary
        words = self.advice(resource, verb)
        was_read = not self.commands[-1].exit_code
        if not words and was_read and resource.refresh().summary == before and not resource.is_gone:
            self.note("found no way out", about=resource, detail=f"{resource} does not say to {verb}: {before.message}")
            raise Broken(f"{resource} gives no advice")
        if not words:
            return False
        command = self.take_up(resource, *words, *flags, until=lambda: shows(resource.refresh().controls))
        return command.exit_code == 0 or bool(shows(resource.refresh().controls))
