"""Gardener's extension contract as pure rules: what an object asks for, and what each step writes to it."""

from collections.abc import Collection, Sequence
from datetime import datetime
from enum import StrEnum

from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import (
    annotate,
    annotations_of,
    changes,
    dig,
    digest,
    finalizers_of,
    is_deleting,
    merged,
    remove_finalizer,
    timestamp,
)
from slipway_operator.core.status import Event, Phase, Summary, is_settled

OPERATION = "gardener.cloud/operation"
FINALIZER = "extensions.gardener.cloud/containerruntime"
CONFIGURATION_PROBLEM = "ERR_CONFIGURATION_PROBLEM"


class Verb(StrEnum):
    """Each names a method of the actuator. All but `delete` are also values of the operation annotation."""

    RECONCILE = "reconcile"
    DELETE = "delete"
    MIGRATE = "migrate"
    RESTORE = "restore"

    @property
    def doing(self) -> str:
        return f"{self.value.capitalize()[:-1]}ing the container runtime"

    @property
    def done(self) -> str:
        return f"{self.value.capitalize()}d the container runtime"


_REQUESTS = (Verb.RECONCILE, Verb.MIGRATE, Verb.RESTORE)
_EVENT_REASONS = {
    Verb.RECONCILE: "ContainerRuntimeReconciliation",
    Verb.DELETE: "ContainerRuntimeDeletion",
    Verb.MIGRATE: "ContainerRuntimeMigration",
    Verb.RESTORE: "ContainerRuntimeRestoration",
}


class Operation(Model):
    """One request, as it stood when it was read."""

    verb: Verb
    type: str
    """For lastOperation. It is the verb, capitalized, or Create for a first reconcile."""
    generation: int
    request: str
    """Changes when the object asks for something else."""
    occasion: str
    asked: bool = False
    """The reconcile annotation was set."""
    retry: bool = False
    """The same request has failed before."""
    recorded: bool = False
    """A migration has succeeded already, and only letting go of the object remains."""

    @property
    def phase(self) -> Phase:
        return Phase.DELETING if self.verb is Verb.DELETE else Phase.RUNNING

    def event(self, message: str, *, warning: bool = False) -> Event:
        reason = _EVENT_REASONS[self.verb]
        return Event(reason=reason, message=message, warning=warning, source="containerruntime", occasion=self.occasion)


def asked_of(obj: Json) -> str:
    return annotations_of(obj).get(OPERATION, "")


def request_of(obj: Json) -> str:
    """A digest of what the object asks for. It leaves out `reconcile`, because starting the work removes that."""
    asked = asked_of(obj)
    return digest([obj["metadata"]["generation"], is_deleting(obj), "" if asked == Verb.RECONCILE else asked])


def is_superseded(obj: Json, begun: Operation) -> bool:
    return request_of(obj) != begun.request or asked_of(obj) == Verb.RECONCILE


def _last(obj: Json) -> tuple[str, str]:
    last = dig(obj, "status", "lastOperation", default={})
    return last.get("type", ""), last.get("state", "")


def _is_migrated(obj: Json) -> bool:
    return _last(obj) == ("Migrate", "Succeeded")


def _operation_type(obj: Json) -> str:
    last_type, state = _last(obj)
    if asked_of(obj) == Verb.MIGRATE:
        return "Migrate"
    if is_deleting(obj):
        return "Delete"
    if asked_of(obj) == Verb.RESTORE:
        return "Restore"
    if not last_type:
        return "Create"
    return last_type if last_type in ("Create", "Migrate", "Restore") and state != "Succeeded" else "Reconcile"


def next_operation(obj: Json) -> Operation | None:
    """What the object asks for. It follows from the object alone, so work resumes after a crash at any step."""
    asked = asked_of(obj)
    last_type, state = _last(obj)
    held = FINALIZER in finalizers_of(obj)
    type_ = "Migrate" if _is_migrated(obj) else _operation_type(obj)
    if asked == "wait-for-state":
        due = False
    elif (last_type, state) == (type_, "Aborted"):
        due = asked in _REQUESTS
    elif _is_migrated(obj):
        due = held or asked == Verb.MIGRATE
    elif type_ == "Delete":
        due = held
    else:
        due = asked in _REQUESTS or state != "Succeeded"
    if not due:
        return None
    generation = obj["metadata"]["generation"]
    failed_before = (last_type, state, dig(obj, "status", "observedGeneration")) == (type_, "Error", generation)
    return Operation(
        verb=Verb.RECONCILE if type_ == "Create" else Verb(type_.lower()),
        type=type_,
        generation=generation,
        request=request_of(obj),
        occasion=obj["metadata"]["resourceVersion"],
        asked=asked == Verb.RECONCILE,
        retry=failed_before and asked != Verb.RECONCILE,
        recorded=_is_migrated(obj),
    )


