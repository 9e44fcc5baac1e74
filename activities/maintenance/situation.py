"""What a policy's decisions go by, and what they give."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from slipway_operator.activities.maintenance.children import Child, Orders
from slipway_operator.activities.maintenance.models import Intent, Memory, Work
from slipway_operator.activities.maintenance.standing import Standing
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.status import Event, Summary

DOING = {
    Work.UPGRADE: "Upgrading",
    Work.RENEW: "Renewing",
    Work.PACKAGES: "Updating",
    Work.REBOOT: "Rebooting",
    Work.CHECK_CERTIFICATES: "Checking",
    Work.CHECK_PACKAGES: "Checking",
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
    standing: Standing = field(default_factory=Standing)
    """Of the child in hand."""
    nodes: Sequence[Json] = ()
    """All of the cluster's, with only their names, ages, labels and marks."""
    rolling_back: Collection[str] = ()
    """The nodes of the rollbacks that have not ended."""
    controls: Controls = field(default_factory=Controls)
    was_ready: bool = False
    """The policy was Ready for the request in hand."""

    @property
    def in_hand(self) -> Child | None:
        open_ones = (child for child in self.children if child.number > self.memory.concluded)
        return min(open_ones, key=lambda child: child.number, default=None)

    def surplus(self) -> list[Ref]:
        """Checks go once they are read, and so do tries that changed nothing. Neither pushes out the history."""
        over = [each for each in self.children if each.number <= self.memory.concluded and not each.deleting]
        history = [each for each in over if each.summary.finished and not each.work.is_check and each.ended != "unused"]
        history.sort(key=lambda each: -each.number)
        kept = history[: self.intent.spec.history_limit] if self.intent else history
        return [each.ref for each in over if each not in kept]


def joined_at(node: Json) -> datetime:
    return datetime.fromisoformat(node["metadata"]["creationTimestamp"])


class PolicyVerdict(Model):
    action: Literal["start", "follow", "conclude", "sleep", "stop"]
    reason: str
    summary: Summary | None = None
    """None leaves what is shown as it is."""
    memory: Memory | None = None
    generation: int = 0
    child: Ref | None = None
    orders: Orders = Orders()
    """For the child that is followed."""
    hurried: bool = False
    """It waits for nodes to end, of which no signal may tell."""
    manifest: Json = {}
    """The manifest of the child to start."""
    discard: list[Ref] = []
    until: datetime | None = None
    last_check: datetime | None = None
    next_check: datetime | None = None
    target: str = ""
    events: list[Event] = []
