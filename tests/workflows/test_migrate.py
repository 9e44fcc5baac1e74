"""The migration's own rules, on workflows that only wait. tests/released/test_migration.py has the real releases."""

import asyncio
import uuid
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.notifications import Delivery, notifications
from slipway_operator.activities.requests import Cursor, Start
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Phase, Summary
from slipway_operator.worker import migrate
from slipway_operator.worker.migrate import Migration
from slipway_operator.worker.signing.client import signing
from slipway_operator.worker.signing.gate import Gate
from slipway_operator.worker.signing.key import Key
from slipway_operator.workflows.base import GENERATION, GENERATION_MEMO

MEMO = {GENERATION_MEMO: GENERATION}


@workflow.defn(name="NodeRollout")
class Waits:
    @workflow.run
    async def run(self, start: Start) -> None:
        if not workflow.info().continued_run_id:
            workflow.continue_as_new(start)
        if not workflow.info().parent:
            await workflow.start_child_workflow(
                Waits.run, start, id=f"{start.owner.workflow_id}/child", memo=workflow.memo()
            )
        await workflow.wait_condition(lambda: False)


@workflow.defn(name="Notify")
class PostsAndWaits:
    @workflow.run
    async def run(self, delivery: Delivery) -> None:
        await workflow.execute_activity(post, start_to_close_timeout=timedelta(minutes=1))
        await workflow.wait_condition(lambda: False)


@activity.defn
async def post() -> None: ...


class Queue:
    def __init__(self, client):
        self.key = Key()
        self.key.made += timedelta(days=1)  # What the test starts unsigned is from before the key.
        self.client = client
        self.signing = signing(client, self.key)
        self.name = str(uuid.uuid4())

    def migration(self, *unfinished, **options):
        async def listed():
            return unfinished

        return Migration(self.signing, self.name, MEMO, [NODE_ROLLOUT], listed, **options)

    @asynccontextmanager
    async def served(self, *, signed=False):
        runner = UnsandboxedWorkflowRunner()
        async with Worker(
            self.client,
            task_queue=self.name,
            workflows=[Waits, PostsAndWaits],
            activities=[post],
            workflow_runner=Gate(runner, self.key, print) if signed else runner,
            debug_mode=True,
        ):
            yield

    async def start(self, workflow_type, argument, workflow_id, memo=None):
        """Without a memo, it does so as the releases that signed nothing did."""
        client = self.signing if memo else self.client
        await client.start_workflow(workflow_type, argument, id=workflow_id, task_queue=self.name, memo=memo)
        return self.client.get_workflow_handle(workflow_id)

    async def family(self, memo=None):
        """A resource's workflow and its child, each in its second run, and no worker."""
        owner = Ref(kind=NODE_ROLLOUT, name="job", uid=str(uuid.uuid4()))
        parent = await self.start("NodeRollout", Start(owner=owner), owner.workflow_id, memo)
        child = self.client.get_workflow_handle(f"{owner.workflow_id}/child")
        async with self.served(signed=bool(memo)), asyncio.timeout(60):
            while not ((await parent.describe()).raw_description.pending_children and await has_continued(child)):
                await asyncio.sleep(0.02)
        return owner, parent, child

    async def input_of(self, handle, shape=Start):
        return (await self.client.data_converter.decode((await first_event(handle)).input.payloads, [shape]))[0]


async def first_event(handle):
    return (await handle.fetch_history()).events[0].workflow_execution_started_event_attributes


async def has_continued(handle):
    with suppress(RPCError):
        return bool((await first_event(handle)).continued_execution_run_id)


async def until(check):
    async with asyncio.timeout(60):
        while not await check():
            await asyncio.sleep(0.02)


async def is_terminated(handle):
    return (await handle.describe()).status == Status.TERMINATED


async def is_listed(client, queue, count):
    return (await client.count_workflows(f"TaskQueue = '{queue}' AND ExecutionStatus = 'Running'")).count >= count


@pytest.fixture
def queue(client):
    return Queue(client)


async def test_a_worker_that_dies_after_its_first_write_has_lost_neither_the_work_nor_a_childs_cancellation(
    queue, monkeypatch
):
    owner, parent, child = await queue.family()
    await child.cancel()
    service = queue.client.workflow_service

    def dies_after(write):
        async def call(*args, **options):
            await write(*args, **options)
            raise SystemError

        return call

    for name in ("start_workflow_execution", "terminate_workflow_execution"):
        monkeypatch.setattr(service, name, dies_after(getattr(service, name)))
    with pytest.raises(SystemError):
        await queue.migration(owner).before_polling()

    assert (await parent.describe()).status == Status.RUNNING
    assert await queue.input_of(parent) == Start(owner=owner, cursor=Cursor(), cancelled=True)
    await until(lambda: is_terminated(child))


async def test_of_two_workers_that_found_the_same_workflow_only_one_replaces_it(queue, monkeypatch):
    owner, parent, child = await queue.family()
    service = queue.client.workflow_service
    start, both_found_it, successors = service.start_workflow_execution, asyncio.Barrier(2), []

    async def start_together(*args, **options):
        await both_found_it.wait()
        successors.append((await start(*args, **options)).run_id)

    monkeypatch.setattr(service, "start_workflow_execution", start_together)
    await asyncio.gather(*(queue.migration(owner).before_polling() for _ in range(2)))

    assert successors == [(await parent.describe()).run_id] * 2
    assert await queue.input_of(parent) == Start(owner=owner, cursor=Cursor())
    assert await is_terminated(child)


