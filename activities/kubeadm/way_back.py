"""Plans a control plane's rollback: from a trial, or from a later patch. It is stored as a custom workflow."""

from collections.abc import Sequence

from slipway_operator.activities.kubeadm import steps
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.models import Custom
from slipway_operator.activities.kubeadm.steps import (
    CONTROL_PLANE_BEFORE,
    CONTROL_PLANES,
    KubeadmEnvironment,
    group_of,
    stage_of,
)
from slipway_operator.activities.kubeadm.trial import refuse_if_committed
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Blueprint, Stage
from slipway_operator.core.versions import Version

LEAVING = "leaving"
"""In the plan's detail: the release that it takes back."""


def version_before(plane: ControlPlane, upgrade: Blueprint | None) -> Version:
    """What the trial in hand emulates, unless the upgrade is another than the one that began it."""
    tried = {stage.trial.release for stage in upgrade.stages if stage.trial} if upgrade else None
    if any(tried is None or str(release) in tried for release in plane.trials.values()):
        return max(each for each in plane.versions() if each.minor < max(plane.trials.values()).minor)
    if upgrade and (before := upgrade.detail.get(CONTROL_PLANE_BEFORE)):
        return Version.parse(before)
    raise BadInput("The control plane is not on trial, and no upgrade says what it ran before. Name that with --to.")


def way_back_spec(version: Version) -> Json:
    group = group_of([steps.SwitchBack(version=str(version))], CONTROL_PLANES)
    return {"custom": {"workflow": [{"spec": group.wire()}]}}


def plan_way_back(
    custom: Custom, environment: KubeadmEnvironment, masters: Sequence[Json], plane: ControlPlane
) -> Blueprint:
    version = _version_in(custom)
    refuse_if_committed(plane, masters, version)
    if not plane.pods or version > max(plane.versions()) or version[:2] != min(plane.versions())[:2]:
        raise BadInput(f"The control plane cannot go back to {version}, which is not an earlier patch of its minor.")
    stages = [switch_back("01-roll-back", version, masters, plane, environment)]
    # An upgrade that is being cancelled may still write it.
    if not plane.trials or plane.configured != version:
        write = [steps.WriteVersion(version=str(version))]
        stages.append(stage_of("02-write-version", masters[:1], write, group_of(write, CONTROL_PLANES), environment))
    leaving = max([*plane.versions(), *plane.trials.values()])
    stay = f"etcd, the addons and the kubelets stay as they are, which the skew policy allows beside {version}."
    return Blueprint(
        goal=f"Take the control plane back to {version}",
        nodes={},
        stages=stages,
        warnings=[] if plane.trials else [stay],
        detail={LEAVING: str(leaving)},
    )


def switch_back(
    name: str, version: Version, masters: Sequence[Json], plane: ControlPlane, environment: KubeadmEnvironment
) -> Stage:
    """A control plane that is down goes first, since the quorum rule lets no other be touched meanwhile."""
    procedure = [steps.SwitchBack(version=str(version))]
    in_order = sorted(masters, key=lambda node: plane.pods.get(name_of(node), {}).get("kube-apiserver", (0, False))[1])
    return stage_of(name, in_order, procedure, group_of(procedure, CONTROL_PLANES, "All"), environment)


def _version_in(custom: Custom) -> Version:
    commands = [each for group in custom.workflow if (task := group.spec.template.spec) for each in task.commands]
    if len(commands) != 1 or not commands[0].kubeadm_upgrade_apply:
        raise BadInput("spec.custom.workflow: give this purpose one kubeadmUpgradeApply, with the earlier version.")
    return Version.parse(commands[0].kubeadm_upgrade_apply.kubernetes_version)
