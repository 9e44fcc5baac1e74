"""One step on one node, as an activity sees it, with the one way to wait: interruptible, told, and with a deadline."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

from temporalio import activity
from temporalio.service import RPCError

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.rollout.engine import Engine, controls_of, keep
from slipway_operator.activities.rollout.node.agents import NODE_PRESENCE, Agents
from slipway_operator.activities.rollout.node.locks import Locks
from slipway_operator.activities.rollout.node.records import Record
from slipway_operator.activities.rollout.payloads import NOTE, NodeCall, Note
from slipway_operator.core.controls import Controls, how_to_override, overrides_of
from slipway_operator.core.drain import Returns
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.plan import Plan, Stage
from slipway_operator.core.policy import NO_LIMIT, Check, Policy
from slipway_operator.core.progress import NodeState, Outcome
from slipway_operator.core.status import Event
from slipway_operator.core.text import format_duration, printable
from slipway_operator.kube import events
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

_CHANCE_AFTER_AN_OUTAGE = timedelta(minutes=3)
BY_THE_WATCH = 60.0
"""For how many seconds a read of the resource serves, while its watch agrees, where nothing is about to be started."""
_BETWEEN_NOTES = 2.0
_STAGE_HEARS_LATER = 6
"""So many times as late as the record, for a wait that nothing blocks."""
_SIGNAL_TIMEOUT = timedelta(seconds=3)
MAY_STILL_RUN = "a command may still run there"
GIVEN_UP = Outcome.failure(
    "its command was given up on, and may still run.\nTo leave the node out, skip it with --whole-node."
).but(gave_up=True)


class WaitReason(NamedTuple):
    """What a wait is for. A blocking one is told at once; any other only when it lasts."""

    text: str
    blocking: bool = False
    advice: str = ""
    """Whole sentences, on a line of their own."""
    is_for_parent: bool = False

    def __str__(self) -> str:
        text = self.text.strip()
        return printable(f"{text.removesuffix('.')}.\n{self.advice}" if self.advice else text)


Observe = Callable[[], Awaitable[WaitReason | Outcome]]


@dataclass
class NodeRun:
    engine: Engine
    plan: Plan
    stage: Stage
    node_state: NodeState
    cluster: Cluster
    """The cluster that holds the node."""
    owner_object: Json | None = None
    controls: Controls = field(default_factory=Controls)
    """As of the last `refresh`."""
    node_object: Json | None = None
    """As of the last `read_node`."""
    parent: str = ""
    waits: int = 0
    """How many waits found something in their way."""
    unanswered: str = ""
    """What a wait was for, should its deadline pass during the call in hand."""
    started: bool = False
    """Whether the step has started anything."""
    evicted: set[str] = field(default_factory=set)
    returns: Returns = field(default_factory=Returns)
    cordoned_again: int = 0
    """How often the step has taken back someone else's uncordon."""
    was_stopped: bool = False
    """Whether any read of the resource showed a cancellation."""
    stale: bool = True
    """The resource has not been read since the run was opened, or since a wait last woke."""

    @property
    def node(self) -> str:
        return self.node_state.node

    @property
    def node_ref(self) -> Ref:
        return Ref(kind=NODE, name=self.node, uid=self.plan.nodes[self.node].uid)

    @property
    def since(self) -> datetime:
        return self.node_state.since or activity.info().scheduled_time

    @property
    def policy(self) -> Policy:
        return self.controls.policy

    @property
    def command_key(self) -> list[object]:
        """Tells the hook's command that is the step in hand from the resource's others."""
        if hook := self.stage.hook:
            return ["", self.node, [hook.side, hook.name, self.node_state.step]]
        return [self.stage.name, self.node, self.node_state.step]

    @property
    def abandons_commands(self) -> bool:
        return f"command/{self.node}" in self.policy.override

    @property
    def record(self) -> Record:
        return Record(self.engine.driver(self.plan.owner), self.plan, self.stage, self.node)

    @property
    def locks(self) -> Locks:
        return Locks(self.engine.context, self.cluster, self.plan.owner)

    @property
    def agents(self) -> Agents:
        return Agents(self.engine.context, self.cluster, self.plan.owner)

    async def refresh(self, *, no_older_than: float = 0) -> None:
        self.owner_object = await self.engine.read_owner(self.plan.owner, no_older_than=no_older_than)
        self.controls = self.engine.controls(self.plan, self.owner_object)
        self.was_stopped = self.was_stopped or self.controls.stop
        self.stale = False

    async def read_node(self) -> Json | None:
        """None when it has left the cluster, or another machine has taken its name."""
        return self.saw(await self.cluster.kube.read(self.node_ref))

    async def edit_node(self, change: Callable[[Json, str], Json]) -> Json | None:
        """`change` also gets the resource's uid."""
        uid = self.plan.owner.uid
        return self.saw(
            await self.cluster.kube.edit(self.node_ref, lambda node: change(node, uid), known=self.node_object)
        )

    def saw(self, node: Json | None) -> Json | None:
        self.node_object = node and keep(self.engine.last_seen, self.node_ref, node)
        return node

    async def lost_node(self, *, known: Json | None = None, trust_watch: bool = False) -> Outcome | None:
        """How the step ends if the node is no longer the one planned, or no longer ours.

        `known` spares the read of a Node that the step is about to write, on condition that it is unchanged.
        """
        if not (self.saw(known) if known else await self.read_node()):
            return self.gone()
        if self.stage.non_disruptive or await self.locks.holds(self.node, trust_watch=trust_watch):
            return None
        return Outcome.failure("the node's lock was deleted or taken. Make sure that nothing else works on the node")

    def set_busy(self, busy: bool) -> None:
        self.node_state = self.node_state.but(busy=busy)

    async def overridden(self, check: Check, node: str, despite: str) -> bool:
        """Whether a person has named this check and node. Ask only when it stands in the way, since it is recorded."""
        named = f"{check}/{node}" in self.policy.override
        if named:
            await record_override(self.engine, self.plan.owner, check, node, despite)
        return named

    def how_to_override(self, check: Check, *nodes: str) -> str:
        return how_to_override(self.plan.owner, overrides_of(self.owner_object), check, *nodes)

    def gone(self) -> Outcome:
        """A worker that is gone needs no work. A control plane that is gone needs a person."""
        message = "the node left the cluster or was replaced after the plan was made"
        return Outcome(result="failed" if self.plan.nodes[self.node].control_plane else "gone", message=message)

    async def wait(
        self,
        observe: Observe,
        *subjects: Subject,
        limit: Callable[[Policy], timedelta],
        interruptible: bool = True,
        poll: float | None = None,
        prompt: asyncio.Event | None = None,
        tell_after: float = 10,
        only_watches: Callable[[], Awaitable[bool]] | None = None,
    ) -> Outcome:
        """Call `observe` after each change until it gives an outcome, the limit passes, or the rollout is stopped.

        The resource is read before each call, so nothing that `observe` does can follow a reported cancellation.
        That read is saved when `only_watches` says that the coming call will do nothing.

        A wait for a command is not `interruptible`. The override `command/NODE` lets a cancellation end it all the
        same, and fails it if it is given meanwhile. One that was there before is meant for an earlier command.
        """
        reporter = _ProgressReporter(self, tell_after)
        first = True
        abandoned_before = self.abandons_commands

        async def check() -> Outcome | None:
            nonlocal first
            self.stale = self.stale or not first
            first = False
            if self.stale:
                await self.refresh(no_older_than=BY_THE_WATCH if only_watches and await only_watches() else 0)
            if interruptible and self.controls.stop:
                return Outcome(result="stopped")
            if (hook := self.stage.hook) and await self.overridden("hook", hook.name, f"{self.stage.name} is not done"):
                return Outcome(result="skipped", output="Overridden.")
            seen = await observe()
            if isinstance(seen, Outcome):
                return seen
            gives_up = not interruptible and (self.controls.stop or not abandoned_before)
            if gives_up and await self.overridden("command", self.node, MAY_STILL_RUN):
                return Outcome(result="stopped") if self.controls.stop else GIVEN_UP
            self.waits += 1
            reporter.see(await self._in_full(seen, interruptible), deadline())
            return None

        def deadline() -> datetime | None:
            # Time that passed with no worker or no API server must not fail a step before it has had a chance.
            allowed = limit(self.policy)
            ends = max(self.since + allowed, resumed + min(allowed, _CHANCE_AFTER_AN_OUTAGE))
            return None if allowed >= NO_LIMIT else ends

        resumed = now()
        try:
            outcome = await self.cluster.waits.until(
                check,
                *subjects,
                NODE_PRESENCE._replace(name=self.node),
                deadline=deadline,
                poll=poll,
                elsewhere=[(self.engine.context.home.waits, controls_of(self.plan.owner))],
                changed=prompt,
            )
        finally:
            await reporter.close()
        if outcome:
            return outcome
        why = f"timed out after {format_duration(limit(self.policy))}, waiting for {self.unanswered or reporter.reason}"
        return Outcome.failure(why).but(gave_up=True)

    async def _in_full(self, reason: WaitReason, interruptible: bool) -> WaitReason:
        """Whatever is awaited, a node that is not Ready is named. That, or a cancellation, calls for a way out."""
        outage = await self.agents.outage_of(self.node)
        advice = reason.advice
        if not advice and (outage or self.controls.stop):
            can_override = not interruptible and not self.abandons_commands
            way = (
                self.how_to_override("command", self.node)
                if can_override
                else f"slipway cancel {self.plan.owner.argument}"
            )
            advice = f"To give up on it, run: {way}"
        return reason._replace(advice=f"{outage} {advice}".strip())


