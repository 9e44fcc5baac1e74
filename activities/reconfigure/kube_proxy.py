"""Gives kube-proxy its new configuration by rolling its DaemonSet, and takes that back if the new pods do not last.

The way back is noted on the DaemonSet before anything changes, so that it outlives the worker, the plan and the record.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Self

from slipway_operator.activities.reconfigure import config_maps
from slipway_operator.activities.reconfigure.checks import skipped_rival
from slipway_operator.activities.reconfigure.models import KUBE_PROXY, PROXY_WORKLOAD, Intent
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import POD, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, annotations_of, dig, digest, merged, name_of
from slipway_operator.core.progress import Outcome
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import Event
from slipway_operator.kube import events
from slipway_operator.kube.client import Kube
from slipway_operator.kube.waits import changes_to

_WAY_BACK = "slipway.dev/way-back"
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
"""As `kubectl rollout restart` sets it. An upgrade's preflight takes it for no hand edit."""
_LASTS_SECONDS = 10
"""kube-proxy has no readiness probe. Without this, a pod that is about to exit would let the next one be replaced."""
_FOR_EACH_POD = timedelta(seconds=30)
_MOST_RESTARTS = 2
_POLL = 3.0


class WayBack(Model):
    owner: str
    configuration: Json
    written: str
    """The digest of the configuration that takes its place."""
    restarted: str | None
    min_ready_seconds: int | None

    @classmethod
    def on(cls, daemon_set: Json | None, owner: Ref) -> Self | None:
        text = annotations_of(daemon_set or {}).get(_WAY_BACK)
        return found if text and (found := cls.model_validate_json(text)).owner == owner.uid else None

    def ended(self) -> Json:
        return annotate({_WAY_BACK: None}) | {"spec": {"minReadySeconds": self.min_ready_seconds}}


def _restart(stamp: str | None) -> Json:
    return {"spec": {"template": annotate({_RESTARTED: stamp})}}


def _stamp_of(daemon_set: Json | None) -> str | None:
    return annotations_of(dig(daemon_set, "spec", "template", default={})).get(_RESTARTED)


def _pods_of(daemon_set: Json) -> str:
    return str(LabelSelector.model_validate(daemon_set["spec"]["selector"]))


async def is_stale(kube: Kube, daemon_set: Json) -> bool:
    """Whether a pod is older than somebody's edit of the configuration, which kube-proxy reads only when it starts."""
    if not (written := config_maps.edited_at(await kube.read(KUBE_PROXY.ref), KUBE_PROXY)):
        return False
    pods = kube.each(POD, PROXY_WORKLOAD.namespace, labels=_pods_of(daemon_set), metadata_only=True)
    return any([pod["metadata"]["creationTimestamp"] < written async for pod in pods])


def require_rolling(daemon_set: Json | None) -> None:
    if daemon_set is None:
        raise BadInput(
            f"{KUBE_PROXY.field}: this cluster has no DaemonSet kube-system/kube-proxy. Leave this part out."
        )
    if dig(daemon_set, "spec", "updateStrategy", "type") == "OnDelete":
        raise BadInput(
            "The DaemonSet kube-system/kube-proxy replaces no pod by itself. Set its strategy RollingUpdate."
        )


async def roll(run: NodeRun) -> Outcome:
    """A cancellation ends the wait, and `settle` then decides."""
    kube = run.cluster.kube
    owner = run.plan.owner
    intent = Intent.of(run.plan)
    if rival := await skipped_rival(run):
        return Outcome.failure(rival)
    move = await config_maps.read_move(kube, intent, KUBE_PROXY)
    require_rolling(await kube.read(PROXY_WORKLOAD))

    def note(daemon_set: Json) -> Json:
        seconds = dig(daemon_set, "spec", "minReadySeconds")
        way_back = WayBack.on(daemon_set, owner) or WayBack(
            owner=owner.uid,
            configuration=move.old,
            written=intent.after[KUBE_PROXY.config_map],
            restarted=_stamp_of(daemon_set),
            min_ready_seconds=seconds,
        )
        slowed = {"spec": {"minReadySeconds": max(seconds or 0, _LASTS_SECONDS)}}
        return annotate({_WAY_BACK: way_back.model_dump_json()}) | slowed

    stamp = run.since.isoformat()
    has_begun = _stamp_of(await kube.edit(PROXY_WORKLOAD, note)) == stamp
    outcome = Outcome() if has_begun else await _await_seasoned_pods(run)
    if outcome.result == "done":
        await config_maps.write(kube, KUBE_PROXY, move.new, expected=intent.before[KUBE_PROXY.config_map])
        await kube.edit(PROXY_WORKLOAD, lambda _: _restart(stamp))
        outcome = await _await_new_pods(run)
        if outcome.result == "failed" and not intent.rewrites(KUBE_PROXY):
            await kube.edit(PROXY_WORKLOAD, lambda _: KUBE_PROXY.labelled(intent.after[KUBE_PROXY.config_map]))
    if outcome.result == "stopped":
        return outcome
    undone = await _end(kube, owner, keep=outcome.result == "done")
    return outcome.but(message=f"{outcome.message}.\n{undone}") if undone else outcome


