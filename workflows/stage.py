"""One stage: its waves in order, each through a sliding window of nodes, with approvals, a soak or a trial."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
)

from slipway_operator.activities.requests import Cursor, ResourceInput
from slipway_operator.activities.rollout.node_selection import ChoiceActivities
from slipway_operator.activities.rollout.payloads import (
    NOTE,
    ChoiceCall,
    ControlsCall,
    Note,
    Page,
    StageJob,
    StageResult,
    TrialCall,
    TrialNews,
    WaveCall,
)
from slipway_operator.activities.rollout.stage import WaveActivities
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.controls import Controls
from slipway_operator.core.plan import CANARY
from slipway_operator.core.schedule import (
    AskWorkloads,
    Done,
    NextPage,
    PauseForReview,
    StartNodes,
    Stop,
    Wait,
    WaveRef,
    WaveState,
    decide,
)
from slipway_operator.core.status import Phase, Question
from slipway_operator.core.text import format_duration, gist
from slipway_operator.workflows.base import (
    CHANGED,
    cancel_resource,
    history_is_long,
    outlast_cancellation,
    request_own_cancellation,
)
from slipway_operator.workflows.calls import cause_of, run_activity, run_local_activity
from slipway_operator.workflows.children import (
    BudgetsRelaxed,
    CancelAsked,
    Children,
    ControlsChanged,
    Inbox,
    NodeEnded,
    StatusDue,
)
from slipway_operator.workflows.page import UiPage
from slipway_operator.workflows.status import StatusPublisher

STAGE_FAILED = "StageFailed"
"""The type of the error that a stage ends with when no answer can help. Its one detail is the request's fingerprint."""


