"""A plan as a person reviews it, and as JSON."""

from collections.abc import Sequence

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.rollout.engine import read_plan
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.plan import Outline, Plan, Stage, Wave
from slipway_operator.core.policy import WIDEST, Policy
from slipway_operator.core.text import count
from slipway_operator.starter.flags import Format
from slipway_operator.starter.helm_releases import with_helm_warnings
from slipway_operator.starter.resources import Target
from slipway_operator.starter.views import fleet_view
from slipway_operator.starter.views.text import say, say_json

_MOST_NAMES = 12


async def show_frozen(target: Target, output: Format) -> None:
    if target.ref.kind == FLEET_ROLLOUT:
        fleet_view.show_checked(target.obj, as_json=output == Format.JSON)
    else:
        show([(target.ref, await with_helm_warnings(target.context, await frozen_plan(target)))], output)


async def frozen_plan(target: Target) -> Plan:
    """With the pacing that the resource has now."""
    plan = await read_plan(target.context, target.ref)
    if not plan or not (driver := target.driver):
        raise BadInput(f"{target.ref} has no stored plan. See: slipway status {target.ref.argument}")
    options = driver.options(target.obj)
    pacing = {name: getattr(options, name) for name in Policy.model_fields.keys() - Policy.PLANNED}
    return plan.but(policy=plan.policy.but(**pacing))


def show(plans: Sequence[tuple[Ref, Plan | None]], output: Format) -> None:
    """A resource without a plan is of a kind that is not a rollout. JSON is one object, or a list of several."""
    if output == Format.JSON:
        found = [
            {"id": plan.id, **plan.model_dump(mode="json")} if plan else {"owner": ref.model_dump(mode="json")}
            for ref, plan in plans
        ]
        say_json(found[0] if len(found) == 1 else found)
    else:
        valid = "is valid. It is not a rollout over nodes, so it has no plan."
        say("\n\n".join("\n".join(plan_lines(plan)) if plan else f"{ref} {valid}" for ref, plan in plans))


def plan_lines(plan: Plan) -> list[str]:
    nodes = {node for stage in plan.stages for node in stage.nodes}
    lines = [f"{plan.owner}: {plan.goal}" + (" (dry run)" if plan.dry_run else "")]
    size = f"{count(len(nodes), 'node')} in {count(len(plan.stages), 'stage')}" if plan.stages else "nothing to do"
    lines.append(f"Plan {plan.id}: {size}.")
    if cost := plan.forecast:
        lines.append(
            f"{count(cost.drains, 'drain')} of {count(cost.nodes, 'node')}, "
            f"and about {count(cost.moves, 'move')} of {count(cost.pods, 'pod')}."
        )
    for index in Outline.of(plan.but(dry_run=False)).order():
        stage = plan.stage(index)
        lines += ["", stage.name if stage.hook else f"{index + 1}. {stage.name}"]
        lines += [f"   {wave.name} ({_pace(stage, wave, plan.policy)}): {_names(wave)}" for wave in stage.waves]
        lines += [f"     - {step.title}" for step in stage.steps]
    sections = {
        "Policy": policy_lines(plan.policy),
        **plan.detail.get("notes", {}),
        "Warnings": plan.warnings,
    }
    for heading, entries in sections.items():
        if entries:
            lines += ["", f"{heading}:", *(f"  {line}" for entry in entries for line in entry.splitlines())]
    return lines


def policy_lines(policy: Policy) -> list[str]:
    """Each option that differs from its default."""

    def spell(value: object) -> str:
        return (
            "; ".join(value)
            if isinstance(value, list)
            else str(value).lower()
            if isinstance(value, bool)
            else str(value)
        )

    chosen = policy.model_dump(mode="json", by_alias=False, exclude_defaults=True)
    lines = [f"{name.replace('_', '-')}: {spell(value)}" for name, value in chosen.items()]
    return lines or ["the defaults: one node at a time, and the first failure stops it"]


def _pace(stage: Stage, wave: Wave, policy: Policy) -> str:
    if len(wave.nodes) == 1:
        return "1 node"
    width = 1 if wave.serial else min(policy.limit(len(stage.nodes)) or 1, WIDEST)
    pace = "side by side" if stage.non_disruptive else "one at a time" if width == 1 else f"up to {width} at a time"
    return f"{count(len(wave.nodes), 'node')}, {pace}"


def _names(wave: Wave) -> str:
    """In the plan's order. Where workers are drained, their pods and budgets may change it."""
    rest = len(wave.nodes) - _MOST_NAMES
    return ", ".join(wave.nodes[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
