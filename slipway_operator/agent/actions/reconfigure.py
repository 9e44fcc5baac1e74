"""Checking a new configuration on this node, and moving its components to it."""

from slipway_operator.activities.kubeadm.certificates import LEAVES, RESTARTED
from slipway_operator.activities.kubeadm.cluster import mapping_in, yaml_of
from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.activities.reconfigure.actions import (
    ApplyConfiguration,
    CheckConfiguration,
    Differences,
    OnConfiguration,
)
from slipway_operator.agent import adopted, edits, kubelet, static_pods, trial
from slipway_operator.agent.host import KEPT
from slipway_operator.agent.reconfiguration import judges, staging
from slipway_operator.agent.reconfiguration.comparison import Comparison
from slipway_operator.agent.reconfiguration.redaction import hiding_secrets, kubeadms_complaint
from slipway_operator.agent.releases import located
from slipway_operator.agent.replacement import kept_copy
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import digest, patched

_CANNOT_RUN = (126, 127)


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
        staged = staging.noted(work) or await _stage(action, work)
        await staging.apply(work, action, staged, action.node, action.patience, action.binary("kubectl"))
        trial.refresh_way_back(host)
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
    await staging.require_replaceable(host, action.node, _restarting(comparison))
    comparison.pods = {name: trial.still_on_trial(host, name, pod) for name, pod in comparison.pods.items()}
    for name, pod in comparison.pods.items():
        comparison.warnings += await judges.judge_pod(host, action.node, name, pod, comparison.changes[name])
    if config := comparison.kubelet:
        comparison.warnings += await judges.judge_kubelet(
            work, action.binary("kubelet"), config, comparison.changes[KUBELET]
        )
    return comparison


def _restarting(comparison: Comparison) -> list[str]:
    pods = {*comparison.pods, *(LEAVES[name].reader for name in comparison.certificates)}
    return [name for name in staging.ORDER if name in pods]


async def _stage(action: ApplyConfiguration, work: Work) -> staging.Staged:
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
    if comparison.kubelet:
        files[KUBELET] = {kubelet.CONFIG: yaml_of(comparison.kubelet)}
    return await staging.stage(work, action.node, files, comparison.running, mark=mark, adopted=comparison.kept)


async def _update_kept_kubelets(work: Work) -> None:
    """A rollback takes back a version, and not a setting. So each kept kubelet gets those that it accepts."""
    host = work.host
    before = mapping_in(kubelet.read_optional(host, kept_copy(work, kubelet.CONFIG)))
    patch = edits.kubelet_patch(before, edits.running_kubelet(host))
    for folder in sorted(host.path(KEPT).glob("v*")):
        kept = kubelet.Kept(host, "", folder.name)
        if config := mapping_in(kubelet.read_optional(host, kept.copy_of(kubelet.CONFIG))):
            config = patched(config, patch)
            if refusal := await judges.kubelet_refusal(work, kept.copy_of("kubelet"), config, []):
                work.output += f"A rollback to {kept.version} would undo this, which that kubelet refuses: {refusal}\n"
            else:
                host.update(kept.copy_of(kubelet.CONFIG), yaml_of(config).encode())