async def test_what_is_current_foreign_or_on_another_queue_is_left_alone(queue, client):
    current, *handles = await queue.family(MEMO)
    _, *others = await Queue(client).family()
    foreign = Ref(kind=NODE_ROLLOUT, name="foreign", uid=queue.name)
    handles += [*others, await queue.start("Payroll", {"month": 3}, foreign.workflow_id)]
    before = [(await each.describe()).run_id for each in handles]
    await until(lambda: is_listed(client, queue.name, 3))

    await queue.migration(current).before_polling()
    after = [await each.describe() for each in handles]
    assert [(each.run_id, each.status) for each in after] == [(run_id, Status.RUNNING) for run_id in before]
    assert [await each.memo() for each in after[:2]] == [MEMO, MEMO]


async def test_a_command_takes_from_other_queues_only_what_its_remit_covers(queue, client):
    earlier = Queue(client)
    queue.key.secret = earlier.key.secret
    named, moved, _ = await earlier.family(MEMO)
    other, *left = await earlier.family(MEMO)
    before = [(await each.describe()).run_id for each in left]

    async def covers(ref):
        return ref == named

    await queue.migration(named, other, covers=covers).before_polling()
    assert (await moved.describe()).task_queue == queue.name
    after = [await each.describe() for each in left]
    assert [(each.run_id, each.status) for each in after] == [(run_id, Status.RUNNING) for run_id in before]


async def test_a_running_worker_takes_an_older_workers_workflows_and_only_a_starting_one_takes_a_newer_ones(queue):
    newer = {GENERATION_MEMO: GENERATION + 1}
    owners = [Ref(kind=NODE_ROLLOUT, name=name, uid=queue.name) for name in ("newer", "older")]
    of_newer = await queue.start("NodeRollout", Start(owner=owners[0]), owners[0].workflow_id, newer)
    of_older = await queue.start("NodeRollout", Start(owner=owners[1]), owners[1].workflow_id)

    async def has_caught_up():
        listed = await is_listed(queue.client, queue.name, 2)
        await queue.migration().catch_up()
        return listed and await (await of_older.describe()).memo() == MEMO

    await until(has_caught_up)
    assert await (await of_newer.describe()).memo() == newer
    await queue.migration().before_polling()
    assert await (await of_newer.describe()).memo() == MEMO


async def test_a_notification_is_taken_over_unless_it_has_been_posted(queue):
    (news,) = notifications(Ref(kind=NODE_ROLLOUT, name="job"), Summary(phase=Phase.SUCCEEDED), blocked=False)
    delivery = Delivery(format="json", notification=news)
    posted = await queue.start("Notify", delivery, f"{queue.name}/posted")

    async def has_posted():
        events = (await posted.fetch_history()).events
        return any(each.HasField("activity_task_completed_event_attributes") for each in events)

    async with queue.served():
        await until(has_posted)
    pending = await queue.start("Notify", delivery, f"{queue.name}/pending")

    async def are_migrated():
        await queue.migration().before_polling()
        return await is_terminated(posted) and await (await pending.describe()).memo() == MEMO

    await until(are_migrated)
    assert ((await pending.describe()).status, await queue.input_of(pending, Delivery)) == (Status.RUNNING, delivery)


async def test_work_that_was_signed_with_a_lost_key_is_adopted(queue):
    owner, parent, child = await queue.family(MEMO)
    queue.key.secret = Key().secret
    await queue.migration(owner).before_polling()
    assert await queue.input_of(parent) == Start(owner=owner, cursor=Cursor())
    assert await is_terminated(child)


async def test_a_strangers_workflow_gives_up_an_id_that_is_needed_and_none_of_its_input_is_signed(queue, client):
    queue.key.made -= timedelta(days=2)
    owner, settled = (Ref(kind=NODE_ROLLOUT, name=name, uid=str(uuid.uuid4())) for name in ("job", "settled"))
    (news,) = notifications(owner, Summary(phase=Phase.SUCCEEDED), blocked=False)
    elsewhere = Queue(client)
    squatter = await elsewhere.start("Payroll", Start(owner=settled, cancelled=True), owner.workflow_id)
    ended = [
        await elsewhere.start("Payroll", None, f"{owner.workflow_id}/stage"),
        await queue.start("NodeRollout", Start(owner=settled), settled.workflow_id),
        await queue.start("Notify", Delivery(format="json", notification=news), f"{queue.name}/forged"),
    ]
    for name in (queue.name, elsewhere.name):
        await until(partial(is_listed, client, name, 2))

    await queue.migration(owner).catch_up()
    successor = await squatter.describe()
    assert (successor.workflow_type, successor.task_queue) == ("NodeRollout", queue.name)
    assert await queue.input_of(squatter) == Start(owner=owner, cursor=Cursor())
    assert [await is_terminated(each) for each in ended] == [True] * 3


async def test_a_workflow_whose_task_keeps_failing_is_ended(queue, monkeypatch):
    monkeypatch.setattr(migrate, "_MOST_FAILURES", 2)
    stuck = await queue.start("Unknown", None, f"{queue.name}/stuck", MEMO)
    await until(partial(is_listed, queue.client, queue.name, 1))
    migration = queue.migration()

    async def is_ended():
        await migration.catch_up()
        return await is_terminated(stuck)

    assert not await is_ended()
    async with queue.served():
        await until(is_ended)
