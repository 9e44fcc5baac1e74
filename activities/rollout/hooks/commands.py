"""One attempt at one of a hook's commands, and the record of which hooks are still to be undone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.hooks.jobs import HOOK, HookJob
from slipway_operator.activities.rollout.node.agents import Agents, Task
from slipway_operator.core.commands import HookCommand, OnceHook, argv_for, hook_step, undo_sha256
from slipway_operator.core.decisions import log_of
from slipway_operator.core.kinds import CONFIG_MAP, JOB, Ref
from slipway_operator.core.model import Model
from slipway_operator.core.node_task import NodeTaskSpec, RunCommand, task_status
from slipway_operator.core.objects import OWNER_UID, digest, labels_of
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome
from slipway_operator.core.text import some
from slipway_operator.kube.waits import Subject

_KEY = "hook.json"


@dataclass
class Attempt:
    agents: Agents
    command: HookCommand
    node: str
    key: object
    """Tells this command from the resource's others. Once any attempt under a key succeeded, none runs again."""
    attempt: int
    policy: Policy
    hosts: Sequence[str] | None = None
    """For a hook that runs once: the nodes that may run it, best first. None: only `node` will do."""
    started: bool = False
    task: Task | None = None

    @cached_property
    def _job(self) -> HookJob:
        return HookJob(self.agents, self.command, self.node, self.key, self.attempt, self.policy.command_timeout)

    @property
    def host(self) -> str:
        """Where it runs, if that is on a node."""
        return self.task.spec.node_name if self.task else ""

    @property
    def subjects(self) -> list[Subject]:
        if self.command.job:
            return [Subject(JOB, self.agents.context.namespace, labels=HOOK)]
        task, agents, presence = self._task_on(self.node).subjects
        return [task, agents, presence if self.hosts is None else presence._replace(name="")]

    async def observe(self, *, stop: bool = False) -> Outcome | str:
        """Start it if need be. Returns how it ended, or what it is waiting for. `stop` starts nothing."""
        if self.command.job:
            seen = await self._job.observe(stop=stop)
            self.started = self._job.started
            return seen
        host = self.node if self.hosts is None else await self._choose_host(self.hosts)
        if isinstance(host, Outcome):
            return host
        task = self.task = self.task if self.task and self.host == host else self._task_on(host)
        outcome = await task.advance(stop=stop)
        self.started = self.started or task.status.phase != "Pending"
        if outcome and not (outcome.result == "gone" and self.hosts is not None):
            return outcome
        if not task.is_unheard:
            return task.status.message or self.command.name
        if task.absence:
            advice = "" if task.absence.outdated else self.agents.context.agents.pull_advice.removesuffix(".")
            return f"the agent on {host}: {task.absence.text}. {advice}".removesuffix(". ")
        return f"the agent on {host}"

    async def _choose_host(self, hosts: Sequence[str]) -> str | Outcome:
        """A task that an agent has claimed stays where it is. Any other goes to a node that is there, and Ready."""
        mine = self._task_on(self.node)
        tries = [task for task in await self.agents.list_tasks() if task["spec"]["step"] == mine.spec.step]
        current = next((task for task in tries if task["spec"]["attempt"] == self.attempt), None)
        known = await self.agents.presences()
        for task in tries:
            host = task["spec"]["nodeName"]
            status = task_status(task)
            if status.phase == "Succeeded" or (task is current and status.phase != "Pending"):
                self.started = True
                self.task = self._task_on(host)
                self.task.status = status
                if status.ended:
                    return self.task.outcome
                return (
                    host
                    if host in known
                    else Outcome.failure(f"{host} has left the cluster, so its outcome is unknown")
                )
        # Only the node of an earlier attempt can wait for that one, and knows whether it succeeded.
        tried = {self.host, *(task["spec"]["nodeName"] for task in tries)}
        there = sorted((host for host in hosts if host in known), key=lambda h: (bool(known[h].outage), h not in tried))
        if current and there[:1] != [current["spec"]["nodeName"]] and not await mine.withdraw(current):
            return await self._choose_host(hosts)
        nodes = some(hosts)
        return there[0] if there else Outcome.failure(f"no node can run it: {nodes} left the cluster")

    def _task_on(self, host: str) -> Task:
        action = RunCommand(title=self.command.name, argv=argv_for(self.command.command, host))
        spec = NodeTaskSpec(
            node_name=host,
            action=action.name,
            arguments=action.wire(),
            step=hook_step(self.agents.owner.uid, self.key),
            attempt=self.attempt,
            concurrent=f"command/{host}" in self.policy.override,
        )
        return Task(self.agents, spec)


