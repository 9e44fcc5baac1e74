"""What a policy's pure decisions go by, and what they give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from resources.events import Event
from resources.kinds import Ref
from resources.kubeadm.cluster import ControlPlane
from resources.maintenance.children import Child
from resources.maintenance.intent import Intent
from resources.maintenance.models import Memory, Work
from resources.model import Json, Model
from resources.summary import Summary
from resources.versions import Version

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