def _all_available(daemon_set: Json, *counts: str) -> bool:
    status = daemon_set.get("status", {})
    agree = all(status.get(key, 0) == status.get("numberAvailable", 0) for key in counts)
    return agree and status.get("observedGeneration") == daemon_set["metadata"]["generation"]


def is_rolled_out(daemon_set: Json) -> bool:
    return _all_available(daemon_set, "desiredNumberScheduled", "updatedNumberScheduled")


async def _await_seasoned_pods(run: NodeRun) -> Outcome:
    """A DaemonSet replaces all its unavailable pods at once, and a young pod has just come to count as one."""

    async def observe() -> WaitReason | Outcome:
        daemon_set = await run.cluster.kube.read(PROXY_WORKLOAD)
        is_steady = daemon_set is None or _all_available(daemon_set, "numberReady")
        return Outcome() if is_steady else WaitReason(f"kube-proxy's pods to have been ready for {_LASTS_SECONDS}s")

    return await run.wait(observe, changes_to(PROXY_WORKLOAD), limit=lambda policy: policy.ready_timeout)


async def _await_new_pods(run: NodeRun) -> Outcome:
    kube = run.cluster.kube
    replaced = 0

    async def observe() -> WaitReason | Outcome:
        nonlocal replaced
        if (daemon_set := await kube.read(PROXY_WORKLOAD)) is None:
            return Outcome.failure("the DaemonSet kube-system/kube-proxy was deleted")
        if is_rolled_out(daemon_set):
            return Outcome()
        status = daemon_set.get("status", {})
        is_stalled = replaced == status.get("updatedNumberScheduled", 0)
        replaced = status.get("updatedNumberScheduled", 0)
        if is_stalled and (crashing := await _crashing(kube, daemon_set)):
            node = dig(crashing, "spec", "nodeName")
            return Outcome.failure(f"the new kube-proxy keeps exiting on {node}, in the pod {name_of(crashing)}")
        return WaitReason(f"kube-proxy's pods to be replaced ({replaced} of {status.get('desiredNumberScheduled', 0)})")

    return await run.wait(
        observe,
        changes_to(PROXY_WORKLOAD),
        limit=lambda policy: policy.ready_timeout + replaced * _FOR_EACH_POD,
        poll=_POLL,
    )


async def _crashing(kube: Kube, daemon_set: Json) -> Json | None:
    """The DaemonSet's controller labels each pod with the generation of its template."""
    generation = annotations_of(daemon_set).get("deprecated.daemonset.template.generation")
    labels = _pods_of(daemon_set) + (f",pod-template-generation={generation}" if generation else "")
    async for pod in kube.each(POD, PROXY_WORKLOAD.namespace, labels=labels):
        restarts = sum(each.get("restartCount", 0) for each in dig(pod, "status", "containerStatuses", default=[]))
        if annotations_of(pod).get(_RESTARTED) == _stamp_of(daemon_set) and restarts >= _MOST_RESTARTS:
            return pod
    return None


async def settle(kube: Kube, owner: Ref) -> None:
    """After a cancellation or a deletion, a roll that has ended stays, and any other is taken back."""
    daemon_set = await kube.read(PROXY_WORKLOAD)
    if daemon_set and (way_back := WayBack.on(daemon_set, owner)):
        is_done = _stamp_of(daemon_set) != way_back.restarted and is_rolled_out(daemon_set)
        if undone := await _end(kube, owner, keep=is_done):
            await events.record(kube, owner, Event(reason="PutBack", message=undone, warning=True))


async def _end(kube: Kube, owner: Ref, *, keep: bool) -> str:
    """With the old template, the DaemonSet replaces just the new pods. Returns what was taken back, in words."""
    if (way_back := WayBack.on(await kube.read(PROXY_WORKLOAD), owner)) is None:
        return ""
    if keep:
        await kube.edit(PROXY_WORKLOAD, lambda _: merged(way_back.ended(), KUBE_PROXY.labelled(None)))
        return ""
    with suppress(config_maps.Edited):
        await config_maps.write(kube, KUBE_PROXY, way_back.configuration, expected=way_back.written)
    await kube.edit(PROXY_WORKLOAD, lambda _: merged(way_back.ended(), _restart(way_back.restarted)))
    if digest(way_back.configuration) == way_back.written:
        return f"No more pods are replaced. Slipway never saw what they ran, so correct {KUBE_PROXY} yourself, now."
    return f"The old configuration is back in {KUBE_PROXY}, and any new pod is being replaced."