def is_ours(obj: Json, types: Collection[str]) -> bool:
    return dig(obj, "spec", "type") in types and dig(obj, "spec", "class", default="shoot") == "shoot"


def idle_summary(ref: Ref, obj: Json) -> Summary | None:
    """What to say of an object that asks for no operation, or None if it is not to be written to."""
    message = dig(obj, "status", "lastOperation", "description", default="")
    if _last(obj)[1] == "Aborted" and not is_settled(obj):
        return Summary(phase=Phase.CANCELLED, message=message, settled=True)
    if is_settled(obj) or is_deleting(obj) or _is_migrated(obj) or asked_of(obj) == "wait-for-state":
        return None
    if dig(obj, "status", "observedGeneration") == obj["metadata"]["generation"]:
        return Summary(phase=Phase.SUCCEEDED, message=message, settled=True)
    message = f"The spec has changed, and no operation was requested.\nTo apply it, run: {reconcile_command(ref)}"
    return Summary(waiting_for="the operation annotation", message=message, settled=True)


def reconcile_command(ref: Ref) -> str:
    return f"kubectl annotate {ref.argument} {OPERATION}=reconcile"


def processing(obj: Json, operation: Operation, description: str, progress: int, now: datetime) -> Json:
    return _stamped(obj, {"lastOperation": _last_operation(operation, "Processing", progress, description)}, now)


def succeeded(obj: Json, operation: Operation, description: str, now: datetime) -> Json:
    last = _last_operation(operation, "Succeeded", 100, description)
    return _stamped(obj, {"lastOperation": last, "lastError": None, "observedGeneration": operation.generation}, now)


def failed(obj: Json, operation: Operation, description: str, codes: Sequence[str], now: datetime) -> Json:
    status = {
        "lastOperation": _last_operation(operation, "Error", 50, description),
        "lastError": {"description": description, "codes": list(codes) or None},
        "observedGeneration": operation.generation,
    }
    return _stamped(obj, status, now)


def aborted(obj: Json, operation: Operation, description: str, now: datetime) -> Json:
    last = _last_operation(operation, "Aborted", 50, description)
    return _stamped(obj, {"lastOperation": last, "observedGeneration": operation.generation}, now)


def abort_message(ref: Ref, operation: Operation, note: str) -> str:
    lines = f"{operation.verb.doing} was cancelled in Temporal.", note, f"To go on, run: {reconcile_command(ref)}"
    return "\n".join(filter(None, lines))


def _last_operation(operation: Operation, state: str, progress: int, description: str) -> Json:
    return {"type": operation.type, "state": state, "progress": progress, "description": description}


def _stamped(obj: Json, status: Json, now: datetime) -> Json:
    """The patch, with `lastUpdateTime`. It is empty if nothing else changes, so saying the same again is no write."""
    if not changes(obj, {"status": status}):
        return {}
    time = {"lastUpdateTime": timestamp(now)}
    return {"status": {key: value | time if isinstance(value, dict) else value for key, value in status.items()}}


def take_request(obj: Json) -> Json:
    return annotate({OPERATION: None}) if asked_of(obj) == Verb.RECONCILE else {}


def drop_request(obj: Json) -> Json:
    return annotate({OPERATION: None}) if asked_of(obj) in _REQUESTS else {}


def let_go(obj: Json, operation: Operation) -> Json:
    """The last write of an operation. The summary goes with it, because the object may vanish with its finalizers."""
    taken = operation.verb in (Verb.MIGRATE, Verb.RESTORE) and asked_of(obj) == operation.verb
    patch = annotate({OPERATION: None}) if taken else {}
    if operation.verb is Verb.MIGRATE:
        return merged(patch, {"metadata": {"finalizers": None}})
    return merged(patch, remove_finalizer(obj, FINALIZER)) if operation.verb is Verb.DELETE else patch
