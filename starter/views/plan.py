"""A rollout's plan, and a FleetRollout's, as a person reviews them."""

from collections.abc import Iterator, Mapping, Sequence

from slipway_operator.activities.fleet import releases
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus, FleetStage
from slipway_operator.activities.fleet.plan import spec_of
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.activities.kubeadm.actions import KubeadmUpgrade
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.plan import DIFFERENCES, Outline, Plan, Wave
from slipway_operator.core.policy import Policy
from slipway_operator.core.schedule import WaveRef
from slipway_operator.core.steps import OnNode, Step
from slipway_operator.core.text import as_typed, count, format_duration
from slipway_operator.core.versions import Version
from slipway_operator.starter.views.text import table
from slipway_operator.starter.views.verdict import commands_of, verdict_lines

_MOST_NAMES = 12


def plan_lines(plan: Plan, agent_image: str = "") -> list[str]:
    nodes = {node for stage in plan.stages for node in stage.nodes}
    size = f"{count(len(nodes), 'node')} in {count(len(plan.stages), 'stage')}" if plan.stages else "nothing to do"
    lines = [f"{plan.owner}: {plan.goal}" + (" (dry run)" if plan.dry_run else ""), f"Plan {plan.id}: {size}."]
    lines += ["", *verdict_lines(plan)] if plan.stages else []
    outline = Outline.of(plan.but(dry_run=False))
    stages = {_heading(plan, index): _stage_lines(plan, outline, index) for index in outline.order()}
    sections = {
        "Policy": policy_lines(plan.policy),
        **plan.detail.get("notes", {}),
        "The agent's image, which runs as root on the nodes": [agent_image] if agent_image else [],
        **plan.detail.get(DIFFERENCES, {}),
    }
    notes = {f"{heading}:": section_lines({heading: entries})[2:] for heading, entries in sections.items() if entries}
    risks = [each for each in plan.warnings if each not in plan.blockers]
    return [*lines, *_folded(stages | notes), *section_lines({"Warnings": risks, "Blockers": plan.blockers})]


def _heading(plan: Plan, index: int) -> str:
    stage = plan.stage(index)
    return stage.name if stage.hook else f"{index + 1}. {stage.name}"


def _stage_lines(plan: Plan, outline: Outline, index: int) -> list[str]:
    stage = plan.stage(index)
    waves = [WaveRef(plan.owner, outline, index, number) for number in range(len(stage.waves))]
    lines = [f"   {at.wave.name} ({_pace(at, plan.policy)}): {_names(stage.waves[at.wave_index])}" for at in waves]
    looks_ahead = any(at.looks_ahead(plan.policy) and at.stage.needs_window for at in waves)
    for number, step in enumerate(stage.steps):
        note = " (ahead of the node's turn)" if looks_ahead and number < stage.ahead else ""
        lines += [f"     - {_title(step)}{note}", *(f"         {line}" for line in commands_of(step))]
    return lines


def _title(step: Step) -> str:
    """kubeadm's flags change what it does, so they are shown."""
    if not (isinstance(step, OnNode) and step.action == KubeadmUpgrade.name):
        return step.title
    return as_typed(["kubeadm", *KubeadmUpgrade.model_validate(step.arguments).argv("CONFIG", "PATCHES")[1:]])


def _folded(blocks: Mapping[str, list[str]]) -> Iterator[str]:
    """A block that repeats an earlier one, but for the release in its heading, shows only the lines that it adds."""
    shapes: dict[str, list[str]] = {}
    is_after_a_fold = False
    for heading, lines in blocks.items():
        release = Version.find(heading)
        shape = [line.replace(str(release), "") for line in lines]
        like = next((other for other, begins in shapes.items() if release and shape[: len(begins)] == begins), "")
        yield from [] if is_after_a_fold and like else [""]
        if is_after_a_fold := bool(like):
            number, dot, _ = like.partition(". ")
            added = lines[len(shapes[like]) :]
            same = f"{heading}: as {number}" if dot else f"{heading} as for {Version.find(like)}"
            yield from (same + ", and then" * bool(added), *added)
        else:
            shapes |= {heading: shape} if release else {}
            yield from (heading, *lines)


def section_lines(sections: Mapping[str, list[str]]) -> list[str]:
    lines = []
    for heading, entries in sections.items():
        if entries:
            lines += ["", f"{heading}:", *(f"  {line}" for entry in entries for line in entry.splitlines())]
    return lines


def policy_lines(policy: Policy) -> list[str]:
    """Each option that differs from its default."""

    def spell(value: object) -> str:
        if isinstance(value, list):
            return "; ".join(value)
        return str(value).lower() if isinstance(value, bool) else str(value)

    chosen = policy.model_dump(mode="json", by_alias=False, exclude_defaults=True)
    lines = [f"{name.replace('_', '-')}: {spell(value)}" for name, value in chosen.items()]
    return lines or ["the defaults: one node at a time, and the first failure stops it"]


def _pace(at: WaveRef, policy: Policy) -> str:
    if at.wave.size == 1:
        return "1 node"
    width = at.width(policy)
    pace = "side by side" if at.stage.non_disruptive else "one at a time" if width == 1 else f"up to {width} at a time"
    widens = at.looks_ahead(policy) and not at.stage.needs_window
    return f"{count(at.wave.size, 'node')}, {pace}" + (" at first, and more as they succeed" if widens else "")


def _names(wave: Wave) -> str:
    """The wave's first nodes, in the plan's order. Pods and budgets may change the order of drains."""
    rest = len(wave.nodes) - _MOST_NAMES
    return ", ".join(wave.nodes[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def outline_lines(fleet: Json, clusters: Sequence[tuple[ClusterStatus, str]]) -> list[str]:
    """`clusters` pairs each cluster with a one-line summary of its plan."""
    spec = spec_of(fleet)
    size = f"{count(len(clusters), 'cluster')} in {count(len(spec.stages), 'stage')}"
    lines = [f"{Ref.to(FLEET_ROLLOUT, fleet)}: {size}. Each is planned and checked before the first changes."]
    for number, stage in enumerate(spec.stages, 1):
        lines += ["", f"{number}. {stage.name} ({_fleet_pace(stage)})"]
        lines += [
            f"   {row}" for row in table([(each.name, plan) for each, plan in clusters if each.stage == stage.name])
        ]
    return lines


def _fleet_pace(stage: FleetStage) -> str:
    parts = ["after an approval"] if stage.approval else []
    parts.append("one at a time" if stage.max_concurrent == 1 else f"up to {stage.max_concurrent} at a time")
    parts += [f"a failure budget of {stage.failure_budget}"] if stage.failure_budget else []
    parts += [f"then a soak of {format_duration(stage.soak)}"] if stage.soak else []
    return ", ".join(parts)


def checked_lines(fleet: Json) -> list[str]:
    """The plan of a FleetRollout that has begun, as its checks found it."""
    clusters = Promotion.of(fleet).status.clusters
    if not clusters:
        return []
    warnings = [f"  {each.name}: {warning}" for each in clusters for warning in each.warnings]
    lines = outline_lines(fleet, [(each, each.plan or "not checked") for each in clusters])
    lines[1:1] = releases.in_words(Promotion.of(fleet).status.releases)
    return [*lines, *(["", "Warnings:", *warnings] if warnings else [])]
