"""A hook's command as a Job, which never runs twice.

The Job is made suspended, then noted in a ConfigMap, and only then let go. So one that is missing although it was noted
may have run, and one that was not noted has not.
"""

from dataclasses import dataclass
from datetime import timedelta

from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.node.agents import Agents
from slipway_operator.core.commands import HookCommand, argv_for
from slipway_operator.core.kinds import CONFIG_MAP, JOB, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID, annotate, annotations_of, condition_of, digest, is_true, name_of
from slipway_operator.core.progress import Outcome

HOOK = "slipway.dev/hook"
"""Label on a hook's Job: which command it is an attempt at."""
_NOTE = "slipway.dev/hook-job"
_HELD = "slipway.dev/held"
_SUCCEEDED = "succeeded"


def is_running(job: Json) -> bool:
    return not (_has_ended(job) or _HELD in annotations_of(job))


def _has_ended(job: Json) -> bool:
    return is_true(job, "Complete") or is_true(job, "Failed")


async def remove_job_notes(context: Context, owner: Ref) -> None:
    for note in await context.kube.list(CONFIG_MAP, context.namespace, labels=f"{_NOTE},{OWNER_UID}={owner.uid}"):
        await context.kube.delete(Ref.to(CONFIG_MAP, note))


@dataclass
class HookJob:
    agents: Agents
    command: HookCommand
    node: str
    key: object
    attempt: int
    deadline: timedelta
    started: bool = False

    @property
    def _label(self) -> str:
        return digest([self.agents.owner.uid, self.key], 16)

    async def observe(self, *, stop: bool) -> Outcome | str:
        kube = self.agents.cluster.kube
        namespace = self.agents.context.namespace
        name = f"slipway-hook-{self._label}-{self.attempt}"
        note = await self.agents.context.kube.get(CONFIG_MAP, f"slipway-job-{self._label}", namespace)
        noted = note["data"] if note else {}
        jobs = await kube.list(JOB, namespace, labels=f"{HOOK}={self._label}")
        self.started = self.started or name in noted
        if _SUCCEEDED in noted or any(is_true(job, "Complete") for job in jobs):
            self.started = True
            await self._note(note, _SUCCEEDED)
            return Outcome()
        # An earlier attempt that still runs comes first, since it may yet succeed.
        job = next(filter(is_running, jobs), None) or next((job for job in jobs if name_of(job) == name), None)
        if job is None and name in noted:
            return Outcome.failure(
                f"Job {namespace}/{name} was deleted, so its outcome is unknown.\nSee what it did, then retry or skip."
            )
        if stop and (job is None or _HELD in annotations_of(job)):
            return Outcome(result="stopped")
        job = job or await kube.ensure(JOB, self._new_job(name))
        name = name_of(job)
        await self._note(note, name)
        if _HELD in annotations_of(job):
            await kube.edit(
                Ref.to(JOB, job), lambda _: annotate({_HELD: None}) | {"spec": {"suspend": False}}, known=job
            )
        self.started = True
        if not _has_ended(job):
            return f"Job {namespace}/{name} to end"
        why = condition_of(job, "Failed").get("reason")
        return Outcome.failure(f"its Job failed ({why}).\nFor the output, run: kubectl -n {namespace} logs job/{name}")

    async def _note(self, note: Json | None, fact: str) -> None:
        context = self.agents.context
        data = {"data": {fact: ""}}
        labels = {OWNER_UID: self.agents.owner.uid, _NOTE: ""}
        new = CONFIG_MAP.new(f"slipway-job-{self._label}", context.namespace, labels=labels) | data
        note = note or await context.kube.ensure(CONFIG_MAP, new)
        await context.kube.edit(Ref.to(CONFIG_MAP, note), lambda _: data, known=note)

    def _new_job(self, name: str) -> Json:
        """It gets one pod. Under the default podReplacementPolicy, a pod that is deleted fails it at once."""
        template = self.command.job.wire() if self.command.job else {}
        # Kubernetes would otherwise expand $(VARIABLE) in the arguments.
        argv = [word.replace("$", "$$") for word in argv_for(self.command.command, self.node)]
        container = {key: template.pop(key) for key in ("image", "env", "volumeMounts") if key in template}
        pod = template | {"restartPolicy": "Never", "containers": [container | {"name": "hook", "command": argv}]}
        spec = {
            "suspend": True,
            "backoffLimit": 0,
            "activeDeadlineSeconds": max(1, int(self.deadline.total_seconds())),
            "template": {"metadata": {"labels": {"app.kubernetes.io/name": "slipway-hook"}}, "spec": pod},
        }
        labels = {OWNER_UID: self.agents.owner.uid, HOOK: self._label}
        return JOB.new(name, self.agents.context.namespace, labels=labels, annotations={_HELD: ""}) | {"spec": spec}
