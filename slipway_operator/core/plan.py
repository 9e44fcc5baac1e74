"""A plan: stages that run in order, each a list of steps for waves of nodes. Workflows carry only its outline."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from functools import cached_property
from itertools import groupby
from typing import Annotated, Literal, Self

from slipway_operator.core.commands import OnceHook, hook_steps, nodes_for
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.health_checks import PlannedCheck
from slipway_operator.core.kinds import ClusterRef, Ref
from slipway_operator.core.model import Field, Json, Model, stored_as
from slipway_operator.core.nodes import is_control_plane
from slipway_operator.core.objects import digest, labels_of, name_of
from slipway_operator.core.policy import Policy, share
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.steps import ApiStep, AwaitHealthChecks, Drain, HealthGate, KeepPods, OnNode, Step
from slipway_operator.core.text import Duration, some

MOST_NODES = 10_000
MOST_WAVES = 300
MOST_STEPS = 100
CONTROL_PLANES = "control-planes"
CANARY = "canary"
DIFFERENCES = "differences"
"""The key of a plan's detail that holds, by heading, the lines that a command shows even when it shows no plan."""
PER_STEP = "commands"
"""The key of a stage's detail under which an API may keep a list with one entry for each step."""


class PlannedNode(Model):
    uid: str
    control_plane: bool = False
    detail: Json = {}
    """For the API's own use, such as the node's Machine."""

    @classmethod
    def of(cls, node: Json, **detail: object) -> Self:
        return cls(uid=node["metadata"]["uid"], control_plane=is_control_plane(node), detail=detail)


class Wave(Model):
    """Nodes that may be worked on side by side. A wave ends before the next begins."""

    name: str
    nodes: list[str]
    serial: bool = False
    """One node at a time, and any failure stops it."""


class HookSide(Model):
    """Marks the stage that is the `before` or the `after` of a hook that runs once."""

    name: str
    side: Literal["before", "after"]
    beside: int
    """The API's stage that it comes before or after. Its approval and its counts are that stage's."""


class Trial(Model):
    """Marks a stage that puts the control planes on trial. It ends with the commit."""

    release: str
    length: Duration = timedelta()
    """After this much healthy time it commits by itself. Zero leaves that to a person."""


class Stage(Model):
    name: str
    steps: list[Step]
    waves: list[Wave]
    non_disruptive: Annotated[bool, stored_as("harmless")] = False
    """Its steps cannot disturb a node, so it takes no lock, asks no approval and runs on many nodes at once."""
    preparing: int = 0
    """How many of its opening steps leave the node in full service, so that they need no place in the window."""
    cluster_wide: bool = False
    """It changes objects of the cluster, and not its one node, so no hook runs around it."""
    detail: Json = {}
    hook: HookSide | None = None
    trial: Trial | None = None

    @property
    def nodes(self) -> list[str]:
        return [node for wave in self.waves for node in wave.nodes]

    @property
    def ahead(self) -> int:
        """How many steps a node may take with no place in the window. That is all, if the rest only judge it."""
        only_judged = all(isinstance(step, HealthGate | AwaitHealthChecks) for step in self.steps[self.preparing :])
        return len(self.steps) if self.preparing and only_judged else self.preparing

    @property
    def drains(self) -> bool:
        return any(step.cordons for step in self.steps)

    @property
    def drain_count(self) -> int:
        return sum(bool(step.cordons) for step in self.steps)

    @property
    def ends_cordoned(self) -> bool | None:
        """None when it neither drains nor uncordons."""
        return next((step.cordons for step in reversed(self.steps) if step.cordons is not None), None)

    @property
    def leaves_drained(self) -> bool:
        return bool(self.ends_cordoned)

    def decisive_step(self, skipped: Collection[int] = ()) -> int:
        """The command from which on a node counts as changed: its first in the drain, or else the stage's last.

        Hooks do not count, and nor do the steps that the node has passed over.
        """
        commands = [index for index, step in enumerate(self.steps) if isinstance(step, OnNode) and not step.hook]
        drain = next((index for index, step in enumerate(self.steps) if isinstance(step, Drain | KeepPods)), None)
        in_drain = (index for index in commands if drain is not None and index > drain and index not in skipped)
        return next(in_drain, commands[-1] if commands else len(self.steps) - 1)

    def inserting(self, index: int, steps: Sequence[Step]) -> Self:
        """In the API's own list, the new steps count as part of the one that they stand next to.

        They may take the node out of service, as a hook does, so its preparation ends before them.
        """
        detail = dict(self.detail)
        if entries := detail.get(PER_STEP):
            neighbour = entries[min(index, len(entries) - 1)]
            detail[PER_STEP] = [*entries[:index], *[neighbour] * len(steps), *entries[index:]]
        preparing = min(self.preparing, index) if steps else self.preparing
        return self.but(steps=[*self.steps[:index], *steps, *self.steps[index:]], preparing=preparing, detail=detail)


