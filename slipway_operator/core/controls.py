"""The one reader of what people ask of running work: pause, cancel, answers and overrides."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Self

from slipway_operator.core.decisions import ANSWERS, LoggedDecision
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, is_deleting
from slipway_operator.core.policy import Check, ControlAnnotations, Policy
from slipway_operator.core.status import PREFIX, Question, fingerprint, user_annotations
from slipway_operator.core.steps import StepType
from slipway_operator.core.text import split_list

_TRUE = ("true", "yes", "on", "1", "t", "y")


class Controls(ControlAnnotations):
    """Everything about the resource that may change while it runs, from one read of it."""

    skip_cluster: list[str] = []
    policy: Policy = Policy()
    fingerprint: str = ""
    deleting: bool = False
    problem: str = ""
    """Why its options cannot be understood. No node starts meanwhile."""
    lost: str = ""
    """Why it cannot go on at all."""
    edited: bool = False
    window_open: bool = True
    window_changes_at: datetime | None = None
    decisions: list[LoggedDecision] = []
    """Those that this read was the first to see."""

    @classmethod
    def of(cls, obj: Json | None) -> Self:
        """It cannot fail, so that no mistake in an option disables cancel. A resource that is gone is deleting."""
        if obj is None:
            return cls(deleting=True)
        given = user_annotations(obj)
        switched_on = {name for name, value in given.items() if value.strip().lower() in _TRUE}
        answers: Json = {verb.replace("-", "_"): split_list(given.get(verb, "")) for verb in ANSWERS}
        return cls(
            paused="paused" in switched_on or bool(dig(obj, "spec", "paused") or dig(obj, "spec", "suspend")),
            cancel="cancel" in switched_on,
            deleting=is_deleting(obj),
            fingerprint=fingerprint(obj),
            **answers,
        )

    @property
    def stop(self) -> bool:
        return self.cancel or self.deleting

    def holds_back(self, step: StepType) -> bool:
        """Whether the step may not begin. A pause lets a node be brought back into service."""
        return self.stop or (self.paused and not step.restores)

    def answer_to(self, question: Question | None) -> str:
        """The verb whose annotation holds the question's token, if one does."""
        if question is None:
            return ""
        verbs = ANSWERS[:1] if question.answer == "approve" else ANSWERS[1:]
        return next((verb for verb in verbs if question.token in self.tokens(verb)), "")


def hand_down(child: Json, memo: str, options: dict[str, str] | None, *, paused: bool) -> dict[str, str | None]:
    """The annotations that pass a policy's or a hub's options and pause on to a rollout that it made.

    The annotation `memo` remembers what was passed on, so that what a person set on the rollout itself stays.
    Without `options`, the parent's cannot be understood, and the rollout keeps those that it has.
    """
    try:
        before = dict(json.loads(annotations_of(child).get(memo, "{}")))
    except (ValueError, TypeError):
        before = {}
    wanted = dict(before if options is None else options)
    wanted.pop("paused", None)
    # A pause that a person set on the rollout is not taken over, or the parent's resume would end it.
    is_their_pause = "paused" not in before and user_annotations(child).get("paused", "").strip().lower() in _TRUE
    wanted |= {"paused": "true"} if paused and not is_their_pause else {}
    changed = {PREFIX + name: wanted.get(name) for name in {*before, *wanted} if before.get(name) != wanted.get(name)}
    return changed | {memo: json.dumps(wanted, sort_keys=True)}


def overrides_of(owner: Json | None) -> list[str]:
    """Read by itself, so that it works with no plan and while another option is invalid."""
    annotated = user_annotations(owner).get("override", "") if owner else ""
    listed = annotated.split(",") if annotated.strip() else dig(owner, "spec", "policy", "override", default=[])
    return [name.strip() for name in listed]


def how_to_override(ref: Ref, present: Sequence[str], check: Check, *nodes: str) -> str:
    """The command sets the whole list, so it repeats the overrides that are `present`."""
    names = dict.fromkeys([*present, *(f"{check}/{node}" for node in nodes)])
    return f"slipway set {ref.argument} --override {','.join(names)}"


def how_to_see_holder(holder: Ref) -> str:
    """Advice for a wait on another rollout."""
    return f"To see what holds that rollout up, run: slipway status {holder.argument}"
