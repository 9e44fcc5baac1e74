"""Running a node's upgrader pod: once for each attempt, never stopped midway, and never taken for another's.

On a control plane the upgrader deletes CoreDNS's ConfigMap, and puts it back only if kubeadm succeeds. EKS Anywhere
restarts the container until it does. Slipway repeats nothing unasked, so it keeps a copy.
"""

from contextlib import suppress
from datetime import datetime, timedelta

from slipway_operator.activities.context import NotYet
from slipway_operator.activities.eks_anywhere import plan
from slipway_operator.activities.eks_anywhere.models import EKSA_SYSTEM
from slipway_operator.activities.eks_anywhere.plan import UPGRADER_PODS, PlannedMachine, StageWork, pod_ref
from slipway_operator.activities.eks_anywhere.status import UpgraderReport, container_states, phase_of
from slipway_operator.activities.rollout.node.run import GIVEN_UP, NodeRun, WaitReason
from slipway_operator.activities.rollout.node.steps import before_disruption
from slipway_operator.core.kinds import CONFIG_MAP, POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import (
    OWNER_UID,
    annotations_of,
    condition_of,
    dig,
    finalizers_of,
    is_deleting,
    labels_of,
    name_of,
    remove_finalizer,
)
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome
from slipway_operator.core.text import last_lines
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import changes_to

COREDNS = Ref(kind=CONFIG_MAP, namespace="kube-system", name="coredns")
COPY = Ref(kind=CONFIG_MAP, namespace=EKSA_SYSTEM, name="coredns-before-upgrade")
_STAGE = "slipway.dev/stage"
_ATTEMPT = "slipway.dev/attempt"
_FINALIZER = "slipway.dev/upgrader"
"""Keeps even a pod that is deleted by force until its kubelet has said that it has ended."""


async def _copy_coredns(kube: Kube) -> None:
    if original := await kube.read(COREDNS):
        await kube.apply(CONFIG_MAP, _as(COPY, original))


async def _restore_coredns(kube: Kube) -> None:
    """Puts CoreDNS's ConfigMap back, unless a control plane's upgrader runs, which would fail on finding it."""
    if (copy := await kube.read(COPY)) is None:
        return
    pods = await kube.list(POD, EKSA_SYSTEM, labels=UPGRADER_PODS)
    # A pod of Slipway's loses its finalizer early only when a person has given up on it.
    awaited = [pod for pod in pods if OWNER_UID not in labels_of(pod) or _FINALIZER in finalizers_of(pod)]
    if not any(phase_of(pod) in ("unstarted", "busy") and _is_on_a_control_plane(pod) for pod in awaited):
        await kube.ensure(CONFIG_MAP, _as(COREDNS, copy))
        await kube.delete(Ref.to(CONFIG_MAP, copy))


def _is_on_a_control_plane(pod: Json) -> bool:
    return any(volume["name"] == "kube-vip" for volume in pod["spec"].get("volumes", []))


def _as(ref: Ref, source: Json) -> Json:
    head = CONFIG_MAP.new(ref.name, ref.namespace, labels=labels_of(source), annotations=annotations_of(source))
    return head | {key: source[key] for key in ("data", "binaryData") if key in source}


async def image_for(kube: Kube, version: str) -> str:
    if image := dig(await kube.read(plan.IMAGES), "data", version):
        return str(image).strip()
    raise NotYet(f"ConfigMap {EKSA_SYSTEM}/{plan.IMAGES.name} names no upgrader image under the key {version}. Add it")


def _is_ours(run: NodeRun, pod: Json) -> bool:
    return (labels_of(pod).get(OWNER_UID), annotations_of(pod).get(_STAGE)) == (run.plan.owner.uid, run.stage.name)


async def _make_way(kube: Kube, pod: Json) -> WaitReason:
    """Remove an earlier pod of the name, unless it is still changing the node."""
    if phase_of(pod) == "busy":
        advice = f"If it never will, run in the workload cluster: kubectl -n {EKSA_SYSTEM} delete pod {name_of(pod)}"
        return WaitReason(f"an earlier pod {EKSA_SYSTEM}/{name_of(pod)} to end", blocking=True, advice=advice)
    await _withdraw(kube, pod)
    return WaitReason(f"an earlier pod {EKSA_SYSTEM}/{name_of(pod)} to be deleted")


