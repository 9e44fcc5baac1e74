"""One attempt at one of a hook's commands, and the record of which hooks are still to be undone."""

from dataclasses import dataclass
from functools import cached_property

from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.node.agents import Agents, Task
from slipway_operator.core.commands import HookCommand, argv_for, hook_step
from slipway_operator.core.kinds import CONFIG_MAP, JOB, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.node_task import NodeTaskSpec, RunCommand
from slipway_operator.core.objects import OWNER_UID, condition_of, digest, is_true
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome
from slipway_operator.kube.waits import Subject

HOOK = "slipway.dev/hook"
"""Label on a hook's Job: which command it is an attempt at."""
_KEY = "hook.json"


def has_ended(job: Json) -> bool:
    return is_true(job, "Complete") or is_true(job, "Failed")


@dataclass
class Attempt:
    agents: Agents
    command: HookCommand
    node: str
    key: object
    """Tells this command from the resource's others. Once any attempt under a key succeeded, none runs again."""
    attempt: int
    policy: Policy
    started: bool = False

    @cached_property
    def _task(self) -> Task:
        action = RunCommand(title=self.command.name, argv=argv_for(self.command.command, self.node))
        spec = NodeTaskSpec(
            node_name=self.node,
            action=action.name,
            arguments=action.wire(),
            step=hook_step(self.agents.owner.uid, self.key),
            attempt=self.attempt,
            concurrent=f"command/{self.node}" in self.policy.override,
        )
        return Task(self.agents, spec)

    @property
    def subjects(self) -> list[Subject]:
        return [Subject(JOB, self.agents.context.namespace, labels=HOOK)] if self.command.job else self._task.subjects

    async def observe(self, *, stop: bool = False) -> Outcome | str:
        """Start it if need be. Returns how it ended, or what it is waiting for. `stop` starts nothing."""
        if self.command.job:
            return await self._observe_job(stop)
        task = self._task
        if outcome := await task.advance(stop=stop):
            return outcome
        if not task.is_unheard:
            return task.status.message or self.command.name
        if task.absence:
            advice = "" if task.absence.outdated else self.agents.context.agents.pull_advice.removesuffix(".")
            return f"the agent on {self.node}: {task.absence.text}. {advice}".removesuffix(". ")
        return f"the agent on {self.node}"

    async def _observe_job(self, stop: bool) -> Outcome | str:
        kube = self.agents.cluster.kube
        namespace = self.agents.context.namespace
        label = digest([self.agents.owner.uid, self.key], 16)
        jobs = await kube.list(JOB, namespace, labels=f"{HOOK}={label}")
        if any(is_true(job, "Complete") for job in jobs):
            return Outcome()
        name = f"slipway-hook-{label}-{self.attempt}"
        job = next((job for job in jobs if not has_ended(job) or job["metadata"]["name"] == name), None)
        if job is None and self.started:
            return Outcome.failure(f"Job {namespace}/{name} was deleted, so its outcome is unknown")
        if job is None and stop:
            return Outcome(result="stopped")
        if job is None:
            job = await kube.ensure(JOB, self._new_job(name, label))
        name = job["metadata"]["name"]
        self.started = name.endswith(f"-{self.attempt}")
        if not has_ended(job):
            return f"Job {namespace}/{name} to end"
        why = condition_of(job, "Failed").get("reason")
        return Outcome.failure(f"its Job failed ({why}).\nFor the output, run: kubectl -n {namespace} logs job/{name}")

    def _new_job(self, name: str, label: str) -> Json:
        """It gets one pod, since a command never repeats unasked."""
        template = self.command.job.wire() if self.command.job else {}
        # Kubernetes would otherwise expand $(VARIABLE) in the arguments.
        argv = [word.replace("$", "$$") for word in argv_for(self.command.command, self.node)]
        container = {key: template.pop(key) for key in ("image", "env", "volumeMounts") if key in template}
        pod = template | {"restartPolicy": "Never", "containers": [container | {"name": "hook", "command": argv}]}
        spec = {
            "backoffLimit": 0,
            "activeDeadlineSeconds": max(1, int(self.policy.command_timeout.total_seconds())),
            "template": {"metadata": {"labels": {"app.kubernetes.io/name": "slipway-hook"}}, "spec": pod},
        }
        labels = {OWNER_UID: self.agents.owner.uid, HOOK: label}
        return JOB.new(name, self.agents.context.namespace, labels=labels) | {"spec": spec}


class OpenHook(Model):
    name: str
    node: str
    stage: str = ""
    """Empty for one that runs once for the rollout."""
    undo: list[HookCommand] = []
    had_before: bool = True
    """Version 0.2.0 also noted a hook that has no `before`, and so nothing to undo."""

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
        return sorted(
            hooks, key=lambda hook: (bool(hook.stage), hook.node if hook.stage else "", hook.name), reverse=True
        )

    def _ref(self, hook: OpenHook) -> Ref:
        key = digest([self.owner.uid, hook.name, hook.node, bool(hook.stage)], 20)
        return Ref(kind=CONFIG_MAP, namespace=self.context.namespace, name=f"slipway-hook-{key}")
