"""Agents from the worker's side, and `Task`, the one client of their NodeTasks."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from secrets import token_hex
from typing import Literal, NamedTuple, Self, cast

from slipway_operator.activities import bundles
from slipway_operator.activities.context import Cluster, Context, NotYet
from slipway_operator.core.agent_pods import CANNOT_PULL, WRONG_HASH, agent_daemon_set, bundle_in
from slipway_operator.core.kinds import DAEMON_SET, EVENT, NODE, POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import (
    CHECK_IDLE,
    NODE_TASK,
    NodeTaskSpec,
    NodeTaskStatus,
    new_task,
    task_status,
    tasks_of,
)
from slipway_operator.core.nodes import AGENT_PREFIX, agent_mark, outage_of, set_agent
from slipway_operator.core.objects import (
    OWNER_UID,
    condition_of,
    controller_of,
    dig,
    digest,
    fit,
    full_name,
    is_deleting,
    labels_of,
    name_of,
)
from slipway_operator.core.progress import Outcome
from slipway_operator.kube.client import path_of
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

_LONGEST_NAME = 200
"""Its pods and its ControllerRevisions are named after a DaemonSet, with a suffix."""


class Presence(NamedTuple):
    uid: str
    agent_marks: frozenset[str]
    outage: str


def _presence(node: Json) -> Presence:
    marks = frozenset(key for key in labels_of(node) if key.startswith(AGENT_PREFIX))
    return Presence(node["metadata"]["uid"], marks, outage_of(node))


NODE_PRESENCE = Subject(NODE, mark=_presence)
"""Wakes a wait when a node leaves, is replaced, stops or starts being Ready, or gains or loses an agent."""


class Absence(NamedTuple):
    """Why an agent has not taken its task."""

    cause: Literal["pod", "image", "bundle", "no room", "refused", "no pod"]
    text: str
    outdated: Ref | None = None
    """A DaemonSet whose pod cannot start, though one that this worker makes might."""


def _reported(task: Json) -> NodeTaskStatus | None:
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
        return Subject(NODE_TASK, self.context.namespace, mark=_reported)

    async def list_tasks(self, node: str = "") -> list[Json]:
        return await self.cluster.kube.list(NODE_TASK, self.context.namespace, labels=self._labels(node))

    async def remove_tasks(self, node: str = "") -> None:
        """Call it only for nodes that are known to be idle, since deleting a task does not stop its command."""
        selector = {"labelSelector": self._labels(node)}
        await self.cluster.kube.request("DELETE", path_of(NODE_TASK, self.context.namespace), params=selector)

    def _labels(self, node: str) -> str:
        return tasks_of(self.owner.uid, node) if node else f"{OWNER_UID}={self.owner.uid}"

    async def presences(self) -> dict[str, Presence]:
        return cast(dict[str, Presence], await self.cluster.waits.marks(NODE_PRESENCE))

    async def outage_of(self, node: str) -> str:
        """A sentence if the watch shows the node as not Ready."""
        known = (await self.presences()).get(node)
        return known.outage if known else ""

    async def start(self, nodes: Iterable[str] = ()) -> bool:
        """Returns whether any of the nodes lacked its agent. If none did, it makes no request."""
        await self._ensure_daemon_set()
        return await self._label(nodes, wanted=True)

    async def keep_only(self, nodes: Collection[str]) -> None:
        await self._label([name for name in await self.presences() if name not in nodes], wanted=False)

    async def _label(self, nodes: Iterable[str], *, wanted: bool) -> bool:
        known = await self.presences()
        mark = agent_mark(self.owner.uid)
        wrong = [name for name in nodes if name not in known or (mark in known[name].agent_marks) != wanted]
        refs = [Ref(kind=NODE, name=name) for name in wrong]
        await self.cluster.kube.overwrite_each(refs, set_agent(self.owner.uid, wanted))
        return bool(refs)

    async def _ensure_daemon_set(self) -> None:
        if self.owner.uid in (await self.cluster.waits.marks(self.subject)).values():
            return
        name = f"controller-agent-{self.owner.name}"
        if self.owner.kind.name != "Operation":
            name = f"slipway-agent-{self.owner.name}-{digest(self.owner.uid, 6)}"
        name = fit(name, _LONGEST_NAME)
        bundle = bundles.bundle_for(self.context.agents)
        owned = {}
        if self.cluster is self.context.home and not self.owner.namespace:
            owner = await self.context.kube.read(self.owner)
            if owner and not is_deleting(owner):
                owned = {"ownerReferences": [self.owner.as_owner()]}
        if bundle:
            config_map = bundle.config_map(self.owner.uid, self.context.namespace)
            config_map["metadata"] |= owned
            await bundles.publish(self.cluster.kube, config_map)
        daemon_set = agent_daemon_set(name, self.owner.uid, self.context.agents, bundle)
        daemon_set["metadata"] |= owned
        if labels_of(await self.cluster.kube.ensure(DAEMON_SET, daemon_set)).get(OWNER_UID) != self.owner.uid:
            raise NotYet(
                f"the DaemonSet {name} belongs to an earlier resource of this name, which may still be cleaning up. "
                f"If it stays, run: kubectl delete daemonset --namespace {self.context.namespace} {name}"
            )

    async def stop(self) -> None:
        kube = self.cluster.kube
        for daemon_set in await kube.list(DAEMON_SET, self.context.namespace, labels=f"{OWNER_UID}={self.owner.uid}"):
            await kube.delete(Ref.to(DAEMON_SET, daemon_set))
        await bundles.withdraw(kube, self.context.namespace, self.owner.uid)
        labelled = kube.each(NODE, labels=agent_mark(self.owner.uid), metadata_only=True)
        refs = [Ref(kind=NODE, name=name_of(node)) async for node in labelled]
        await kube.overwrite_each(refs, set_agent(self.owner.uid, False))

    async def mend(self, node: str, absence: Absence) -> None:
        """Remove the broken DaemonSet or label, which the next `start` puts back. Commands outlive their agent."""
        if absence.outdated:
            await self.cluster.kube.delete(absence.outdated)
        elif absence.cause == "no pod":
            # The DaemonSet controller acts on changes only, and can miss one while it catches up after an API outage.
            await self._label([node], wanted=False)

    async def _pods_on(self, node: str) -> list[Json]:
        selector = {"labels": f"{OWNER_UID}={self.owner.uid}", "fields": f"spec.nodeName={node}"}
        return await self.cluster.kube.list(POD, self.context.namespace, **selector)

    async def why_absent(self, node: str) -> Absence:
        pods = await self._pods_on(node)
        if pods:
            return await self._why_not_running(min(pods, key=is_deleting))
        kube = self.cluster.kube
        namespace = self.context.namespace
        for pod in await kube.list(POD, namespace, labels=f"{OWNER_UID}={self.owner.uid}", fields="spec.nodeName="):
            if {"key": "metadata.name", "operator": "In", "values": [node]} in _required_fields(pod):
                return Absence(
                    "no room",
                    f"its pod does not fit there: {condition_of(pod, 'PodScheduled').get('message', '')[:300]}",
                )
        for daemon_set in await kube.list(DAEMON_SET, namespace, labels=f"{OWNER_UID}={self.owner.uid}"):
            refusals = f"involvedObject.uid={daemon_set['metadata']['uid']},reason=FailedCreate"
            with suppress(KubeError):
                for event in (await kube.list(EVENT, namespace, fields=refusals))[-1:]:
                    return Absence(
                        "refused", f"its pod was refused: {event['message'].rpartition('forbidden: ')[2][:300]}"
                    )
        return Absence(
            "no pod", "it has no pod there. Check that the node runs Linux, and that the controller manager is up"
        )

    async def _why_not_running(self, pod: Json) -> Absence:
        container = dig(pod, "status", "containerStatuses", default=[{}])[0]
        state = dig(container, "state", "waiting", "reason") or dig(pod, "status", "phase")
        kube = self.cluster.kube
        namespace = self.context.namespace
        made_by = controller_of(pod)
        daemon_set = (
            Ref(kind=DAEMON_SET, name=made_by["name"], namespace=namespace, uid=made_by["uid"]) if made_by else None
        )
        if state in CANNOT_PULL:
            # The DaemonSet has the image as it was set. An admission webhook may have rewritten the pod's.
            template = dig(daemon_set and await kube.read(daemon_set), "spec", "template", default=pod)
            image = template["spec"]["containers"][0]["image"]
            outdated = daemon_set if image != self.context.agents.pulled else None
            return Absence("image", f"the image {image} cannot be pulled", outdated)
        if (bundle := bundle_in(pod)) and state != "Running":
            if dig(container, "lastState", "terminated", "exitCode") == WRONG_HASH:
                return Absence("bundle", f"the ConfigMap {namespace}/{bundle} does not match its hash", daemon_set)
            if bundle not in await bundles.published(kube, namespace, self.owner.uid):
                return Absence("bundle", f"the ConfigMap {namespace}/{bundle} is missing", daemon_set)
        return Absence("pod", f"its pod {name_of(pod)} is {state}")


class Task:
    """One NodeTask, from its creation to its end. It needs no plan, so cleaning up uses it too."""

    def __init__(self, agents: Agents, spec: NodeTaskSpec) -> None:
        self._agents = agents
        self._kube = agents.cluster.kube
        self._manifest = new_task(spec, agents.owner.uid, agents.context.namespace)
        self.spec = spec
        self.ref = Ref.to(NODE_TASK, self._manifest)
        self.sent = False
        self.status = NodeTaskStatus()
        self.absence: Absence | None = None

    @classmethod
    def idle_check(cls, agents: Agents, node: str, *, concurrent: bool = False) -> Self:
        """A new task each time, since an earlier answer says nothing of now."""
        step = f"{agents.owner.uid}-{CHECK_IDLE}-{token_hex(5)}"
        return cls(agents, NodeTaskSpec(node_name=node, action=CHECK_IDLE, step=step, concurrent=concurrent))

    @property
    def subjects(self) -> list[Subject]:
        agents = self._agents
        return [
            agents.tasks._replace(name=self.ref.name),
            agents.subject,
            NODE_PRESENCE._replace(name=self.spec.node_name),
        ]

    @property
    def outcome(self) -> Outcome:
        """Of a task that has ended."""
        status = self.status
        return Outcome(
            result="done" if status.phase == "Succeeded" else "failed",
            message=status.message,
            exit_code=status.exit_code,
            output=status.output,
            data=status.result,
        )

    async def watched(self) -> NodeTaskStatus | None:
        """As the watch saw it, which may lag. A task that has ended never changes, so that needs no fresh read."""
        marks = await self._agents.cluster.waits.marks(self._agents.tasks)
        if full_name(self._manifest) not in marks:
            return None
        return cast(NodeTaskStatus | None, marks[full_name(self._manifest)]) or NodeTaskStatus()

    async def read(self) -> Json | None:
        if task := await self._kube.read(self.ref):
            self.status = task_status(task)
        return task

    async def send(self) -> Json:
        """Creates it, unless it exists."""
        task = await self._kube.ensure(NODE_TASK, self._manifest)
        self.sent = True
        self.status = task_status(task)
        return task

    async def withdraw(self, task: Json) -> bool:
        """False means that an agent has claimed it, and so it runs to its end."""
        return task_status(task).phase == "Pending" and await self._kube.withdraw(NODE_TASK, task)

    async def advance(self, *, stop: bool = False) -> Outcome | None:
        """One look, for a caller that has its own wait. None: it has not ended. With `stop`, nothing is started."""
        node = self.spec.node_name
        if node not in await self._agents.presences():
            return Outcome(result="gone", message=f"{node} has left the cluster")
        task = await self.read()
        if stop and (task is None or await self.withdraw(task)):
            return Outcome(result="stopped")
        if task is None:
            await self.send()
        if self.status.ended:
            return self.outcome
        await self._agents.start([node])
        self.absence = None
        if task and self.is_unheard and (absence := await self._agents.why_absent(node)).cause in ("image", "bundle"):
            self.absence = absence
            await self._agents.mend(node, absence)
        return None

    @property
    def is_unheard(self) -> bool:
        """No agent has claimed it, or said what it waits for."""
        return self.status.phase == "Pending" and not self.status.message


def _required_fields(pod: Json) -> list[Json]:
    """How the DaemonSet controller names a pod's node until the scheduler binds it."""
    required = dig(pod, "spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return [field for term in dig(required, "nodeSelectorTerms", default=[]) for field in term.get("matchFields", [])]