async def _withdraw(kube: Kube, pod: Json) -> bool:
    """False if the pod has changed since it was read. It stays until its kubelet has confirmed the deletion."""
    if is_withdrawn := is_deleting(pod) or await kube.withdraw(POD, pod):
        await _release(kube, pod)
    return is_withdrawn


async def _release(kube: Kube, pod: Json) -> None:
    await kube.edit(Ref.to(POD, pod), lambda current: remove_finalizer(current, _FINALIZER), known=pod)


async def clear_leftover(run: NodeRun) -> Outcome:
    """Removes another upgrade's pod before the drain, which must neither evict that pod nor be held up by it."""
    ref = pod_ref(run.node)

    async def look() -> WaitReason | Outcome:
        pod = await run.cluster.kube.read(ref)
        return Outcome() if pod is None or _is_ours(run, pod) else await _make_way(run.cluster.kube, pod)

    return await run.wait(look, changes_to(ref), limit=lambda policy: policy.command_timeout)


class UpgraderRun:
    """One attempt at a node's pod. A later attempt leaves out the containers that have succeeded."""

    def __init__(self, run: NodeRun) -> None:
        self._run = run
        self._kube = run.cluster.kube
        self._ref = pod_ref(run.node)
        self._report = UpgraderReport()
        self._started = False
        self._silent_since: datetime | None = None

    async def perform(self) -> Outcome:
        outcome = await self._attempt()
        if self._run.plan.nodes[self._run.node].control_plane:
            await _restore_coredns(self._kube)
        return outcome

    async def _attempt(self) -> Outcome:
        run = self._run
        if progress := await run.record.progress():
            self._report = UpgraderReport.model_validate(progress.data)
        pod = await self._kube.read(self._ref)
        is_due = (
            self._remaining() and self._report.attempt != run.node_state.attempt and not (pod and self._follows(pod))
        )
        if is_due and (outcome := await before_disruption(run)).result != "done":
            return outcome
        outcome = await run.wait(self._look, changes_to(self._ref), limit=self._limit, interruptible=False)
        pod = await self._kube.read(self._ref) if outcome.result == "failed" else None
        if pod is None or not _is_ours(run, pod) or phase_of(pod) in ("failed", "succeeded"):
            return outcome
        if phase_of(pod) == "unstarted" and await _withdraw(self._kube, pod):
            return outcome.adding(". The pod was withdrawn")
        return outcome if outcome is GIVEN_UP else outcome.adding(". The pod was not stopped; a retry waits for it")

    def _limit(self, policy: Policy) -> timedelta:
        """The wait is cut short if the kubelet stays away, since then nothing more is reported about the pod."""
        limit = policy.command_timeout if self._started else policy.agent_timeout
        if self._silent_since is None:
            return limit
        until_silence = max(0, int((self._silent_since - self._run.since).total_seconds()))
        return min(limit, timedelta(seconds=until_silence) + policy.ready_timeout)

    async def _look(self) -> WaitReason | Outcome:
        run = self._run
        if (node := await run.read_node()) is None:
            return run.gone()
        ready = condition_of(node, "Ready")
        since = ready.get("lastTransitionTime") if ready.get("status") != "True" else None
        self._silent_since = datetime.fromisoformat(since) if since else None
        pod = await self._kube.read(self._ref)
        if pod and self._follows(pod):
            return await self._judge(pod)
        if not self._remaining():
            return Outcome()
        if self._report.attempt == run.node_state.attempt:
            return self._deleted()
        if run.controls.stop:
            return Outcome(result="stopped")
        return await _make_way(self._kube, pod) if pod else await self._judge(await self._create())

    def _deleted(self) -> Outcome:
        return Outcome.failure(f"pod {self._ref.name} was deleted before it ended. Check the node before a retry")

    def _follows(self, pod: Json) -> bool:
        """Whether to follow this pod. An earlier attempt's is followed too, if it has succeeded or still may."""
        if not _is_ours(self._run, pod):
            return False
        attempt = self._run.node_state.attempt
        report = self._report
        if report.attempt == attempt:
            return bool(report.pod_uid == pod["metadata"]["uid"])
        may_succeed = phase_of(pod) == "succeeded" or (phase_of(pod) == "busy" and not is_deleting(pod))
        return annotations_of(pod).get(_ATTEMPT) == str(attempt) or may_succeed

    def _remaining(self) -> set[str]:
        work = StageWork.of(self._run.stage)
        return set(work.containers) - set(work.done_earlier) - self._report.done

    async def _create(self) -> Json:
        run = self._run
        spec = PlannedMachine.of(run.plan, run.node).spec
        image = await image_for(run.engine.kube, spec.kubernetes_version)
        control_plane = run.plan.nodes[run.node].control_plane
        if control_plane:
            await _copy_coredns(self._kube)
        only = self._remaining() | {plan.CLEANER} - self._report.done
        pod = plan.upgrader_pod(run.node, image, spec, control_plane=control_plane, only=only)
        pod["metadata"]["finalizers"] = [_FINALIZER]
        pod["metadata"]["labels"][OWNER_UID] = run.plan.owner.uid
        pod["metadata"]["annotations"] = {_STAGE: run.stage.name, _ATTEMPT: str(run.node_state.attempt)}
        return await self._kube.create(POD, pod)

    async def _judge(self, pod: Json) -> WaitReason | Outcome:
        states = container_states(pod)
        phase = phase_of(pod)
        report = UpgraderReport(
            pod_uid=pod["metadata"]["uid"],
            attempt=self._run.node_state.attempt,
            containers=self._report.containers | states,
        )
        if report != self._report:
            await self._run.record.update(lambda progress: progress.but(data=progress.data | report.wire()))
            self._report = report
        self._started = phase != "unstarted"
        if phase in ("succeeded", "failed"):
            await _release(self._kube, pod)
        if phase == "succeeded":
            return Outcome()
        if phase == "failed" and is_deleting(pod):
            return self._deleted()
        name, current = next((name, each) for name, each in states.items() if each.state != "done")
        if current.state == "failed":
            message = f"{name} exited with code {current.exit_code}"
            return Outcome(result="failed", message=message, exit_code=current.exit_code, output=await self._log(name))
        if phase == "failed":
            why = dig(pod, "status", "message") or dig(pod, "status", "reason", default="no reason was given")
            return Outcome.failure(f"pod {self._ref.name} ended before {name} did: {why}")
        if phase == "unstarted" and self._run.controls.stop and await _withdraw(self._kube, pod):
            return Outcome(result="stopped")
        if self._silent_since:
            return WaitReason(f"the node to be Ready again, during {name}")
        if current.reason:
            return WaitReason(f"{name} to start ({current.reason})", blocking=current.reason != "ContainerCreating")
        return WaitReason(f"{name} to {'end' if current.state == 'running' else 'start'}")

    async def _log(self, container: str) -> str:
        """The end of a container's log. It is empty if the kubelet that serves it does not answer."""
        path = path_of(POD, EKSA_SYSTEM, self._ref.name, "log")
        params = {"container": container, "tailLines": "10", "limitBytes": str(2**20)}
        with suppress(KubeError):
            async with self._kube.open("GET", path, params=params) as response:
                return last_lines(await response.text(errors="replace"))
        return ""


