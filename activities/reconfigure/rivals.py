"""Keeps a Reconfiguration apart from another and from an upgrade, since each rewrites the same files and ConfigMaps.

Each looks for the others once more after its own plan is frozen. So of two that start together, at least one stops.
"""

from collections.abc import Callable

from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.models import OPERATION, ROLLBACKS
from slipway_operator.activities.kubeadm.upgrade import PREFLIGHT_STAGE, RECHECK_STAGE, TRIAL_STAGE
from slipway_operator.activities.reconfigure import config_maps
from slipway_operator.activities.reconfigure.models import KUBE_PROXY, PARTS, PROXY_WORKLOAD, RECONFIGURATION
from slipway_operator.activities.rollout.contract import Contract
from slipway_operator.core.kinds import NODE, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest, finalizers_of, labels_of, name_of
from slipway_operator.core.status import Phase, summary_of, user_annotations
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError


async def rival_of(kube: Kube, reconfiguration: Json) -> str:
    """Why it may not go on, or nothing."""
    if dig(reconfiguration, "spec", "checkOnly"):
        return ""

    def harmless(operation: Json) -> bool:
        """A trial runs no kubeadm. Adoption is how an upgrade that has stopped in preflight gets going again."""
        adopts = bool(dig(reconfiguration, "spec", "adoptEdits"))
        return summary_of(operation).stage_name.endswith(TRIAL_STAGE) or (adopts and _has_failed_preflight(operation))

    for rival in [*await reconfigurations_under_way(kube), *await _under_way(kube, OPERATION, but=harmless)]:
        if (rival.kind, rival.name) != (RECONFIGURATION, name_of(reconfiguration)):
            return _in_the_way(rival)
    return ""


async def reconfigurations_under_way(kube: Kube) -> list[Ref]:
    return await _under_way(kube, RECONFIGURATION)


async def findings_for_an_upgrade(kube: Kube) -> list[Finding]:
    try:
        rivals = await reconfigurations_under_way(kube)
    except KubeError as error:
        if error.code != 403:
            raise
        rivals = []  # Not everyone who reviews a plan may list them. The worker may, and looks again.
    found = [Finding(check="configuration", subject=each.name, text=f"{_in_the_way(each)}.") for each in rivals]
    proxy_labels = labels_of(await kube.read(PROXY_WORKLOAD) or {})
    for part in PARTS:
        held = digest(config_maps.content_of(await kube.read(part.ref), part))
        if part == KUBE_PROXY:
            failed = [PROXY_WORKLOAD.name] if proxy_labels.get(part.failure_label) == held else []
        else:
            failed = [name_of(node) async for node in kube.each(NODE, labels=f"{part.failure_label}={held}")]
        if failed:
            text = (
                f"{some(failed)} did not come back with what {part} says, and an upgrade would apply it again. "
                "Correct the ConfigMap or the node, then run: slipway reconfigure"
            )
            found.append(Finding(check="configuration", subject=part.config_map, text=text))
    return found


def _in_the_way(rival: Ref) -> str:
    return (
        f"{rival} has not ended, and it changes the same files. Let it finish, or run `slipway cancel {rival.argument}`"
    )


def _has_failed_preflight(operation: Json) -> bool:
    summary = summary_of(operation)
    return summary.phase == Phase.FAILED and summary.stage_name.endswith((PREFLIGHT_STAGE, RECHECK_STAGE))


async def _under_way(kube: Kube, kind: Kind, but: Callable[[Json], bool] = lambda _: False) -> list[Ref]:
    """Those that have a frozen plan, have not ended, and write the files that kubeadm renders."""
    listed = await kube.list(kind) if await kube.serves(kind) else []
    begun = [obj for obj in listed if Contract.finalizer in finalizers_of(obj) and not summary_of(obj).finished]
    return [Ref.to(kind, obj) for obj in begun if _rewrites_files(kind, obj) and not but(obj)]


def _rewrites_files(kind: Kind, obj: Json) -> bool:
    spec = obj.get("spec", {})
    if kind == RECONFIGURATION:
        return not spec.get("checkOnly")
    purpose = user_annotations(obj).get("purpose", "")
    upgrades = "upgrade" in spec or ("custom" in spec and purpose in ("", *ROLLBACKS))
    return upgrades and spec.get("executionMode") != "DryRun"