class OpenHook(Model):
    name: str
    node: str
    stage: str = ""
    """Empty for one that runs once for the rollout."""
    undo: list[HookCommand] = []
    had_before: bool = True
    """A hook that runs once and has no `before` is noted too, so that its `after` runs only once."""
    stand_ins: list[str] = []
    """As in `OnceHook`."""
    shared: bool = False
    """Its rollout is listed among those that rely on the hook. Earlier releases kept no such list."""

    @classmethod
    def once(cls, hook: OnceHook) -> Self:
        undo = hook.undo if hook.before else []
        return cls(
            name=hook.name,
            node=hook.node,
            undo=undo,
            had_before=bool(hook.before),
            stand_ins=hook.stand_ins,
            shared=True,
        )

    def __str__(self) -> str:
        return f"{self.name} on {self.node}" if self.stage else self.name


@dataclass(frozen=True)
class OpenHooks:
    """The hooks whose `before` has run and whose `after` has not.

    Each is a ConfigMap that is written ahead of the command and holds the way back, so it outlasts plan and records.
    """

    context: Context
    owner: Ref

    async def open(self, hook: OpenHook) -> bool:
        """Whether it was not open before."""
        if await self.is_open(hook):
            return False
        ref = self._ref(hook)
        labels = {OWNER_UID: self.owner.uid, HOOK: ""}
        stored = CONFIG_MAP.new(ref.name, ref.namespace, labels=labels) | {"data": {_KEY: hook.model_dump_json()}}
        await self.context.kube.ensure(CONFIG_MAP, stored)
        return True

    async def is_open(self, hook: OpenHook) -> bool:
        return await self.context.kube.read(self._ref(hook)) is not None

    async def close(self, hook: OpenHook) -> None:
        await self.context.kube.delete(self._ref(hook))

    async def innermost_first(self) -> list[OpenHook]:
        labels = f"{HOOK},{OWNER_UID}={self.owner.uid}"
        stored = await self.context.kube.list(CONFIG_MAP, self.context.namespace, labels=labels)
        hooks = [OpenHook.model_validate_json(each["data"][_KEY]) for each in stored]
        owner = await self.context.kube.read(self.owner) if any(hook.undo for hook in hooks) else None
        if owner and (log := log_of(owner)) and log.plan_sha256:
            # An `undo` that was not in the plan does not run, and its hook is reported as not undone.
            hooks = [hook if undo_sha256(hook.undo) in log.undo_sha256 else hook.but(undo=[]) for hook in hooks]
        return sorted(
            hooks, key=lambda hook: (bool(hook.stage), hook.node if hook.stage else "", hook.name), reverse=True
        )

    async def opened_alone_by_others(self, name: str) -> list[str]:
        """The uids of the other resources that have this hook in effect, and are on no list of its users."""
        labels = f"{HOOK},{OWNER_UID}!={self.owner.uid}"
        return [
            labels_of(each)[OWNER_UID]
            for each in await self.context.kube.list(CONFIG_MAP, self.context.namespace, labels=labels)
            if (hook := OpenHook.model_validate_json(each["data"][_KEY])).name == name
            and hook.had_before
            and not (hook.stage or hook.shared)
        ]

    def _ref(self, hook: OpenHook) -> Ref:
        key = digest([self.owner.uid, hook.name, hook.node, bool(hook.stage)], 20)
        return Ref(kind=CONFIG_MAP, namespace=self.context.namespace, name=f"slipway-hook-{key}")
