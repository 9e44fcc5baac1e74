"""New files for static pods and the kubelet: noting them before the first change, and putting them in place."""

import asyncio
from collections.abc import Iterable, Sequence
from datetime import timedelta

from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.agent import containers, static_pods
from slipway_operator.agent.host import Host
from slipway_operator.agent.reconfiguration import restarts
from slipway_operator.agent.replacement import Restart, is_unsettled, keep, replace
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Model
from slipway_operator.core.node_task import Action
from slipway_operator.core.trial import COMPONENTS

ORDER = ("etcd", *COMPONENTS, KUBELET)
"""Each comes after those that it needs."""


class Staged(Model):
    """What an attempt sets out to do. A restarted agent goes by it."""

    attempt: int
    files: dict[str, dict[str, str]]
    """By component and path."""
    old_uids: dict[str, str]
    serving: list[str]
    mark: str = ""
    adopted: dict[str, str] | None = None
    """The node's adopted patches once it has come back, if they change."""


def noted(work: Work) -> Staged | None:
    """A retry looks afresh, unless the attempt before it broke off midway."""
    text = work.recall("staged")
    staged = Staged.model_validate_json(text) if text else None
    return staged if staged and (staged.attempt == work.attempt or is_unsettled(work)) else None


async def require_replaceable(host: Host, node: str, pods: Sequence[str]) -> None:
    for name in pods:
        if not containers.newest(host, name, node) and not await restarts.ailment(host, name):
            raise ActionFailed(
                f"{name} runs, but has no log in the kubelet's podLogsDir, by which a new container is told from it"
            )
    if rivals := static_pods.rivals(host, list(map(static_pods.manifest_of, pods))):
        raise ActionFailed(f"{rivals[0]}. Move the copy out of that folder")


async def stage(
    work: Work, node: str, files: dict[str, dict[str, str]], running: Iterable[str], **more: object
) -> Staged:
    """Those of the `running` pods that serve now must serve afterwards."""
    outgoing = {name: containers.newest(work.host, name, node) for name in files if name != KUBELET}
    staged = Staged(
        attempt=work.attempt,
        files=files,
        old_uids={name: container.pod_uid if container else "" for name, container in outgoing.items()},
        serving=[name for name in running if not await restarts.ailment(work.host, name)],
    ).but(**more)
    await asyncio.to_thread(keep, work, [file for each in files.values() for file in each])
    work.note("staged", staged.model_dump_json())
    return staged


async def apply(work: Work, action: Action, staged: Staged, node: str, patience: timedelta, kubectl: str = "") -> None:
    """With a `kubectl`, a component that elects a leader must also be seen to keep the lead."""
    found: list[Restart] = []
    for name in sorted(staged.files, key=ORDER.index):
        files = {file: text.encode() for file, text in staged.files[name].items()}
        if name == KUBELET:
            found.append(restarts.Kubelet("the kubelet", files, work, patience))
        else:
            found.append(restarts.StaticPod(name, files, work, node, patience, staged.old_uids[name], kubectl))
    if staged.serving:
        found.append(restarts.ControlPlane(work.host, node, staged.serving, patience))
    if staged.files and (reverted := await replace(work, action, found, patience)):
        state = f", but {reverted.trouble}" if reverted.trouble else " and are in use"
        raise ActionFailed(f"{reverted.why}. This node's old files were put back{state}", output=reverted.log)
