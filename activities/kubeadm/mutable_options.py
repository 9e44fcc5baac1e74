"""Options that a person can correct mid-run, so that a retry takes them up."""

from slipway_operator.activities.kubeadm.actions import (
    FromMirror,
    InstallKubeadm,
    KubeadmUpgrade,
    Preflight,
    UpgradeEtcd,
    UpgradeKubelet,
    WithBinaries,
    WithKubeadmOptions,
)
from slipway_operator.activities.kubeadm.discovery import correctable_options, ignored_findings, read_kubeadm_files
from slipway_operator.activities.kubeadm.etcd import chosen_tag, finding_for, version_of
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.kubeadm.plan import LIVE_OPTIONS
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.core.errors import BadInput
from slipway_operator.core.steps import OnNode

_CORRECTABLE: dict[str, type[WithBinaries]] = {
    action.name: action for action in (Preflight, InstallKubeadm, KubeadmUpgrade, UpgradeKubelet)
}


async def corrected(run: NodeRun, step: OnNode) -> OnNode:
    """kubeadm's options, etcd's tags and the package mirror are as the Operation names them now."""
    if step.action == UpgradeEtcd.name:
        return step.but(arguments=_corrected_etcd(run, UpgradeEtcd.model_validate(step.arguments)).wire())
    action = _CORRECTABLE.get(step.action)
    is_live = run.plan.detail.get(LIVE_OPTIONS)
    if not action or not run.owner_object or not (is_live or action is KubeadmUpgrade):
        return step
    fitted = action.model_validate(step.arguments)
    try:
        options = correctable_options(run.owner_object)
        if isinstance(fitted, WithKubeadmOptions):
            config, patches = await read_kubeadm_files(run.engine.context, options)
            fitted = fitted.but(config=config, patches=patches)
            fitted = fitted.but(ignore_preflight_errors=options.ignore_preflight_errors)
    except BadInput:
        if is_live:
            raise
        return step
    if isinstance(fitted, FromMirror) and fitted.release_url and options.package_repository:
        fitted = fitted.but(use_packages=True, package_repository=options.package_repository)
    if isinstance(fitted, Preflight):
        patches = {
            release: chosen_tag(tag, options.etcd_tag)
            for release, tag in fitted.etcd_patches.items()
            if not is_ignored(finding_for(version_of(tag)), fitted.ignored)
        }
        fitted = fitted.but(etcd_patches=patches)
    return step.but(arguments=fitted.wire())


def _corrected_etcd(run: NodeRun, action: UpgradeEtcd) -> UpgradeEtcd:
    owner, overrides = run.owner_object or {}, (each.partition("/") for each in run.policy.override)
    return action.but(
        tag=chosen_tag(action.tag, correctable_options(owner).etcd_tag),
        patience=min(action.patience, run.policy.ready_timeout),
        excused=[node for check, _, node in overrides if check == "control-plane"],
        without_image=is_ignored(f"images/{run.node}", ignored_findings(owner)),
    )