class Blueprint(Model):
    """What an API's planner decides."""

    goal: str
    """One line, such as "Upgrade to v1.34.3"."""
    nodes: dict[str, PlannedNode]
    stages: list[Stage]
    cluster: ClusterRef | None = None
    dry_run: bool = False
    literal: bool = False
    """A person listed its steps, so a drain among them runs even on a cluster's only node."""
    warnings: list[str] = []
    blockers: list[str] = []
    """Those of the warnings that will stop it, unless someone acts first."""
    detail: Json = {}

    def warned(self, warnings: Sequence[str] = (), *, blockers: Sequence[str] = ()) -> Self:
        return self.but(warnings=[*blockers, *self.warnings, *warnings], blockers=[*blockers, *self.blockers])


class Forecast(Model):
    """What the plan's drains meet, as the cluster stood when it was made."""

    drains: int
    nodes: int
    pods: int
    moves: int
    """Each pod once for each drain of its node. One that lands on a node still to come moves again."""
    blocking: list[str] = []
    jobs: list[str] = []
    endless: list[str] = []
    """The drains that a budget will stop for good, since replacements have nowhere to run."""


class Plan(Blueprint):
    owner: Ref
    signature: str
    """Of the planned fields. When the resource's differs, it has been edited since."""
    policy: Policy
    """As it stood when planned. It stands in while the resource's own is invalid."""
    once: list[OnceHook] = []
    format: int = 1
    """From 2 on, the tokens of its approvals are tied to the resource's uid."""
    health_checks: list[PlannedCheck] = []
    forecast: Forecast | None = None
    sha256: str = Field(default="", exclude=True)
    """Of its stored text, once it is frozen."""

    @property
    def id(self) -> str:
        """Approvals name this, so they hold only for the plan that was reviewed."""
        added = [each.wire() for each in (*self.once, *self.health_checks)]
        return digest([self.signature, [stage.wire() for stage in self.stages], *added], 8)

    @property
    def hook_stages(self) -> list[Stage]:
        """In their order. Hooks nest, so the first `before` has the last `after`."""

        def stage(hook: OnceHook, side: Literal["before", "after"], beside: int, steps: list[Step]) -> Stage:
            return Stage(
                name=f"hook-{hook.name}-{side}",
                steps=steps,
                waves=[Wave(name="once", nodes=[hook.node], serial=True)],
                non_disruptive=True,
                hook=HookSide(name=hook.name, side=side, beside=beside),
            )

        befores = [stage(h, "before", h.stage, hook_steps(h.name, h.before, undo=h.undo)) for h in self.once]
        afters = [stage(h, "after", len(self.stages) - 1, hook_steps(h.name, h.after)) for h in reversed(self.once)]
        return [each for each in (*befores, *afters) if each.steps]

    def stage(self, index: int) -> Stage:
        """The hooks' stages are numbered after the API's, whose numbers are on records and in upstream's names."""
        return self.stages[index] if index < len(self.stages) else self.hook_stages[index - len(self.stages)]

    @cached_property
    def agent_nodes(self) -> frozenset[str]:
        busy = (
            nodes_for(step, stage.nodes) for stage in self.stages for step in stage.steps if isinstance(step, OnNode)
        )
        asked = (stage.nodes for stage in self.stages for s in stage.steps if isinstance(s, ApiStep) and s.asks_agent)
        hosts = [
            hook.node for hook in self.once if not all(each.job for each in (*hook.before, *hook.after, *hook.undo))
        ]
        return frozenset(() if self.dry_run else (node for nodes in (hosts, *busy, *asked) for node in nodes))

    def taints(self, stage: Stage) -> bool:
        """Whether the stage's nodes that are still to come get the soft taint. A stage of one node needs none."""
        return (
            self.policy.soft_taint and stage.drains and not self.dry_run and (len(stage.nodes) > 1 or self.format == 1)
        )

    def left_cordoned(self) -> set[str]:
        """Nodes that the plan drains and, on purpose, never uncordons."""
        nodes: set[str] = set()
        for stage in self.stages:
            if stage.ends_cordoned is not None:
                nodes = nodes | set(stage.nodes) if stage.leaves_drained else nodes - set(stage.nodes)
        return nodes

    def check_limits(self) -> None:
        sizes = (
            (len(self.nodes), MOST_NODES, "nodes", "Split it with exclude-selector."),
            (sum(len(stage.waves) for stage in self.stages), MOST_WAVES, "waves", "Check zone-label, or split it."),
            (max((len(stage.steps) for stage in self.stages), default=0), MOST_STEPS, "steps in a stage", "Split it."),
        )
        for size, most, what, fix in sizes:
            if size > most:
                raise BadInput(f"This plan has {size} {what}, and the limit is {most}. {fix}")


