"""What a policy's pure decisions go by, what they give, and the status that remembers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.maintenance.children import Child
from slipway_operator.activities.maintenance.intent import Intent
from slipway_operator.activities.maintenance.models import Memory, Work, memory_of
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import condition_of, dig, replacing, timestamp, with_conditions
from slipway_operator.core.status import READY, Event, Summary, kstatus_conditions
from slipway_operator.core.versions import Version

DOING = {
    Work.UPGRADE: "Upgrading",
    Work.RENEW: "Renewing",
    Work.REBOOT: "Rebooting",
    Work.CHECK_CERTIFICATES: "Checking",
    Work.CHECK_REBOOTS: "Checking",
}


@dataclass(frozen=True)
class Situation:
    """The policy and its children."""

    policy: Ref
    generation: int
    now: datetime
    intent: Intent | None
    problem: str = ""
    """Why there is no intent."""
    memory: Memory = field(default_factory=Memory)
    children: Sequence[Child] = ()
    reports: Mapping[str, Json] = field(default_factory=dict)
    """What each node told the check or the reboot in hand, once that has ended."""
    suspended: bool = False
    cancelled: bool = False
    retries: Sequence[str] = ()
    was_ready: bool = False
    """For this generation."""

    @property
    def in_hand(self) -> Child | None:
        open_ones = (child for child in self.children if child.number > self.memory.concluded)
        return min(open_ones, key=lambda child: child.number, default=None)

    def surplus(self) -> list[Ref]:
        """Checks go once they are read, so that they never push a rollout out of the history."""
        over = [each for each in self.children if each.number <= self.memory.concluded and not each.deleting]
        history = [each for each in over if each.summary.finished and not each.work.is_check]
        history.sort(key=lambda each: -each.number)
        kept = history[: self.intent.spec.history_limit] if self.intent else history
        return [each.ref for each in over if each not in kept]


@dataclass(frozen=True)
class Survey:
    """The cluster. It is read only when the policy is free to start something."""

    nodes: Sequence[Json]
    control_plane: ControlPlane
    latest: Version | None = None
    rivals: Mapping[str, Intent] = field(default_factory=dict)


class Verdict(Model):
    action: Literal["start", "follow", "conclude", "sleep", "stop"]
    reason: str
    summary: Summary | None = None
    """None leaves what is shown as it is."""
    memory: Memory | None = None
    generation: int = 0
    child: Ref | None = None
    manifest: Json = {}
    """Of the child to start."""
    discard: list[Ref] = []
    until: datetime | None = None
    target: str = ""
    events: list[Event] = []


def policy_status(policy: Json, verdict: Verdict, now: datetime) -> Json:
    """A merge patch. It is empty for a verdict that a later one has overtaken, as when an activity ran twice."""
    status: Json = {"active": str(verdict.child) if verdict.child else None}
    if memory := verdict.memory:
        if memory.concluded < memory_of(policy).concluded:
            return {}
        stored = {key: dig(policy, "status", key) for key in Memory().model_dump()}
        status |= replacing(stored, memory.wire())
    if verdict.action in ("start", "sleep"):
        status["targetVersion"] = verdict.target or None
    if summary := verdict.summary:
        generation = verdict.generation or policy["metadata"]["generation"]
        status |= {
            "phase": summary.phase,
            "observedGeneration": generation,
            "nextCheckTime": verdict.until and timestamp(verdict.until),
            "conditions": with_conditions(policy, kstatus_conditions(summary, generation, verdict.reason), now),
        }
    return {"status": status}


def is_ready(policy: Json) -> bool:
    ready = condition_of(policy, READY)
    return (ready.get("status"), ready.get("observedGeneration")) == ("True", policy["metadata"]["generation"])