@workflow.defn(name="Stage")
class StageWorkflow:
    @workflow.init
    def __init__(self, job: StageJob) -> None:
        self._job = job
        self._about = ResourceInput(owner=job.owner)
        self._state = WaveState(
            self._wave(job.cursor.wave), Controls(), {}, needs_review=job.cursor.needs_review, pace=job.cursor.pace
        )
        self._inbox = Inbox()
        self._children = Children(self._inbox)
        self._page = UiPage(job.owner)
        self._status = StatusPublisher(self._page, self._inbox, job.cursor.milestones)

    @workflow.signal(name=CHANGED)
    def on_changed(self, related: str = "") -> None:
        self._inbox.put(ControlsChanged())

    @workflow.signal(name=NOTE)
    def on_note(self, note: Note) -> None:
        self._inbox.put(note)

    @workflow.run
    async def run(self, job: StageJob) -> StageResult:
        with self._page.closing():
            return await self._run()

    async def _run(self) -> StageResult:
        try:
            finished = await outlast_cancellation(self._run_waves(), self._cancel_resource)
        except ActivityError as error:
            raise self._failure(cause_of(error)) from None
        if finished and (last := self._status.shown):
            self._page.show("Done", gist(last.summary.message), is_final=True)
            cursor = Cursor(needs_review=self._state.needs_review, pace=self._state.pace)
            return StageResult(overview=last.but(summary=last.summary.but(phase=Phase.SUCCEEDED)), cursor=cursor)
        if not self._state.controls.stop:
            raise self._failure(self._state.controls.lost)
        await request_own_cancellation(self._about)
        raise asyncio.CancelledError

    async def _run_waves(self) -> bool:
        """False means that it was stopped."""
        wave = self._job.cursor.wave
        finished = self._job.cursor.finished
        self._inbox.put(ControlsChanged())
        while wave < len(self._state.at.stage.waves):
            page = await self._adopt(wave, finished)
            finished = 0
            match await self._slide_window():
                case Stop():
                    return False
                case NextPage():
                    self._continue_as_new(wave, 0 if self._state.nodes else page.end)
                case Done() if self._state.at.stage.is_trial:
                    wave += await self._trial()
                case Done() if page.stands_in:
                    await self._soak()
                case Done():
                    wave += await self._soak() if self._state.at.wave.name == CANARY else 1
        return True

    async def _slide_window(self) -> Stop | NextPage | Done:
        state = self._state
        while True:
            await self._apply_events()
            match action := decide(state):
                case StartNodes():
                    await self._start(action)
                case AskWorkloads():
                    await self._ask_workloads(action)
                    continue
                case PauseForReview():
                    await run_activity(StatusActivities.pause, self._about, "Pause until a person has looked")
                    state.needs_review = False
                    self._inbox.put(ControlsChanged())
                case Wait():
                    self._children.watch_budgets(state.at, action.budgets)
                    await self._status.show(state, action, hurried=len(state.in_flight) > 1)
                    if state.can_spare_agents(action):
                        await self._children.stop_agents(state.at)
                case _:
                    await self._children.finish_placing(cancel=isinstance(action, Stop))
                    await self._status.show(state, Wait())
                    return action
            await self._inbox.wait()

    async def _apply_events(self) -> None:
        state = self._state
        while events := self._inbox.take_all():
            read_controls = False
            for event in events:
                match event:
                    case Note() if event.node in state.in_flight:
                        state.in_flight[event.node] = event.in_full
                        state.blocked = state.blocked | {event.node} if event.blocking else state.blocked - {event.node}
                    case NodeEnded(node, lost, seconds):
                        state.timed(seconds)
                        state.ended(node)
                        state.needs_review = state.needs_review or lost
                        read_controls = read_controls or not node.is_released
                    case CancelAsked():
                        await self._cancel_resource()
                    case ControlsChanged():
                        read_controls = True
                    case BudgetsRelaxed():
                        state.choice = None
                    case StatusDue():
                        self._status.overdue = True
            if read_controls:
                await self._read_controls()
        state.history_full = history_is_long()

    async def _adopt(self, wave: int, finished: int) -> Page:
        at = self._wave(wave)
        before = self._state
        call = _wave_call(at).but(finished=finished)
        page = await run_local_activity(WaveActivities.read_page, call, f"Find what is left of {at.wave.name}")
        nodes = {node.node: node for node in page.nodes}
        self._state = WaveState(
            at,
            before.controls,
            nodes,
            {},
            page.done,
            page.begun,
            page.more,
            needs_review=before.needs_review,
            pace=before.pace,
        )
        if self._state.failed or not page.nodes:
            self._inbox.put(ControlsChanged())
        return page

    async def _read_controls(self) -> None:
        state = self._state
        call = ControlsCall(owner=self._job.owner, stage=self._job.stage, failed=[node.node for node in state.failed])
        state.controls = await run_local_activity(WaveActivities.read_controls, call, "Read pause, answers and pacing")
        state.choice = None
        self._status.decisions += [decision.text for decision in state.controls.decisions]
        self._inbox.put_at(ControlsChanged(), state.controls.window_changes_at, "Maintenance window")

    async def _ask_workloads(self, ask: AskWorkloads) -> None:
        state = self._state
        job = self._job
        call = ChoiceCall(
            owner=job.owner,
            stage=job.stage,
            pending=ask.pending,
            in_flight=state.placed,
            room=ask.room,
            line=ask.line,
            policy=state.controls.policy,
            tally=self._status.tally(state),
        )
        state.choice = await run_local_activity(ChoiceActivities.choose_nodes, call, "Choose by pods and budgets")
        if call.tally:
            self._status.tallied(call.tally, state.choice)

    async def _start(self, start: StartNodes) -> None:
        state = self._state
        if state.at.stage.taints and state.at.wave_index == 0 and not state.begun:
            await run_activity(WaveActivities.taint_pending, _wave_call(state.at), "Taint the nodes still to come")
        state.started(start)
        following = decide(state)
        await self._status.show(state, following if isinstance(following, Wait) else Wait(), hurried=True)
        self._children.start(state, start.nodes)
        if isinstance(following, Wait):
            self._children.watch_budgets(state.at, following.budgets)
        else:
            self._inbox.put(StatusDue())

    async def _soak(self) -> bool:
        """False means that a canary failed or the resource changed, so that the wave must be looked at again."""
        if not (soak := self._state.controls.policy.soak):
            return True
        await self._status.show(self._state, Wait(f"the canaries to soak for {format_duration(soak)}"))
        lasted = await run_activity(WaveActivities.soak, _wave_call(self._state.at), "Soak the canaries")
        self._inbox.put(ControlsChanged())
        return lasted

    async def _trial(self) -> bool:
        """True commits. False means that it has failed or was stopped, so that the wave must be looked at again."""
        state = self._state
        await self._children.stop_agents(state.at)
        news = TrialNews()
        while not (news.ending or state.controls.stop or state.controls.lost):
            if history_is_long():
                self._continue_as_new(state.at.wave_index, 0)
            if news.reason:
                asked = [Question(answer="approve", token=news.token)] if news.token else []
                await self._status.show(state, Wait(news.reason, asked))
            controls = state.controls
            call = TrialCall(
                **dict(_wave_call(state.at)), fingerprint=controls.fingerprint, approved=controls.approve, shown=news
            )
            news = await run_activity(WaveActivities.watch_trial, call, "Watch the trial")
            self._inbox.put(ControlsChanged())
            await self._apply_events()
        return news.ending == "passed"

    async def _cancel_resource(self, _: object = None) -> None:
        await cancel_resource(self._job.owner)
        self._inbox.put(ControlsChanged())

    def _continue_as_new(self, wave: int, finished: int) -> None:
        cursor = Cursor(
            wave=wave,
            finished=finished,
            milestones=self._status.milestones,
            needs_review=self._state.needs_review,
            pace=self._state.pace,
        )
        workflow.continue_as_new(self._job.but(cursor=cursor))

    def _failure(self, cause: str) -> ApplicationError:
        self._page.show("Failed", cause, is_final=True)
        return ApplicationError(cause, self._state.controls.fingerprint, type=STAGE_FAILED)

    def _wave(self, index: int) -> WaveRef:
        return WaveRef(self._job.owner, self._job.outline, self._job.stage, index)


def _wave_call(at: WaveRef) -> WaveCall:
    return WaveCall(owner=at.owner, stage=at.stage_index, wave=at.wave_index)
