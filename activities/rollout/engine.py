"""What the rollout activities share: the drivers, the frozen plans, and each resource's controls."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from temporalio import activity

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.rollout.contract import AnyDriver
from slipway_operator.activities.rollout.health.health_checks import add_health_checks
from slipway_operator.activities.rollout.node.agents import Task
from slipway_operator.activities.rollout.plan.store import (
    DamagedPlan,
    pack,
    plan_ref,
    read_plan,
    sealed,
    sha256_of,
    store_plan,
)
from slipway_operator.activities.rollout.plan.warnings import add_hooks, foresee, read_trial_notice, spare_pods
from slipway_operator.core.controls import Controls, overrides_of
from slipway_operator.core.decisions import ANSWERS, log_of, new_log
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import add_finalizer, digest, full_name
from slipway_operator.core.plan import Plan
from slipway_operator.core.policy import window_state
from slipway_operator.core.status import Event, Phase, fingerprint, summary_of
from slipway_operator.kube import events
from slipway_operator.kube.waits import Subject

Key = TypeVar("Key")
Value = TypeVar("Value")
_CACHED_PLANS = 64
_TRIES_WHEN_STOPPED = 2


class Parent(NamedTuple):
    """What the engine asks of a kind that makes rollouts. Each function is given the resource that made one."""

    lets_child_go_on: Callable[[Context, Ref, Json, Json], Awaitable[bool]]
    """Whether that rollout may go on to change that Node."""
    wants_reboots: Callable[[Context, Ref], Awaitable[bool]]
    """Asked of a node that has been changed already, and so cannot be held."""


def keep(cache: dict[Key, Value], key: Key, value: Value, *, most: int = 128) -> Value:
    """Store a value in a small cache, which forgets its oldest entry."""
    if key not in cache and len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


def signature_of(driver: AnyDriver, owner: Json) -> str:
    return digest([driver.planned_fields(owner), driver.options(owner).planned()])


def is_edited(driver: AnyDriver, owner: Json, plan: Plan) -> bool:
    fields = driver.planned_fields(owner)
    options = driver.options(owner)
    if plan.format > 1 and plan.policy.soft_taint != options.soft_taint:
        return True
    return all(
        digest([fields, options.planned(also)]) != plan.signature for also in (frozenset(), options.ONCE_PLANNED)
    )


async def make_plan(driver: AnyDriver, kind: Kind, owner: Json) -> Plan:
    """Reads the cluster and changes nothing."""
    options = driver.options(owner)
    if owner["metadata"].get("uid"):
        await driver.admit(owner)
    blueprint = await driver.plan(owner)
    plan = Plan(
        **dict(blueprint),
        owner=Ref.to(kind, owner),
        signature=signature_of(driver, owner),
        policy=options.policy(),
        format=2,
    )
    if plan.stages:
        kube = (await driver.context.cluster(plan.cluster)).kube
        plan = await add_hooks(kube, await spare_pods(kube, plan))
        plan = await add_health_checks(kube, plan)
        plan = await foresee(kube, plan, driver.context.namespace)
    plan.check_limits()
    notice = "" if plan.cluster else await read_trial_notice(driver.kube)
    return plan.but(warnings=[notice, *plan.warnings]) if notice else plan


def _frozen_hash(owner: Json) -> str:
    return log.plan_sha256 if (log := log_of(owner)) else ""


def controls_mark(owner: Json) -> object:
    return fingerprint(owner), summary_of(owner).phase == Phase.FAILED


def controls_of(owner: Ref) -> Subject:
    """Wakes a wait when people ask for something else, but not at each status update."""
    return Subject(owner.kind, name=owner.name, mark=controls_mark)


class Engine:
    def __init__(self, context: Context, drivers: Mapping[Kind, AnyDriver], parents: Mapping[Kind, Parent]) -> None:
        self.parents = parents
        self.context = context
        self.kube = context.kube
        self._drivers = drivers
        self._plans: dict[str, Plan] = {}
        self._controls: dict[str, Controls] = {}
        self._owners: dict[str, tuple[Json, float]] = {}
        self.last_seen: dict[Ref, Json] = {}
        """The Nodes in hand, as they were last read or written. Only a conditional write may rely on one."""
        self.early_checks: dict[tuple[str, str], tuple[Task, datetime]] = {}
        """By resource uid and node: the task that its locking sent to its agent, for the drain to await."""

    def driver(self, owner: Ref) -> AnyDriver:
        return self._drivers[owner.kind]

    async def read_owner(self, ref: Ref, *, no_older_than: float = 0) -> Json | None:
        """An earlier read stands in if it is that recent, and the watch has seen nobody ask for anything else since."""
        owner, read_at = self._owners.get(ref.uid, (None, 0))
        if owner and time.monotonic() - read_at < no_older_than:
            marks = await self.context.home.waits.marks(controls_of(ref))
            if marks.get(full_name(owner)) == controls_mark(owner):
                return owner
        read_at = time.monotonic()
        if owner := await self.kube.read(ref):
            keep(self._owners, ref.uid, (owner, read_at))
        else:
            self._owners.pop(ref.uid, None)
        return owner

    async def plan(self, owner: Ref) -> Plan | None:
        with suppress(DamagedPlan):
            return await self._stored_plan(owner, has_begun=False)
        return None

    async def _stored_plan(self, owner: Ref, *, has_begun: bool) -> Plan | None:
        if owner.uid not in self._plans and (plan := await read_plan(self.context, owner, has_begun=has_begun)):
            keep(self._plans, owner.uid, plan, most=_CACHED_PLANS)
        return self._plans.get(owner.uid)

    async def plan_in_use(self, ref: Ref) -> Plan | None:
        """For a rollout that has begun. None means that it is ending anyway; any other loss is mended or raised."""
        is_readable = True
        try:
            if plan := await self._stored_plan(ref, has_begun=True):
                return plan
        except DamagedPlan:
            is_readable = False  # It may be a newer Slipway's, so it is not replaced.
        owner = await self.kube.read(ref)
        if owner is None or Controls.of(owner).stop or summary_of(owner).finished:
            return None
        with suppress(BadInput):
            draft = await make_plan(self.driver(ref), ref.kind, owner)
            log = log_of(owner)
            if is_readable and log and log.plan == draft.id:
                plan = await self.freeze(draft, owner)
                message = "Its plan was deleted or altered. Planning again gave the same steps for the same nodes."
                await events.record(self.kube, ref, Event(reason="PlanRestored", message=message, warning=True))
                return plan
        stored = plan_ref(self.context.namespace, ref)
        raise BadInput(
            f"Its plan, ConfigMap {stored.namespace}/{stored.name}, is lost or damaged, and cannot be made again.\n"
            "Its nodes stay as they are, and a half-done one stays cordoned. Restore the ConfigMap and retry.\n"
            f"Or check those nodes, and create a new resource after you have run: slipway cancel {ref.argument}"
        )

    async def gives_way(self, ref: Ref) -> bool:
        """Whether this activity keeps failing though the rollout is stopped. Cleaning up finds what it has begun."""
        return activity.info().attempt > _TRIES_WHEN_STOPPED and Controls.of(await self.kube.read(ref)).stop

    async def plan_to_work_by(self, ref: Ref) -> Plan | None:
        """For an activity that works in the nodes' cluster. None means that it is to return at once."""
        return None if await self.gives_way(ref) else await self.plan_in_use(ref)

    async def freeze(self, plan: Plan, owner: Json) -> Plan:
        """Claims the resource, which `owner` shows as it was when planned, and stores the plan."""
        stored = await asyncio.to_thread(pack, plan, self.context.namespace)
        plan = plan.but(sha256=sha256_of(stored))
        driver = self.driver(plan.owner)

        def claim(current: Json) -> Json:
            if _frozen_hash(current) not in (_frozen_hash(owner), plan.sha256):
                raise NotYet("another worker has just frozen its plan")
            log = log_of(current)
            if not log or log.plan != plan.id:
                log = new_log(current, plan.id, plan.policy).but(undo_sha256=log.undo_sha256 if log else [])
            marks = sealed(log, plan).patch()["metadata"]
            marks |= add_finalizer(current, driver.finalizer).get("metadata", {})
            return {"metadata": marks | ({"labels": labels} if (labels := driver.claim(current)) else {})}

        await self.kube.edit(plan.owner, claim, known=owner)
        await store_plan(self.context, stored)
        return keep(self._plans, plan.owner.uid, plan, most=_CACHED_PLANS)

    def controls(self, plan: Plan | None, owner: Json | None) -> Controls:
        """A mistyped option holds back new nodes, but it never disables cancel or stops a node halfway."""
        if plan is None:
            return Controls.of(owner)
        if owner is None:
            return Controls.of(None).but(policy=plan.policy)
        request = fingerprint(owner)
        try:
            controls = self._controls.get(request) or keep(self._controls, request, self._with_options(plan, owner))
        except BadInput as error:
            unanswered: Json = {verb.replace("-", "_"): [] for verb in ANSWERS}
            policy = plan.policy.but(override=overrides_of(owner))
            return Controls.of(owner).but(policy=policy, problem=str(error), **unanswered)
        is_open, changes_at = window_state(controls.policy.window, controls.policy.time_zone, datetime.now(UTC))
        return controls.but(window_open=is_open, window_changes_at=changes_at)

    def _with_options(self, plan: Plan, owner: Json) -> Controls:
        driver = self.driver(plan.owner)
        options = driver.options(owner)
        return Controls.of(owner).but(
            paused=options.paused,  # An API may have reasons of its own, such as a restored etcd.
            policy=options.policy(),
            problem=driver.objection(owner, plan),
            edited=is_edited(driver, owner, plan),
        )
