"""Assembles the Temporal workers from the registry. Replay uses the same workflows and the same sandbox."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from slipway_operator.activities.api import Api, Served
from slipway_operator.activities.context import Context
from slipway_operator.activities.interceptor import ActivityCare
from slipway_operator.activities.notifications import NotificationActivities
from slipway_operator.activities.requests import RequestActivities
from slipway_operator.activities.rollout.engine import Engine
from slipway_operator.activities.rollout.finish import EndActivities
from slipway_operator.activities.rollout.node.lifecycle import NodeActivities
from slipway_operator.activities.rollout.node.steps import StepActivities
from slipway_operator.activities.rollout.node_selection import ChoiceActivities
from slipway_operator.activities.rollout.plan.freeze import PlanActivities
from slipway_operator.activities.rollout.stage import WaveActivities
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.activities.rollout.visit.models import VisitOptions
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.objects import annotate
from slipway_operator.core.policy import ControlAnnotations, Options
from slipway_operator.core.status import PREFIX
from slipway_operator.worker.registry import served_by, workflows_of
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.signing.gate import Gate

MAIN_QUEUE = "main"
# Activities are coroutines, and most of them wait on a shared watch. A slot costs nothing, and a full pool starves.
_ACTIVITY_SLOTS = 20_000
_ROLLOUT_ACTIVITIES = (
    PlanActivities,
    WaveActivities,
    ChoiceActivities,
    NodeActivities,
    StepActivities,
    StatusActivities,
    EndActivities,
)


def sandbox() -> SandboxedWorkflowRunner:
    """Workflow code runs inside it. Models and activities pass through, since importing them anew costs too much."""
    restrictions = SandboxRestrictions.default.with_passthrough_modules(
        "slipway_operator.activities", "slipway_operator.core"
    )
    return SandboxedWorkflowRunner(restrictions=restrictions)


def build_workers(
    client: Client, context: Context, apis: Sequence[Api], settings: Settings, *, identity: str, gate: Gate
) -> list[Worker]:
    extra = {name: build for api in apis for name, build in api.queues.items()}
    if unknown := set(settings.queues) - {MAIN_QUEUE, *extra}:
        raise BadInput(f"--queues: unknown queue {min(unknown)}. Choose from {', '.join([MAIN_QUEUE, *extra])}.")
    shared: dict[str, Any] = {
        "identity": identity,
        "interceptors": [ActivityCare(context.kube)],
        "max_concurrent_activities": _ACTIVITY_SLOTS,
        "max_heartbeat_throttle_interval": timedelta(seconds=2),
        "graceful_shutdown_timeout": timedelta(seconds=3),
    }
    workers = [
        Worker(client, task_queue=f"{settings.task_queue}-{name}", activities=_methods(build(context)), **shared)
        for name, build in extra.items()
        if name in settings.queues
    ]
    if MAIN_QUEUE in settings.queues:
        served = served_by(apis)
        _check_default_options(served, settings.default_options)
        parents = {each.kind: each.parent for each in served if each.parent}
        engine = Engine(context, {each.kind: each.rollout(context) for each in served if each.rollout}, parents)
        holders = [
            RequestActivities(context, {each.kind: each.needs_work for each in served}),
            NotificationActivities(settings.webhooks),
            *(each(engine) for each in _ROLLOUT_ACTIVITIES),
            *(holder for api in apis for holder in api.activities(context)),
        ]
        main = Worker(
            client,
            task_queue=settings.task_queue,
            workflows=workflows_of(apis),
            activities=_methods(holders),
            workflow_runner=gate,
            max_cached_workflows=settings.workflow_cache,
            max_concurrent_workflow_tasks=max(2, min(50, settings.workflow_cache or 50)),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
            **shared,
        )
        workers.append(main)
    return workers


def _check_default_options(served: Sequence[Served], defaults: Mapping[str, str]) -> None:
    """A mistake would otherwise be written onto every resource."""
    models = [each.rollout.options_model for each in served if each.rollout]
    known = {name for model in models for name in model.names()} - ControlAnnotations.names()
    known -= VisitOptions.names() - Options.names()  # No resource may update or reboot nodes without saying so.
    try:
        for name in sorted(defaults.keys() - known):
            raise BadInput(f"{name}: no rollout takes such a default.{did_you_mean(name, known)}")
        for model in models:
            model.of(annotate({PREFIX + name: defaults[name] for name in defaults.keys() & model.names()}))
    except BadInput as error:
        raise BadInput(f"SLIPWAY_DEFAULT_OPTIONS: {error}") from None


def _methods(holders: Iterable[object]) -> list[Callable[..., Any]]:
    return [
        getattr(holder, name)
        for holder in holders
        for name, member in inspect.getmembers(type(holder))
        if hasattr(member, "__temporal_activity_definition")
    ]
