"""What a command adds to a plan for its reader: what only it may read, and what only it has the time to ask."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.discovery import is_released
from slipway_operator.activities.kubeadm.preflight import hops_of
from slipway_operator.activities.kubeadm.steps import RunPreflight
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import architecture_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.steps import ApiStep
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.helm_releases import with_helm_warnings
from slipway_operator.starter.views.plan import plan_lines
from slipway_operator.starter.views.verdict import Verdict
from slipway_operator.worker.cluster_lease import CLAIMS, standing_claims


@dataclass(frozen=True)
class Review:
    plan: Plan
    agent_image: str

    @property
    def blocks(self) -> bool:
        return bool(self.plan.blockers)

    def lines(self) -> list[str]:
        return plan_lines(self.plan, self.agent_image)

    def json(self) -> Json:
        extras = {"verdict": Verdict.of(self.plan).model_dump(mode="json"), "agentImage": self.agent_image}
        return {"id": self.plan.id, **extras, **self.plan.model_dump(mode="json")}


async def review(context: Context, plan: Plan) -> Review:
    return Review(await with_helm_warnings(context, plan), await agent_image(context) if plan.agent_nodes else "")


async def agent_image(context: Context) -> str:
    """A standing worker has settings of its own, which its claim tells."""
    with suppress(KubeError):  # Whoever only reviews a plan may not be allowed to look.
        for claim in standing_claims(await context.kube.read(CLAIMS) or {}):
            return claim.agent_image or context.agents.pulled
    return context.agents.pulled


def preflight_of(plan: Plan) -> Preflight | None:
    """An upgrade's first preflight, which names every release and where it comes from."""
    steps = (step for stage in plan.stages for step in stage.steps if isinstance(step, ApiStep))
    first = next((step for step in steps if step.name == RunPreflight.name), None)
    return RunPreflight.model_validate(first.arguments).action if first else None


async def missing_releases(context: Context, plan: Plan) -> list[str]:
    """Those that the mirror says it lacks. Where only the nodes can reach it, preflight is the first to know."""
    if not ((source := preflight_of(plan)) and source.release_url) or source.package_repository:
        return []
    node = await context.kube.get(NODE, plan.stages[0].nodes[0])
    architecture = architecture_of(node or {})
    hops = hops_of(plan)
    found = await asyncio.gather(
        *(is_released(source.release_url, source.release_ca, hop, architecture) for hop in hops)
    )
    return [
        f"{hop} cannot be had, since {source.release_url} has no such release. Check the version, or mirror it."
        for hop, exists in zip(hops, found, strict=True)
        if exists is False
    ]
