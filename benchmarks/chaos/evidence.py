"""What happened in one cluster during a round, by the lab's ledger, timeline and audit log, and the person's notes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import dropwhile
from math import inf
from typing import NamedTuple

from slipway_operator.activities.kubeadm.actions import SwitchControlPlane
from slipway_operator.activities.reconfigure.actions import ApplyConfiguration
from slipway_operator.core.packages import InstallPackages, RestoreRuntime
from slipway_operator.lab.records import Moment, Run, has_words

GRACE = 2.0
"""Seconds that may pass between a check and the act that it guards. What others do meanwhile cannot be known."""
STOPS = ("cancelled", "deleted")
HOOK = "hook-"
"""How the first argument of each `echo` in a round's hooks begins."""
PREPARING = "preparing"
"""The detail of a lock that is taken outside the window."""
INSTALL, DOWNLOAD = "apt-get install --yes", "apt-get download"
_CHANGES = (ApplyConfiguration.name, SwitchControlPlane.name)
REVERSIBLE = (InstallPackages.name, RestoreRuntime.name, *_CHANGES)
"""The actions in which an agent puts back what does not start."""
_DISRUPTIVE = ("systemctl reboot", "restart kubelet", "upgrade apply", "upgrade node", INSTALL)
Facts = Mapping[str, str]


class Act(NamedTuple):
    time: float
    what: str
    node: str = ""
    owner: str = ""
    """The uid of the resource that it is for. A note without one is about every resource."""
    detail: str = ""


class Spell(NamedTuple):
    """A time during which a part of a node was down."""

    node: str
    part: str
    cause: str
    start: float
    end: float = inf


class Sight(NamedTuple):
    """What a node's files and packages were when the round `began` or `ended`, or when the node had `failed`."""

    time: float
    when: str
    node: str
    facts: Facts


class Hold(NamedTuple):
    """A time during which a resource had a node's lock."""

    node: str
    owner: str
    start: float
    end: float = inf
    preparing: bool = False

    def covers(self, act: Act) -> bool:
        return (act.node, act.owner) == (self.node, self.owner) and self.start <= act.time < self.end


