"""Checking a new configuration on this node, and moving its components to it."""

import asyncio

from slipway_operator.activities.kubeadm.certificates import LEAVES, RESTARTED
from slipway_operator.activities.kubeadm.cluster import COMPONENTS, mapping_in, yaml_of
from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.activities.reconfigure.actions import (
    ApplyConfiguration,
    CheckConfiguration,
    Differences,
    OnConfiguration,
)
from slipway_operator.agent import adopted, containers, edits, kubelet, static_pods
from slipway_operator.agent.host import STATE
from slipway_operator.agent.reconfiguration import judges, restarts
from slipway_operator.agent.reconfiguration.comparison import Comparison
from slipway_operator.agent.reconfiguration.redaction import hiding_secrets, kubeadms_complaint
from slipway_operator.agent.releases import located
from slipway_operator.agent.replacement import Restart, is_unsettled, keep, kept_copy, replace
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import digest, patched

_ORDER = ("etcd", *COMPONENTS, KUBELET)
"""Each comes after those that it needs."""
_CANNOT_RUN = (126, 127)


class _Staged(Model):
    """What an attempt sets out to do. It is noted before the first change, and a restarted agent goes by it."""

    attempt: int
    mark: str
    files: dict[str, dict[str, str]]
    """By component and path."""
    old_uids: dict[str, str]
    serving: list[str]
    adopted: dict[str, str] | None = None
    """The node's adopted patches once it has come back, if they change."""


async def check_configuration(action: CheckConfiguration, work: Work) -> Json:
    with hiding_secrets(action, work.host):
        comparison = await _checked(await located(action, work.host), work)
    told = {name: [f"{key}: {text}" for key, text in each.items()] for name, each in comparison.adopted.items()}
    return Differences(
        changes=comparison.changes, warnings=comparison.warnings, adopted=told, findings=comparison.findings
    ).wire()


async def apply_configuration(action: ApplyConfiguration, work: Work) -> Json:
    host = work.host
    action = await located(action, host)
    with hiding_secrets(action, host):
        noted = work.recall("staged")
        staged = _Staged.model_validate_json(noted) if noted else None
        if staged is None or (staged.attempt != work.attempt and not is_unsettled(work)):
            staged = await _stage(action, work)
        if staged.files and (reverted := await replace(work, action, _restarts(action, work, staged), action.patience)):
            state = f", but {reverted.trouble}" if reverted.trouble else " and are in use"
            raise ActionFailed(f"{reverted.why}. This node's old files were put back{state}", output=reverted.log)
        if staged.adopted is not None:
            adopted.write(host, staged.adopted)
        if KUBELET in staged.files:
            await _update_kept_kubelets(work)
    return {"restarted": dict.fromkeys(staged.old_uids, staged.mark)}


async def _checked(action: OnConfiguration, work: Work) -> Comparison:
    host = work.host
    comparison = Comparison(work, action)
    try:
        await comparison.compare()
    except ActionFailed as error:
        if error.exit_code in (None, *_CANNOT_RUN):
            raise
        raise ActionFailed(f"kubeadm refuses the configuration: {kubeadms_complaint(error.output)}") from None
    for name in _restarting(comparison):
        if not containers.newest(host, name, action.node) and not await restarts.ailment(host, name):
            raise ActionFailed(
                f"{name} runs, but has no log in the kubelet's podLogsDir, by which a new container is told from it"
            )
    if rivals := static_pods.rivals(host, list(map(static_pods.manifest_of, _restarting(comparison)))):
        raise ActionFailed(f"{rivals[0]}. Move the copy out of that folder")
    for name, pod in comparison.pods.items():
        comparison.warnings += await judges.judge_pod(host, action.node, name, pod, comparison.changes[name])
    if config := comparison.kubelet:
        comparison.warnings += await judges.judge_kubelet(
            work, action.binary("kubelet"), config, comparison.changes[KUBELET]
        )
    return comparison


def _restarting(comparison: Comparison) -> list[str]:
    pods = {*comparison.pods, *(LEAVES[name].reader for name in comparison.certificates)}
    return [name for name in _ORDER if name in pods]


async def _stage(action: ApplyConfiguration, work: Work) -> _Staged:
    host = work.host
    work.tell("kubeadm to write the new files")
    comparison = await _checked(action, work)
    # A certificate is not part of the manifest, so the mark is what makes the kubelet replace the pod.
    mark = digest([work.step, work.attempt])
    files: dict[str, dict[str, str]] = {}
    for name in _restarting(comparison):
        files[name] = {}
        for certificate in (each for each in comparison.certificates if LEAVES[each].reader == name):
            files[name] |= {file: content.decode() for file, content in (await comparison.issue(certificate)).items()}
        manifest = static_pods.manifest_of(name)
        pod = comparison.pods.get(name)
        text = yaml_of(pod) if pod else host.path(manifest).read_bytes().decode()
        files[name][manifest] = static_pods.with_value(text, ("metadata", "annotations", RESTARTED), mark)
    outgoing = {name: containers.newest(host, name, action.node) for name in files}
    if comparison.kubelet:
        files[KUBELET] = {kubelet.CONFIG: yaml_of(comparison.kubelet)}
    staged = _Staged(
        attempt=work.attempt,
        mark=mark,
        files=files,
        adopted=comparison.kept,
        old_uids={name: container.pod_uid if container else "" for name, container in outgoing.items()},
        serving=[name for name in comparison.running if not await restarts.ailment(host, name)],
    )
    await asyncio.to_thread(keep, work, [file for each in files.values() for file in each])
    work.note("staged", staged.model_dump_json())
    return staged


def _restarts(action: ApplyConfiguration, work: Work, staged: _Staged) -> list[Restart]:
    found: list[Restart] = []
    for name in sorted(staged.files, key=_ORDER.index):
        files = {file: text.encode() for file, text in staged.files[name].items()}
        if name == KUBELET:
            found.append(restarts.Kubelet("the kubelet", files, work, action.patience))
        else:
            old_uid = staged.old_uids[name]
            kubectl = action.binary("kubectl")
            found.append(restarts.StaticPod(name, files, work, action.node, action.patience, old_uid, kubectl))
    if staged.serving:
        found.append(restarts.ControlPlane(work.host, action.node, staged.serving, action.patience))
    return found


async def _update_kept_kubelets(work: Work) -> None:
    """A rollback takes back a version, and not a setting. So each kept kubelet gets those that it accepts."""
    host = work.host
    before = mapping_in(kubelet.read_optional(host, kept_copy(work, kubelet.CONFIG)))
    patch = edits.kubelet_patch(before, edits.running_kubelet(host))
    for folder in sorted(host.path(f"{STATE}/kept").glob("v*")):
        kept = kubelet.Kept(host, "", folder.name)
        if config := mapping_in(kubelet.read_optional(host, kept.copy_of(kubelet.CONFIG))):
            config = patched(config, patch)
            if refusal := await judges.kubelet_refusal(work, kept.copy_of("kubelet"), config, []):
                work.output += f"A rollback to {kept.version} would undo this, which that kubelet refuses: {refusal}\n"
            else:
                host.update(kept.copy_of(kubelet.CONFIG), yaml_of(config).encode())
