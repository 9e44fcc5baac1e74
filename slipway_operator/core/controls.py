"""What people have asked of a running rollout, and how they overrule a safety check."""

from datetime import datetime

from slipway_operator.core.decisions import LoggedDecision
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.policy import Check, ControlAnnotations, Policy
from slipway_operator.core.status import user_annotations


class Controls(ControlAnnotations):
    """Everything about the resource that may change while it runs, from one fresh read."""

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

    @property
    def stop(self) -> bool:
        return self.cancel or self.deleting


def overrides_of(owner: Json | None) -> list[str]:
    """Read by itself, so that it works with no plan and while another option is invalid."""
    annotated = user_annotations(owner).get("override", "") if owner else ""
    listed = annotated.split(",") if annotated.strip() else dig(owner, "spec", "policy", "override", default=[])
    return [name.strip() for name in listed]


def how_to_override(ref: Ref, owner: Json | None, check: Check, *nodes: str) -> str:
    names = dict.fromkeys([*overrides_of(owner), *(f"{check}/{node}" for node in nodes)])
    return f"slipway set {ref.argument} --override {','.join(names)}"