def without_excluded(nodes: Sequence[Json], policy: Policy) -> list[Json]:
    """Call it once with every candidate, since it also refuses a name that matches none of them."""
    names = {name_of(node) for node in nodes}
    for option, listed in (("exclude", policy.exclude), ("canary-nodes", policy.canary_nodes)):
        if unknown := set(listed) - names:
            hint = did_you_mean(min(unknown), names)
            raise BadInput(f"{option}: {some(unknown)} is not among this rollout's nodes.{hint}")
    selector = LabelSelector.parse(policy.exclude_selector)
    return [
        node
        for node in nodes
        if name_of(node) not in policy.exclude and not (policy.exclude_selector and selector.matches(labels_of(node)))
    ]


def arrange(nodes: Sequence[Json], policy: Policy) -> list[Wave]:
    """Control planes, then canaries, then the rest, by zone if asked. Within a wave the given order is kept."""
    control_planes = [name_of(node) for node in nodes if is_control_plane(node)]
    workers = [node for node in nodes if not is_control_plane(node)]

    def zone(node: Json) -> str:
        return labels_of(node).get(policy.zone_label, "none") if policy.one_zone_at_a_time else ""

    workers.sort(key=zone)
    wanted = max(share(policy.canary, len(workers)), policy.canary not in (0, "0%"))
    chosen = set(policy.canary_nodes) or {name_of(node) for node in workers[:wanted]}
    canaries = [node for node in workers if name_of(node) in chosen]
    waves = [
        Wave(name=CONTROL_PLANES, nodes=control_planes, serial=True),
        Wave(name=CANARY, nodes=[name_of(node) for node in canaries], serial=True),
    ]
    for name, members in groupby((node for node in workers if name_of(node) not in chosen), key=zone):
        waves.append(Wave(name=f"zone-{name}" if name else "workers", nodes=[name_of(node) for node in members]))
    return [wave for wave in waves if wave.nodes]


class StepOutline(Model):
    type: str
    title: str


class WaveOutline(Model):
    name: str
    size: int
    serial: bool = False


class StageOutline(Model):
    name: str
    steps: list[StepOutline]
    waves: list[WaveOutline]
    non_disruptive: bool = False
    ahead: int = 0
    taints: bool = False
    by_workloads: bool = False
    """It drains, so pods and budgets decide the order of its nodes."""
    hook: HookSide | None = None
    is_trial: bool = False

    @property
    def size(self) -> int:
        return sum(wave.size for wave in self.waves)

    @property
    def needs_window(self) -> bool:
        return not (self.non_disruptive or 0 < self.ahead == len(self.steps))


class Outline(Model):
    id: str = ""
    goal: str = ""
    stages: list[StageOutline] = []
    hook_stages: list[StageOutline] = []
    cluster: ClusterRef | None = None
    dry_run: bool = False
    agents: bool = False
    nodes: int = 0
    format: int = 1

    @classmethod
    def of(cls, plan: Plan) -> Self:
        def outline(stage: Stage) -> StageOutline:
            return StageOutline(
                name=stage.name,
                steps=[StepOutline(type=step.type, title=step.title) for step in stage.steps],
                waves=[WaveOutline(name=w.name, size=len(w.nodes), serial=w.serial) for w in stage.waves],
                non_disruptive=stage.non_disruptive,
                ahead=0 if plan.dry_run else stage.ahead,
                taints=plan.taints(stage),
                by_workloads=stage.drains and not plan.dry_run,
                hook=stage.hook,
                is_trial=bool(stage.trial),
            )

        return cls(
            id=plan.id,
            goal=plan.goal,
            stages=list(map(outline, plan.stages)),
            hook_stages=[] if plan.dry_run else list(map(outline, plan.hook_stages)),
            cluster=plan.cluster,
            dry_run=plan.dry_run,
            agents=bool(plan.agent_nodes),
            nodes=len({node for stage in plan.stages for node in stage.nodes}),
            format=plan.format,
        )

    @property
    def size(self) -> int:
        return sum(stage.size for stage in self.stages)

    def stage(self, index: int) -> StageOutline:
        return [*self.stages, *self.hook_stages][index]

    def order(self, begun: int | None = None) -> list[int]:
        """The stages still to run, by their numbers in the plan. `begun` is the last of the API's that has begun."""
        hooks = {len(self.stages) + index: stage.hook for index, stage in enumerate(self.hook_stages) if stage.hook}
        order = []
        for index in range(begun or 0, len(self.stages)):
            beside = {number: hook.side for number, hook in hooks.items() if hook.beside == index}
            order += [number for number, side in beside.items() if side == "before" and index != begun]
            order += [index, *(number for number, side in beside.items() if side == "after")]
        return order
