"""What happened while one resource existed, by the lab's ledger, timeline and audit log, and the operator's notes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import inf
from typing import NamedTuple

from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.records import Moment, Run, has_words

ELSEWHERE = "/another-cluster"
"""A path on the lab's API server that serves nothing. It stands for another cluster, whose requests are on record."""
NODE_LOCK = "slipway-node-"
_UPGRADER = "-node-upgrader"
_DISRUPTIVE = ("systemctl reboot", "restart kubelet", "upgrade apply", "upgrade node")


class Act(NamedTuple):
    time: float
    what: str
    node: str = ""


class Spell(NamedTuple):
    """A time during which a part of a node was down."""

    node: str
    part: str
    cause: str
    start: float
    end: float = inf


@dataclass(frozen=True)
class Evidence:
    runs: Sequence[Run] = ()
    """Without the probes."""
    moments: Sequence[Moment] = ()
    spells: Sequence[Spell] = ()
    slipway: Sequence[Act] = ()
    """Its requests, as `acts_in` reads them."""
    operator: Sequence[Act] = ()
    """What the operator did and saw."""
    undone: Sequence[str] = ()
    """What the nodes still lacked when the resource claimed success."""
    control_planes: Sequence[str] = ()
    is_rollout: bool = True
    """Otherwise another controller cordons and reboots, and Slipway only asks it to."""
    has_agents: bool = True

    def requests(self, *whats: str, node: str | None = None) -> list[Act]:
        return _among(self.slipway, whats, node)

    def notes(self, *whats: str, node: str | None = None) -> list[Act]:
        return _among(self.operator, whats, node)

    def first_note(self, *whats: str) -> float:
        return min((act.time for act in self.notes(*whats)), default=inf)

    def disruptive_runs(self) -> list[Run]:
        return [run for run in self.runs if self.is_rollout and any(has_words(run.argv, each) for each in _DISRUPTIVE)]

    def ordered_at(self, run: Run) -> float:
        """Slipway's last chance to hold a command back is when it writes the task, or EKS Anywhere's upgrader pod."""
        return max(
            (act.time for act in self.requests("task", node=run.node) if act.time <= run.start), default=run.start
        )

    def disturbances(self) -> list[Act]:
        """Each cordon and each disruptive command, at the time that it was decided."""
        commands = [Act(self.ordered_at(run), f"`{run.command}`", run.node) for run in self.disruptive_runs()]
        return sorted([*self.requests("cordon"), *commands])

    def story(self) -> str:
        """All of it in order, for whoever must find out why a round broke."""
        lines = [
            *(Act(act.time, f"slipway: {act.what}", act.node) for act in self.slipway),
            *(Act(act.time, f"operator: {act.what}", act.node) for act in self.operator),
            *(Act(run.start, f"began `{run.command}`", run.node) for run in self.runs),
            *(Act(run.end, f"`{run.command}` exited {run.exit}", run.node) for run in self.runs if run.end),
            *(Act(each.time, f"lab: {each.event} {each.name}", each.node) for each in self.moments),
        ]
        return "\n".join(f"{datetime.fromtimestamp(at):%X.%f} {node:9} {what}" for at, what, node in sorted(lines))


def _among(acts: Sequence[Act], whats: Sequence[str], node: str | None) -> list[Act]:
    return [act for act in acts if act.what in whats and node in (None, act.node)]


def spells_in(moments: Sequence[Moment]) -> list[Spell]:
    spells: list[Spell] = []
    for moment in moments:
        key = moment.node, moment.name, moment.cause
        if moment.event == "down":
            spells.append(Spell(*key, moment.time))
        elif moment.event == "up":
            index = next(index for index, spell in enumerate(spells) if spell[:3] == key and spell.end == inf)
            spells[index] = spells[index]._replace(end=moment.time)
    return spells


def acts_in(audit: Sequence[Json]) -> Iterator[Act]:
    for entry in audit:
        if found := _act_of(entry):
            yield Act(datetime.fromisoformat(entry["requestReceivedTimestamp"]).timestamp(), *found)


def _act_of(entry: Json) -> tuple[str, str] | None:
    code, target = dig(entry, "responseStatus", "code", default=0), entry.get("objectRef", {})
    if entry["requestURI"].startswith(ELSEWHERE):
        return "request elsewhere", ""
    if code == 413 or "Too long" in dig(entry, "responseStatus", "message", default=""):
        return "oversized write", ""
    # A write whose client went away may have taken effect. That counts only in Slipway's favour.
    done, perhaps = code < 300, code < 300 or code == 504
    name, spec = target.get("name", ""), dig(entry, "requestObject", "spec", default={})
    match entry["verb"], target.get("resource"), target.get("subresource"):
        case "patch", "nodes", None if perhaps and spec.get("unschedulable"):
            return "cordon", name
        case "patch", "nodes", None if done and "unschedulable" in spec:
            return "uncordon", name
        case "create", "leases", None if perhaps and name.startswith(NODE_LOCK):
            return "lock", name.removeprefix(NODE_LOCK)
        case "delete", "leases", None if done and name.startswith(NODE_LOCK):
            return "unlock", name.removeprefix(NODE_LOCK)
        case "create", "nodetasks", None if done and spec["action"] != "check-idle":
            return "task", spec["nodeName"]
        case "create", "pods", None if done and name.endswith(_UPGRADER):
            return "task", name.removesuffix(_UPGRADER)
        case "create", "pods", "eviction" if done:
            return "eviction", ""
        case "delete", "pods", None if done and target["namespace"] == "default":
            return "pod deleted", ""
    return None