async def _pods_of(kube: Kube, owner_uid: str, node: str) -> list[Json]:
    fields = f"spec.nodeName={node}" if node else ""
    return await kube.list(POD, EKSA_SYSTEM, labels=f"{OWNER_UID}={owner_uid}", fields=fields)


async def running_on(kube: Kube, owner_uid: str, node: str) -> str:
    """What still runs on the node. A pod that has not started is withdrawn, since it might start at any moment."""
    for pod in await _pods_of(kube, owner_uid, node):
        if phase_of(pod) == "unstarted":
            await _withdraw(kube, pod)
        if phase_of(pod) in ("unstarted", "busy"):
            return f"pod {EKSA_SYSTEM}/{name_of(pod)} to end"
    return ""


async def let_go(kube: Kube, owner_uid: str, node: str = "") -> None:
    """Removes the pods' finalizers, once they have ended or a person has said to go on without them."""
    for pod in await _pods_of(kube, owner_uid, node):
        await _release(kube, pod)
    await _restore_coredns(kube)


async def remove(kube: Kube, owner_uid: str, nodes: set[str]) -> None:
    """Delete the owner's pods, and any idle one that EKS Anywhere's own controller left on these nodes."""
    for pod in await kube.list(POD, EKSA_SYSTEM, labels=UPGRADER_PODS):
        maker = labels_of(pod).get(OWNER_UID)
        if maker == owner_uid or (maker is None and pod["spec"].get("nodeName") in nodes and phase_of(pod) != "busy"):
            await kube.delete(Ref.to(POD, pod))
            await _release(kube, pod)
