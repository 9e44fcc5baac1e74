"""Stands in for a rollout's activities: records are kept in memory, and a step does what the test says."""

import asyncio
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from temporalio import activity
from temporalio.exceptions import ApplicationError

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.requests import ResourceInput, Start
from slipway_operator.activities.rollout.payloads import (
    STEP_FAILED,
    CleanUpCall,
    ControlsCall,
    FinishCall,
    LockCall,
    NodeCall,
    Page,
    PlanCall,
    PlanResult,
    RolloutResult,
    ShowCall,
    StepEnd,
    StepResult,
    UnlockCall,
    WaveCall,
)
from slipway_operator.activities.rollout.status import add_rows
from slipway_operator.core.commands import HookCommand, OnceHook
from slipway_operator.core.controls import Controls
from slipway_operator.core.decisions import LoggedDecision, subject_of
from slipway_operator.core.kinds import Ref
from slipway_operator.core.plan import Outline, Plan, Stage, Wave
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import NodeProgress, NodeState, Outcome, State
from slipway_operator.core.status import Summary, child_workflow_id
from slipway_operator.core.steps import OnNode
from tests.workflows.script import worker_for


def now():
    return datetime.now(UTC)


def stage(name, *, prepares=False, **waves):
    """`stage("s", canary=["a"], workers=["b", "c"])`."""
    listed = [Wave(name=wave, nodes=nodes, serial=wave == "canary") for wave, nodes in waves.items()]
    steps = [OnNode(title=title, action=title) for title in ("fetch", "patch")[not prepares :]]
    return Stage(name=name, steps=steps, waves=listed, preparing=prepares)


def once_hook(name, *sides, stage=0, node="a"):
    """`once_hook("ceph", "before", "after")`."""
    commands = {side: [HookCommand(name=side, command=["echo", side])] for side in sides}
    return OnceHook(name=name, stage=stage, node=node, **commands)


