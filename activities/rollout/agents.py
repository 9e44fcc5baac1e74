"""Agents and their tasks, from the worker's side."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, cast

from activities.context import Cluster, Context, NotYet
from kube.waits import Subject
from resources.agent_pods import agent_daemon_set
from resources.kinds import DAEMON_SET, NODE, POD, Ref
from resources.model import Json
from resources.node_task import NODE_TASK, NodeTaskStatus, task_status, tasks_of
from resources.nodes import AGENT_PREFIX, agent_mark, set_agent
from resources.objects import OWNER_UID, dig, digest, fit, is_deleting, labels_of, name_of


class Presence(NamedTuple):
    uid: str
    agent_marks: frozenset[str]


def _presence(node: Json) -> Presence:
    return Presence(node["metadata"]["uid"], frozenset(key for key in labels_of(node) if key.startswith(AGENT_PREFIX)))


NODE_PRESENCE = Subject(NODE, mark=_presence)
"""Wakes a wait when a node leaves, is replaced, or gains or loses an agent."""


def _claimed_status(task: Json) -> NodeTaskStatus | None:
    return task_status(task) if task.get("status") else None


def _holder(daemon_set: Json) -> object:
    return labels_of(daemon_set)[OWNER_UID]


@dataclass(frozen=True)
class Agents:
    context: Context
    cluster: Cluster
    owner: Ref

    @property
    def subject(self) -> Subject:
        return Subject(DAEMON_SET, self.context.namespace, labels=OWNER_UID, mark=_holder)

    @property
    def tasks(self) -> Subject:
        return Subject(NODE_TASK, self.context.namespace, mark=_claimed_status)

    async def ending_of(self, task: Ref) -> NodeTaskStatus | None:
        """As the watch saw it. That needs no fresh read, since a task that has ended never changes."""
        seen = (await self.cluster.waits.marks(self.tasks)).get(f"{task.namespace}/{task.name}")
        return seen if isinstance(seen, NodeTaskStatus) and seen.ended else None

    async def presences(self) -> dict[str, Presence]:
        return cast(dict[str, Presence], await self.cluster.waits.marks(NODE_PRESENCE))

    async def start(self, nodes: Iterable[str] = ()) -> bool:
        """Whether a node lacked its agent. If none did there is no request, so every wait for a task can call this."""
        await self._ensure_daemon_set()
        return await self._label(nodes, wanted=True)

    async def keep_only(self, nodes: Collection[str]) -> None:
        await self._label([name for name in await self.presences() if name not in nodes], wanted=False)

    async def _label(self, nodes: Iterable[str], *, wanted: bool) -> bool:
        known, mark = await self.presences(), agent_mark(self.owner.uid)
        wrong = [name for name in nodes if name not in known or (mark in known[name].agent_marks) != wanted]
        refs = [Ref(kind=NODE, name=name) for name in wrong]
        await self.cluster.kube.edit_each(refs, lambda _: set_agent(self.owner.uid, wanted))
        return bool(refs)

    async def _ensure_daemon_set(self) -> None:
        if self.owner.uid in (await self.cluster.waits.marks(self.subject)).values():
            return
        if not self.context.agents.image:
            raise NotYet("the worker has no agent image. Set SLIPWAY_AGENT_IMAGE or --agent-image")
        name = f"controller-agent-{self.owner.name}"
        if self.owner.kind.name != "Operation":
            name = f"slipway-agent-{self.owner.name}-{digest(self.owner.uid, 6)}"
        daemon_set = agent_daemon_set(fit(name), self.owner.uid, self.context.agents)
        if self.cluster is self.context.home and not self.owner.namespace:
            owner = await self.context.kube.read(self.owner)
            if owner and not is_deleting(owner):
                daemon_set["metadata"]["ownerReferences"] = [self.owner.as_owner()]
        if labels_of(await self.cluster.kube.ensure(DAEMON_SET, daemon_set)).get(OWNER_UID) != self.owner.uid:
            raise NotYet(f"the DaemonSet {self.context.namespace}/{name} belongs to another resource; it must go first")

    async def stop(self) -> None:
        kube = self.cluster.kube
        for daemon_set in await kube.list(DAEMON_SET, self.context.namespace, labels=f"{OWNER_UID}={self.owner.uid}"):
            await kube.delete(Ref.to(DAEMON_SET, daemon_set))
        labelled = kube.each(NODE, labels=agent_mark(self.owner.uid), metadata_only=True)
        refs = [Ref(kind=NODE, name=name_of(node)) async for node in labelled]
        await kube.edit_each(refs, lambda _: set_agent(self.owner.uid, False))

    async def settle(self, node: str | None, patience: timedelta) -> None:
        """Let running tasks end, then remove them all. A node that is gone, or silent past `patience`, is given up."""
        kube, namespace = self.cluster.kube, self.context.namespace
        labels = tasks_of(self.owner.uid, node) if node else f"{OWNER_UID}={self.owner.uid}"
        deadline = datetime.now(UTC)

        async def settled() -> bool:
            nonlocal deadline
            running = []
            for task in await kube.list(NODE_TASK, namespace, labels=labels):
                status = task_status(task)
                if status.phase == "Running":
                    ends = datetime.fromisoformat(status.start_time) + patience
                    if ends > datetime.now(UTC) and await kube.get(NODE, task["spec"]["nodeName"]):
                        running.append((ends, task["spec"]["nodeName"]))
                        continue
                if not await kube.withdraw(NODE_TASK, task):
                    return await settled()
            if running:
                deadline = max(running)[0] + timedelta(seconds=1)
                await self.start({name for _, name in running})
            return not running

        subjects = (self.tasks, self.subject, NODE_PRESENCE)
        if not await settled():
            await self.cluster.waits.until(settled, *subjects, deadline=lambda: deadline)

    async def remind(self, node: str) -> None:
        """Take the label off a node that has no pod, for the wait on its task to put back.

        The DaemonSet controller acts on changes only, and can miss one while it catches up after an API outage.
        """
        if not await self._pods_on(node):
            await self._label([node], wanted=False)

    async def _pods_on(self, node: str) -> list[Json]:
        selector = {"labels": f"{OWNER_UID}={self.owner.uid}", "fields": f"spec.nodeName={node}"}
        return await self.cluster.kube.list(POD, self.context.namespace, **selector)

    async def why_absent(self, node: str) -> str:
        pods = await self._pods_on(node)
        if not pods:
            return f"it has no pod there; see: kubectl -n {self.context.namespace} describe daemonset"
        container = dig(pods[0], "status", "containerStatuses", default=[{}])[0]
        state = dig(container, "state", "waiting", "reason") or dig(pods[0], "status", "phase")
        return f"its pod {pods[0]['metadata']['name']} is {state}"
