"""Reading raw Kubernetes objects, and building small merge patches for them."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from slipway_operator.core.model import Json

OWNER_UID = "slipway.dev/owner-uid"
"""Label on everything that Slipway makes on behalf of a resource."""


def dig(obj: Any, *path: str, default: Any = None) -> Any:
    for key in path:
        obj = obj.get(key) if isinstance(obj, dict) else None
    return default if obj is None else obj


def name_of(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def full_name(obj: Json) -> str:
    return f"{dig(obj, 'metadata', 'namespace', default='')}/{name_of(obj)}".lstrip("/")


def labels_of(obj: Json) -> dict[str, str]:
    return dict(dig(obj, "metadata", "labels", default={}))


def annotations_of(obj: Json) -> dict[str, str]:
    return dict(dig(obj, "metadata", "annotations", default={}))


def finalizers_of(obj: Json) -> list[str]:
    return list(dig(obj, "metadata", "finalizers", default=[]))


def is_deleting(obj: Json) -> bool:
    return bool(dig(obj, "metadata", "deletionTimestamp"))


def controller_of(obj: Json) -> Json | None:
    return next((ref for ref in dig(obj, "metadata", "ownerReferences", default=[]) if ref.get("controller")), None)


def is_controlled_by(obj: Json, uid: str) -> bool:
    return bool(dig(controller_of(obj), "uid") == uid)


def condition_of(obj: Json, type_: str) -> Json:
    """The condition of that type, or an empty mapping."""
    return next((each for each in dig(obj, "status", "conditions", default=[]) if each["type"] == type_), {})


def is_true(obj: Json, condition: str) -> bool:
    return condition_of(obj, condition).get("status") == "True"


def with_conditions(obj: Json, wanted: list[Json], now: datetime) -> list[Json]:
    """The object's conditions with `wanted` set. A transition time moves only when the status does."""
    merged = {each["type"]: each for each in dig(obj, "status", "conditions", default=[])}
    for condition in wanted:
        old = merged.get(condition["type"], {})
        since = old.get("lastTransitionTime") if old.get("status") == condition["status"] else None
        merged[condition["type"]] = {**condition, "lastTransitionTime": since or timestamp(now)}
    return list(merged.values())


def annotate(values: dict[str, str | None]) -> Json:
    """A merge patch that sets annotations, or removes those given as None."""
    return {"metadata": {"annotations": values}}


def add_finalizer(obj: Json, finalizer: str) -> Json:
    present = finalizers_of(obj)
    return {} if finalizer in present or is_deleting(obj) else {"metadata": {"finalizers": [*present, finalizer]}}


def remove_finalizer(obj: Json, finalizer: str) -> Json:
    present = finalizers_of(obj)
    return {"metadata": {"finalizers": [f for f in present if f != finalizer]}} if finalizer in present else {}


def merged(first: Json, second: Json) -> Json:
    """One merge patch that does what both do."""
    both = {key for key, value in second.items() if isinstance(value, dict) and isinstance(first.get(key), dict)}
    return first | second | {key: merged(first[key], second[key]) for key in both}


def patched(obj: object, patch: Json) -> Json:
    """What a merge patch makes of the object."""
    old = obj if isinstance(obj, dict) else {}
    new = {key: patched(old.get(key), value) if isinstance(value, dict) else value for key, value in patch.items()}
    return {key: value for key, value in (old | new).items() if value is not None or key not in patch}


def replacing(old: object, new: Json) -> Json:
    """The merge patch that turns `old` into exactly `new`."""
    if not isinstance(old, dict):
        return new
    removed = dict.fromkeys(old.keys() - new.keys())
    return removed | {k: replacing(old.get(k), v) if isinstance(v, dict) else v for k, v in new.items()}


def changes(obj: Json, patch: Json) -> bool:
    """Whether a merge patch would alter the object."""
    for key, value in patch.items():
        current = obj.get(key)
        if isinstance(value, dict) and (isinstance(current, dict) or (current is None and value)):
            if changes(current or {}, value):
                return True
        elif current != value:
            return True
    return False


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def digest(value: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]


def fit(name: str, limit: int = 253) -> str:
    """The name itself when it fits; otherwise its start and a digest. Label values have a limit of 63."""
    return name if len(name) <= limit else f"{name[: limit - 11].rstrip('.-')}-{digest(name, 10)}"