@dataclass(frozen=True)
class Evidence:
    runs: Sequence[Run] = ()
    """Without the probes."""
    downloads: Sequence[Run] = ()
    sights: Sequence[Sight] = ()
    moments: Sequence[Moment] = ()
    spells: Sequence[Spell] = ()
    slipway: Sequence[Act] = ()
    """Its requests, as `acts_in` reads them."""
    person: Sequence[Act] = ()
    """What the person did and saw."""
    undone: Sequence[str] = ()
    """What the nodes still lacked when a resource claimed success."""
    control_planes: Sequence[str] = ()
    is_rollout: bool = True
    """Otherwise another controller cordons and reboots, and Slipway only asks it to."""
    has_agents: bool = True
    names: Mapping[str, str] = field(default_factory=dict)
    """Of the resources, by uid."""
    earlier: "Evidence | None" = None
    """In a fleet: that of the cluster which gets the change, and soaks it, before this one."""

    def requests(self, *whats: str, node: str | None = None, owner: str = "") -> list[Act]:
        return self._among(self.slipway, whats, node, owner)

    def notes(self, *whats: str, node: str | None = None, owner: str = "") -> list[Act]:
        """What is asked of a policy or a fleet is asked of the rollouts that it makes, too."""
        return self._among(self.person, whats, node, owner)

    def first_note(self, *whats: str, owner: str = "") -> float:
        return min((act.time for act in self.notes(*whats, owner=owner)), default=inf)

    def _among(self, acts: Sequence[Act], whats: Sequence[str], node: str | None, owner: str) -> list[Act]:
        owners = ("", owner, self.parents.get(owner))
        return [
            act for act in acts if act.what in whats and node in (None, act.node) and (not owner or act.owner in owners)
        ]

    def facts(self, when: str) -> dict[str, Facts]:
        return {sight.node: sight.facts for sight in self.sights if sight.when == when}

    @property
    def has_succeeded(self) -> bool:
        """Of a round with one resource: with nothing left out."""
        return bool(self.notes("saw it all done"))

    @cached_property
    def parents(self) -> dict[str, str]:
        """The policy or fleet of each rollout that one has made."""
        return {act.owner: act.detail for act in self.slipway if act.what == "create"}

    @cached_property
    def holds(self) -> list[Hold]:
        holds: list[Hold] = []
        for lock in self.requests("lock"):
            if not any(hold.covers(lock) for hold in holds):
                unlocks = (act.time for act in self.requests("unlock", node=lock.node) if act.time > lock.time)
                holds.append(
                    Hold(lock.node, lock.owner, lock.time, min(unlocks, default=inf), lock.detail == PREPARING)
                )
        return holds

    @cached_property
    def preparations(self) -> list[Act]:
        """The locks under which a node was made ready for its place in the window."""

        def is_ahead(hold: Hold) -> bool:
            later = [each for each in self.holds if each[:2] == hold[:2] and each.start > hold.start]
            return hold.preparing and not (later and later[0].preparing)

        return [Act(hold.start, "preparation", hold.node, hold.owner) for hold in self.holds if is_ahead(hold)]

    def hold_of(self, act: Act) -> Hold | None:
        return next((hold for hold in self.holds if hold.covers(act)), None)

    def order_of(self, run: Run) -> Act:
        """Slipway's last chance to hold a command back is when it writes the task, or EKS Anywhere's upgrader pod."""
        return self.task_of(run)._replace(what=f"`{run.command}`", node=run.node, detail="")

    def is_putting_back(self, run: Run) -> bool:
        return self.task_of(run).detail == RestoreRuntime.name

    def task_of(self, run: Run) -> Act:
        before = [
            act for act in self.requests("task", "look", "claim", "report", node=run.node) if act.time <= run.start
        ]
        tasks = [act for act in before if act.what in ("task", "look")]
        # A node runs one task at a time, and beside it only those that look. Several may have been asked for by then.
        latest = {act[3:]: act for act in sorted(before) if act.what in ("claim", "report")}
        turn = max((act for act in latest.values() if act.what == "claim"), default=None)
        claimed = [act for act in tasks if turn and act[3:] == turn[3:]]
        alike = [act for act in tasks if act.detail == run.command]
        candidates = [act for act in alike if act in claimed] or alike or claimed or tasks
        return max(candidates, default=Act(run.start, "task"))

    @cached_property
    def orders(self) -> list[tuple[Run, Act]]:
        return [(run, self.order_of(run)) for run in self.runs]

    @cached_property
    def disruptions(self) -> list[tuple[Run, Act]]:
        disruptive = _DISRUPTIVE if self.is_rollout else ()
        found = [(run, order) for run, order in self.orders if any(has_words(run.argv, each) for each in disruptive)]
        return [(run, order) for run, order in found if not self.is_putting_back(run)]

    @cached_property
    def disturbances(self) -> list[Act]:
        """Each cordon, disruptive command and change of configuration, at the time that it was decided."""
        changes = [act._replace(what=act.detail) for act in self.requests("task") if act.detail in _CHANGES]
        return sorted([*self.requests("cordon"), *changes, *(order for _, order in self.disruptions)])

    @cached_property
    def visits(self) -> list[tuple[Hold, Act]]:
        """Each hold during which the node was disturbed, with the first disturbance."""
        firsts = ((hold, next(filter(hold.covers, self.disturbances), None)) for hold in self.holds)
        return [(hold, first) for hold, first in firsts if first]

    def is_cordoned(self, node: str, at: float) -> bool:
        before = [act for act in self.requests("cordon", "uncordon", node=node) if act.time <= at]
        return bool(before) and max(before).what == "cordon"

    def spans(self, begins: str, ends: str, owner: str = "") -> list[tuple[Act, float]]:
        """Each note of the first kind, with the time of the next one of the second about the same thing."""
        closing = self.notes(ends)
        return [
            (note, min((act.time for act in closing if act[2:4] == note[2:4] and act.time > note.time), default=inf))
            for note in self.notes(begins, owner=owner)
        ]

    def name(self, owner: str) -> str:
        return self.names.get(owner, owner or "it")

    def story(self) -> str:
        """All of it in order, for whoever must find out why a round broke."""

        def told(who: str, act: Act) -> Act:
            words = (act.owner and self.name(act.owner), " ".join(self.names.get(act.detail, act.detail).split())[:300])
            return Act(act.time, " | ".join(filter(None, (f"{who}: {act.what}", *words))), act.node)

        lines = [
            *(told("slipway", act) for act in self.slipway if act.what not in ("claim", "report")),
            *(told("person", act) for act in self.person),
            *(Act(run.start, f"began `{run.command}`", run.node) for run in self.runs),
            *(
                Act(run.end, f"`{run.command}` exited {run.exit}", run.node)
                for run in self.runs
                if run.end and run.exit
            ),
            *(Act(each.time, f"lab: {each.event} {each.name or each.version}", each.node) for each in self.moments),
        ]
        return "\n".join(f"{datetime.fromtimestamp(act.time):%X.%f} {act.node:9} {act.what}" for act in sorted(lines))


def is_hook(run: Run) -> bool:
    return run.command.startswith(f"echo {HOOK}")


def unwrapped(runs: Sequence[Run]) -> list[Run]:
    """The ledger has a program that `env` starts twice. Faults strike the outer run, so that one stands for both."""
    found: list[Run] = []
    for run in runs:
        if run.argv[0] == "env":
            found.append(replace(run, argv=list(dropwhile(lambda word: "=" in word, run.argv[1:]))))
        elif not any(
            outer.argv[0] == "env" and (outer.node, outer.argv[-len(run.argv) :]) == (run.node, run.argv)
            for outer in runs
            if outer.start <= run.start < (outer.end or inf)
        ):
            found.append(run)
    return found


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
