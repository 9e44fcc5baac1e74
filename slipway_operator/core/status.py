"""How a resource says where it stands: the `slipway.dev/status` annotation, kstatus's conditions, and Events."""

import json
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, ValidationError

from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, annotations_of, digest, fit, is_deleting
from slipway_operator.core.text import gist

PREFIX = "slipway.dev/"
STATUS = PREFIX + "status"
PROGRESS = PREFIX + "progress"
WRITTEN_BY_SLIPWAY = (STATUS, PROGRESS)
CONFIRMED_PLAN = PREFIX + "confirmed-plan"
ROUTINE = "slipway.dev/routine"
"""Label on a resource whose success is not worth telling, such as a policy's hourly check."""
READY, RECONCILING, STALLED = "Ready", "Reconciling", "Stalled"


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    PAUSED = "Paused"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    CANCELLING = "Cancelling"
    CANCELLED = "Cancelled"
    DELETING = "Deleting"


class Question(Model):
    """Something that only a person can decide. The token, written to a control annotation, answers it once."""

    answer: Literal["approve", "retry"]
    token: str
    node: str = ""


class Summary(Model):
    phase: Phase = Phase.PENDING
    waiting_for: str = ""
    message: str = ""
    workflow_id: str = ""
    done: int = 0
    total: int = 0
    """A rollout counts each node once for every stage that it is in."""
    nodes: int = 0
    stage: int = 0
    """Of a rollout: the number of the stage in hand, from 1."""
    stages: int = 0
    stage_done: int = 0
    stage_nodes: int = 0
    seconds_left: int = 0
    """For all stages, if nobody holds it up and nodes keep their recent pace. Zero: no node has been timed."""
    blocked: bool = False
    """What it waits for may never come by itself, as when a budget holds a drain."""
    stage_name: str = ""
    """Set while that stage's workflow runs, so that the watcher can wake it directly."""
    questions: list[Question] = []
    retrying: str = ""
    """Why an activity keeps failing. Written by that activity, and cleared when it gets through."""
    observed: str = ""
    """The fingerprint of the request that this summary speaks of."""
    settled: bool = False
    """No workflow has more to do for that request."""
    finished: bool = False
    """A one-shot resource has ended, and no edit starts it again."""
    generation: int = 0
    signature: str = ""
    """The generation and the signature of the spec that it ended with."""
    edited: bool = False
    """Its spec now asks for something other than what was done."""
    left_out: list[str] = []
    """The nodes that were skipped, or had left the cluster."""

    def patch(self) -> Json:
        return annotate({STATUS: json.dumps({"phase": self.phase, **self.wire()}, separators=(",", ":"))})


def explanation(summary: Summary) -> list[str]:
    """What `slipway status` and the Temporal UI say under the headline."""
    waiting = summary.waiting_for.split(": ", 1)[-1]
    already_said = f"waiting for {waiting}" in " ".join(summary.message.split())
    lines = [f"Waiting for {summary.waiting_for}"] if waiting and not already_said else []
    lines += summary.message.splitlines()
    return lines + ([f"Retrying: {summary.retrying}"] if summary.retrying else [])


def summary_of(obj: Json) -> Summary:
    """The object's summary. One that is damaged, or was copied from another object, counts as none."""
    try:
        summary = Summary.model_validate_json(annotations_of(obj).get(STATUS, "{}"))
    except ValidationError:
        return Summary()
    return summary if summary.workflow_id.endswith(obj["metadata"].get("uid", "")) else Summary()


def user_annotations(obj: Json) -> dict[str, str]:
    """The `slipway.dev/*` annotations that people set, without the prefix."""
    return {
        key.removeprefix(PREFIX): value
        for key, value in annotations_of(obj).items()
        if key.startswith(PREFIX) and key not in WRITTEN_BY_SLIPWAY
    }


def with_options(options: dict[str, str]) -> Json:
    """The reverse of `user_annotations`: an object that has only these annotations."""
    return annotate({PREFIX + name: value for name, value in options.items()})


def fingerprint(obj: Json, triggers: Iterable[str] = ()) -> str:
    """Changes when the request does: its spec, its deletion, or an annotation that controls it."""
    meta = obj["metadata"]
    annotations = annotations_of(obj)
    extra = [annotations.get(key) for key in triggers]
    return digest([meta.get("uid"), meta.get("generation"), is_deleting(obj), user_annotations(obj), extra])


def child_workflow_id(owner: Ref, *parts: str) -> str:
    """A child with a longer id never starts on a Temporal that is backed by SQL."""
    return fit("/".join([owner.workflow_id, *parts]), 255)


def is_settled(obj: Json) -> bool:
    """Whether a workflow has finished with the request as it stands now."""
    summary = summary_of(obj)
    return summary.finished or (summary.settled and summary.observed == fingerprint(obj))


def changed_since_the_end(obj: Json) -> bool:
    """Whether a finished resource's spec has changed since it was last reported on. 0.1.0 kept no generation."""
    summary = summary_of(obj)
    same = (
        summary.generation == obj["metadata"].get("generation")
        if summary.generation
        else summary.observed == fingerprint(obj)
    )
    return summary.finished and not same


def is_in_hand(obj: Json) -> bool:
    """Whether a workflow has reported on the object, and has more to do."""
    summary = summary_of(obj)
    return bool(summary.workflow_id) and not (summary.finished or summary.settled)


class Event(Model):
    reason: str
    message: str
    warning: bool = False
    source: str = "slipway"
    occasion: str = ""
    """Tells apart two occurrences that have the same words."""


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    observed_generation: int = 0
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})


class ObservedStatus(Model):
    # kstatus takes an object that has no status for a healthy one, so a new one starts as not yet observed.
    model_config = ConfigDict(json_schema_extra={"x-default": {"observedGeneration": -1}})

    observed_generation: int = 0
    conditions: list[Condition] = Field(
        default=[], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )


LeftOut = Annotated[list[str], Field(description="The nodes that were skipped, or had left the cluster.")]


def kstatus_conditions(summary: Summary, generation: int, reason: str = "") -> list[Json]:
    """Exactly one is true: to kstatus, a resource that is neither reconciling nor stalled is healthy."""
    true = RECONCILING
    message = gist(summary.message)
    if summary.edited:
        true = STALLED
        reason = "Edited"
        message = "It has ended, so the edit to its spec was not applied."
    elif summary.phase in (Phase.FAILED, Phase.CANCELLED):
        true = STALLED
    elif summary.phase == Phase.SUCCEEDED:
        true = READY
        reason = "NodesLeftOut" if summary.left_out else reason
    return [
        new_condition(name, name == true, reason or summary.phase, message if name in (true, READY) else "", generation)
        for name in (READY, RECONCILING, STALLED)
    ]


def new_condition(type_: str, true: bool, reason: str, message: str, generation: int) -> Json:
    return {"type": type_, "status": str(true), "reason": reason, "message": message, "observedGeneration": generation}
