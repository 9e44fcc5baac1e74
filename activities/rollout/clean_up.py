"""Leaving no agent, cordon, taint or lock behind. It goes by labels, so it needs neither plan nor records."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import ValidationError

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.rollout.engine import Engine, controls_of
from slipway_operator.activities.rollout.node.agents import NODE_PRESENCE, Agents, Task
from slipway_operator.activities.rollout.node.guards import POLL
from slipway_operator.activities.rollout.node.locks import Locks
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.node.run import MAY_STILL_RUN, record_override
from slipway_operator.core import nodes
from slipway_operator.core.controls import overrides_of
from slipway_operator.core.health import NodeBaseline, decline
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK, task_status
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import State
from slipway_operator.core.status import fingerprint
from slipway_operator.core.steps import OnNode
from slipway_operator.core.text import some

_MOST_NAMED = 10
STILL_CORDONED = "Still cordoned"

Tell = Callable[[Json, dict[str, str]], Awaitable[None]]
"""Given the resource, and what each busy node is waited for."""


class CleanUp:
    def __init__(self, engine: Engine, owner: Ref, plan: Plan | None, cluster: Cluster) -> None:
        self._engine = engine
        self._owner = owner
        self._plan = plan
        self._cluster = cluster
        self._kube = cluster.kube
        self._driver = engine.driver(owner)
        self._agents = Agents(engine.context, cluster, owner)
        self._locks = Locks(engine.context, cluster, owner)
        self._questions: dict[str, Task] = {}
        """For each node in doubt, the task that asks its journal."""

    async def await_idle_nodes(self, tell: Tell, keep_locked: set[str]) -> None:
        """Release each node as it turns out idle. There is no deadline: only a person can give up on a command."""
        tasks = await self._withdraw_unclaimed()
        running = {task["spec"]["nodeName"] for task in tasks if not task["spec"].get("concurrent")}
        locked = await self._locks.held()
        busy = dict.fromkeys(sorted(await self._held() | running), "")
        self._questions = {
            node: Task.idle_check(self._agents, node) for node in running | await self._in_doubt(set(busy), locked)
        }
        told: dict[str, str] = {}
        answered = ""

        async def all_idle() -> bool:
            nonlocal busy, told, answered
            owner = await self._engine.kube.read(self._owner)
            # With the resource gone nobody can override, so a person releases the node by hand.
            wanted = busy if owner else await self._held() & busy.keys()
            found = {node: what for node in wanted if (what := await self._running_on(node, owner))}
            if (found or keep_locked) and (not told or found.keys() != told.keys()):
                await self._release_nodes(set(found), keep_locked)
            if owner and found and (found, fingerprint(owner)) != (told, answered):
                answered = fingerprint(owner)
                await tell(owner, found)
            busy = told = found
            return not found

        subjects = (self._agents.tasks, self._agents.subject) if self._questions else ()
        home = (self._engine.context.home.waits, controls_of(self._owner))
        await self._cluster.waits.until(all_idle, *subjects, NODE_PRESENCE, deadline=None, poll=POLL, elsewhere=[home])

    async def remove_everything(self, keep_cordoned: set[str]) -> None:
        kube = self._kube
        uid = self._owner.uid
        if await kube.serves(NODE_TASK):
            await self._agents.remove_tasks()
        await self._driver.settle(self._owner, self._cluster)
        await self._agents.stop()
        pending = [Ref.to(NODE, node) async for node in kube.each(NODE, labels=nodes.pending_mark(uid))]
        await kube.edit_each(pending, lambda node: nodes.set_pending(node, uid, False))
        kept = [Ref(kind=NODE, name=node) for node in await self._cordoned() & keep_cordoned] if keep_cordoned else []
        await kube.edit_each(kept, nodes.disown_cordon)
        await self._release_nodes(set(), set())

    async def left_cordoned(self) -> list[str]:
        """A sentence on the nodes that it has worked on, and that are cordoned after its end."""
        cordoned = self._kube.each(NODE, fields="spec.unschedulable=true", metadata_only=True)
        # One that another rollout has cordoned since is that one's to return.
        if not (kept := [name_of(node) async for node in cordoned if nodes.CORDONED_BY not in labels_of(node)]):
            return []
        worked_on = set()
        with suppress(ValidationError):
            records = progress_of_all(self._engine.kube, self._driver.record_kind, self._owner)
            worked_on = {progress.node async for _, progress in records if progress.before}
        on_purpose = self._plan.left_cordoned() if self._plan else set()
        causes = {"as the plan asks": on_purpose & worked_on, "since someone else cordoned it": worked_on - on_purpose}
        return [
            f"{STILL_CORDONED}, {cause}: {some(names, 20)}. To return it, run: kubectl uncordon {' '.join(names[:20])}"
            for cause, among in causes.items()
            if (names := sorted(among.intersection(kept)))
        ]

    async def left_unwell(self) -> list[str]:
        """Sentences on the nodes that a cancellation, a skip or an override has let go less healthy than they were."""
        accepts = any(
            name.startswith(("node/", "resource/")) for name in overrides_of(await self._engine.kube.read(self._owner))
        )
        suspects: dict[str, NodeBaseline] = {}
        with suppress(ValidationError):
            async for _, progress in progress_of_all(self._engine.kube, self._driver.record_kind, self._owner):
                if progress.before and (accepts or progress.attempt > 1 or progress.state != State.DONE):
                    suspects.setdefault(progress.node, progress.before)
        found = []
        if suspects:
            async for node in self._kube.each(NODE):
                if before := suspects.get(name_of(node)):
                    worse = some(decline(node, before))
                    found.append(nodes.outage_of(node) or (worse and f"{name_of(node)} now has {worse}."))
        unwell = [f"Warning: {each}" for each in found if each]
        more = len(unwell) - _MOST_NAMED
        return [*unwell[:_MOST_NAMED], *([f"Warning: {more} more are less healthy than before."] if more > 0 else [])]

    async def left_prepared(self) -> list[str]:
        """Sentences on the nodes that a stop has left with commands of their preparation, and with no others."""
        alike: dict[str, list[str]] = {}
        with suppress(ValidationError):
            async for position, progress in progress_of_all(self._engine.kube, self._driver.record_kind, self._owner):
                stage = self._plan and self._plan.stage(int(position.partition(".")[0]))
                if stage and progress.step <= stage.preparing and not progress.over:
                    taken = sorted({*range(progress.step), *progress.done_ahead} - {*progress.skipped})
                    commands = [step.title for at in taken if isinstance(step := stage.steps[at], OnNode)]
                    alike.setdefault(", ".join(commands), []).append(progress.node)
        return [f"Left prepared, and in service: {some(names, 20)} ({done})." for done, names in alike.items() if done]

    async def _withdraw_unclaimed(self) -> list[Json]:
        """Returns the tasks that run."""
        tasks = await self._agents.list_tasks() if await self._kube.serves(NODE_TASK) else []
        pending = [task for task in tasks if task_status(task).phase == "Pending"]
        if not all([await self._kube.withdraw(NODE_TASK, task) for task in pending]):
            return await self._withdraw_unclaimed()
        return [task for task in tasks if task_status(task).phase == "Running"]

    async def _in_doubt(self, held: set[str], locked: set[str]) -> set[str]:
        """A record vouches for a node if every command on it was seen to end. A missing one vouches for nothing."""
        vouched: set[str] = set()
        doubted: set[str] = set()
        with suppress(ValidationError):
            async for _, progress in progress_of_all(self._engine.kube, self._driver.record_kind, self._owner):
                if progress.node in held and (progress.busy or progress.state == State.RUNNING):
                    doubted.add(progress.node)
                elif not (progress.over and progress.node in locked):
                    vouched.add(progress.node)
        with_agents = self._plan.agent_nodes if self._plan else held if self._driver.uses_agents else set()
        return (doubted | (held - vouched)) & set(with_agents)

    async def _running_on(self, node: str, owner: Json | None) -> str:
        what = await self._driver.running_on(self._owner, self._cluster, node)
        question = self._questions.get(node)
        if not (what or question) or node not in await self._agents.presences():
            return ""
        # The override comes before the question, so that it also helps when no question can be put.
        if f"command/{node}" in overrides_of(owner):
            await record_override(self._engine, self._owner, "command", node, MAY_STILL_RUN)
            return ""
        if question and not await question.advance():
            why = f": {question.absence.text}" if question.absence else ""
            what = what or question.status.message or f"its agent to say that its last command has ended{why}"
        outage = await self._agents.outage_of(node)
        return f"{what}. {outage}" if what and outage else what

    async def _held(self) -> set[str]:
        return await self._locks.held() | await self._cordoned()

    async def _cordoned(self) -> set[str]:
        marked = self._kube.each(NODE, labels=f"{nodes.CORDONED_BY}={self._owner.uid}", metadata_only=True)
        return {name_of(node) async for node in marked}

    async def _release_nodes(self, busy: set[str], keep_locked: set[str]) -> None:
        cordoned = [Ref(kind=NODE, name=node) for node in sorted(await self._cordoned() - busy)]
        await self._kube.edit_each(cordoned, lambda node: nodes.uncordon(node, self._owner.uid))
        await self._locks.release_all(busy | keep_locked)