class StandIns:
    def __init__(self, client, *stages, kind=NODE_ROLLOUT, once=(), page=200, dry_run=False, **policy):
        self.client = client
        self.page = page
        self.owner = Ref(kind=kind, name="job", uid=str(uuid.uuid4()))
        self.plan = Plan(
            goal="Patch",
            nodes={},
            stages=stages,
            owner=self.owner,
            signature="",
            policy=Policy(),
            once=once,
            format=2,
            dry_run=dry_run,
        )
        self.controls = Controls(policy=Policy(**policy))
        self.records: dict[tuple[int, str], NodeProgress] = {}
        self.summary = Summary()
        self.ran = []
        self.failing = set()
        self.held = {}
        self.calls = Counter()
        self.running = self.most_running = 0

    @asynccontextmanager
    async def serving(self):
        activities = [getattr(self, name) for name in dir(self) if name.startswith("stand_in_")]
        worker = worker_for(self.client, self.owner.uid, activities, [self.owner.kind.name, "Stage", "MaintainNode"])
        async with worker, asyncio.timeout(120):
            try:
                yield await self.start()
            finally:
                for held in self.held.values():
                    held.set()

    async def start(self):
        start = Start(owner=self.owner)
        return await self.client.start_workflow(
            self.owner.kind.name, start, id=self.owner.workflow_id, task_queue=self.owner.uid
        )

    def child(self, *parts):
        return self.client.get_workflow_handle(child_workflow_id(self.owner, *parts))

    def hold(self, node):
        return self.held.setdefault(node, asyncio.Event())

    async def until(self, check):
        while not check():
            await asyncio.sleep(0.01)

    async def steer(self, **changes):
        """As the watcher does it."""
        self.controls = self.controls.but(**changes, fingerprint=str(uuid.uuid4()))
        await self.child(self.summary.stage_name).signal("changed")

    async def answer(self, verb):
        await self.until(lambda: self.summary.questions)
        asked = self.summary.questions
        decisions = [LoggedDecision(at=now(), verb=verb, subject=subject_of(each.token)) for each in asked]
        await self.steer(**{verb: [each.token for each in asked]}, decisions=decisions)
        await self.until(lambda: not set(asked) & set(self.summary.questions))

    def _update(self, call, change):
        key = call.stage, call.node_state.node
        stage = self.plan.stage(call.stage)
        titles = [step.title for step in stage.steps]
        blank = NodeProgress(node=key[1], ahead=call.node_state.ahead, stage=stage.name, titles=titles)
        self.records[key] = change(self.records.get(key, blank))
        return self.records[key].node_state()

    @activity.defn(name="plan-or-adopt")
    async def stand_in_plan(self, call: PlanCall) -> PlanResult | None:
        if self.summary.finished:
            return None
        begun = [
            (index, number)
            for index, node in self.records
            if not self.plan.stage(index).hook
            for number, wave in enumerate(self.plan.stages[index].waves)
            if node in wave.nodes
        ]
        return PlanResult(outline=Outline.of(self.plan), furthest=max(begun, default=None))

    @activity.defn(name="adopt-wave")
    async def stand_in_page(self, call: WaveCall) -> Page:
        self.calls["trusted cursor"] += bool(call.finished)
        order = self.plan.stage(call.stage).waves[call.wave].nodes
        known = (
            {} if call.finished else {n: self.records[call.stage, n] for n in order if (call.stage, n) in self.records}
        )
        begun = [each.node_state() for each in known.values() if not each.over]
        fresh = [node for node in order[call.finished :] if node not in known]
        more = len(fresh) > self.page
        return Page(
            nodes=[*begun, *(NodeState(node=node) for node in fresh[: self.page])],
            done=len(order) - len(begun) - len(fresh),
            more=more,
            end=order.index(fresh[self.page]) if more else 0,
            begun=bool(known or call.finished),
        )

    @activity.defn(name="read-steering")
    async def stand_in_controls(self, call: ControlsCall) -> Controls:
        turns = self.controls.window_changes_at
        if turns and turns <= now():
            self.controls = self.controls.but(window_open=not self.controls.window_open, window_changes_at=None)
        read, self.controls = self.controls, self.controls.but(decisions=[])
        return read

    @activity.defn(name="show-progress")
    async def stand_in_show(self, call: ShowCall) -> None:
        self.summary = call.overview.summary
        await add_rows(call)

    @activity.defn(name="lock-node")
    async def stand_in_lock(self, call: LockCall) -> NodeState:
        if call.decision:
            self._update(call, lambda progress: progress.decided(call.decision, now()))
        return self._update(call, lambda progress: progress.admitted(now()))

    @activity.defn(name="run-on-node")
    async def stand_in_step(self, call: NodeCall) -> StepResult:
        stage = self.plan.stage(call.stage)
        node = stage.name if stage.hook else call.node_state.node
        node = f"fetch {node}" if call.node_state.step < stage.preparing else node
        self.ran.append(node)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            while node in self.held and not self.held[node].is_set():
                activity.heartbeat()
                await asyncio.sleep(0.05)
        finally:
            self.running -= 1
        if node in self.failing:
            outcome = Outcome.failure("`patch --all -v` exited with code 1\n  \x1b[31mno *space* left")
            raise ApplicationError(outcome.message, outcome, type=STEP_FAILED, non_retryable=True)
        return StepResult(outcome=Outcome())

    @activity.defn(name="record-step")
    async def stand_in_record(self, call: StepEnd) -> NodeState:
        return self._update(call, lambda progress: progress.after(call.outcome, now()))

    @activity.defn(name="unlock-node")
    async def stand_in_unlock(self, call: UnlockCall) -> NodeState:
        if call.last_step:
            self._update(call, lambda progress: progress.after(call.last_step, now()))
        return self._update(call, lambda progress: progress.released(now()))

    @activity.defn(name="soak-canaries")
    async def stand_in_soak(self, call: WaveCall) -> bool:
        self.ran.append("soak")
        return True

    @activity.defn(name="place-agents")
    async def stand_in_place(self, call: ResourceInput) -> None:
        self.calls["agents placed"] += 1

    @activity.defn(name="stop-agents")
    async def stand_in_stop(self, call: CleanUpCall) -> None:
        self.calls["agents stopped"] += 1

    @activity.defn(name="pause-for-review")
    async def stand_in_pause(self, call: ResourceInput) -> None:
        self.calls["paused for review"] += 1
        self.controls = self.controls.but(paused=True)

    @activity.defn(name="cancel-resource")
    async def stand_in_cancel(self, call: ResourceInput) -> None:
        self.controls = self.controls.but(cancel=True)

    @activity.defn(name="finish-rollout")
    async def stand_in_finish(self, call: FinishCall) -> RolloutResult:
        self.calls[f"finished with {self.running} running"] += 1
        self.summary = Summary(finished=True, done=call.last.summary.done if call.last else 0)
        return RolloutResult(outcome=call.ending, message=call.ending)

    def states(self):
        return {node: progress.state for (_, node), progress in self.records.items() if progress.state != State.DONE}