class _ProgressReporter:
    """Tells the record, the node's workflow and the stage's what a wait is for, sparingly."""

    def __init__(self, run: NodeRun, tell_after: float) -> None:
        self._run = run
        self._tell_after = tell_after
        self.reason = WaitReason("the API server to answer")
        self._deadline: datetime | None = None
        self._listeners: set[str] = set()
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def see(self, reason: WaitReason, deadline: datetime | None) -> None:
        if (reason, deadline) != (self.reason, self._deadline):
            self.reason = reason
            self._deadline = deadline
            self._changed.set()
            self._task = self._task or asyncio.create_task(self._tell())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        with suppress(RPCError):
            await self._signal(Note(node=self._run.node, text=""))

    async def _tell(self) -> None:
        loop = asyncio.get_running_loop()
        # Most steps wait for a while. Were the stage told of each, its timeline would show little else.
        stage_hears_at = loop.time() + self._tell_after * _STAGE_HEARS_LATER
        with suppress(TimeoutError):
            async with asyncio.timeout(self._tell_after):
                while not self.reason.blocking:
                    self._changed.clear()
                    await self._changed.wait()
        self._listeners.add(activity.info().workflow_id or "")
        for notes in count():
            self._changed.clear()
            if self.reason.blocking or self.reason.advice or loop.time() >= stage_hears_at:
                self._listeners.add(self._run.parent)
            try:
                await self._publish(self.reason, self._deadline)
            except (KubeError, RPCError):
                self._changed.set()
            # Each note is an event in two histories, and a reason can keep changing for days.
            await asyncio.sleep(_BETWEEN_NOTES * 1.2 ** max(0, notes - 10))
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if self._run.parent in self._listeners else stage_hears_at):
                    await self._changed.wait()

    async def _publish(self, reason: WaitReason, deadline: datetime | None) -> None:
        run = self._run
        await self._signal(Note(node=run.node, text=str(reason), deadline=deadline, blocking=reason.blocking))
        await run.record.update(lambda progress: progress.waiting(str(reason), deadline, held=reason.is_for_parent))
        if reason.blocking:
            event = Event(reason="Blocked", message=f"{run.node}: waiting for {reason}", warning=True)
            await events.record(run.engine.kube, run.plan.owner, event)

    async def _signal(self, note: Note) -> None:
        for workflow_id in self._listeners:
            await activity.client().get_workflow_handle(workflow_id).signal(NOTE, note, rpc_timeout=_SIGNAL_TIMEOUT)


async def open_run(engine: Engine, call: NodeCall) -> NodeRun | None:
    """None when the rollout is ending without this activity. The caller refreshes it, beside its own reads."""
    plan = await engine.plan_to_work_by(call.owner)
    if plan is None:
        return None
    cluster = await engine.context.cluster(plan.cluster)
    return NodeRun(engine, plan, plan.stage(call.stage), call.node_state, cluster, parent=call.parent)


async def record_override(engine: Engine, owner: Ref, check: Check, node: str, despite: str) -> None:
    message = f"{check}/{node} is overridden, so Slipway goes on although {despite}."
    await events.record(engine.kube, owner, Event(reason="Overridden", message=message, warning=True))


def now() -> datetime:
    return datetime.now(UTC)
