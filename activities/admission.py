"""The worker acts with more rights than a resource's author has, so it makes sure that the author's were checked."""

from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.packages import Pins, named_in
from slipway_operator.core.rbac import ADMISSION_KINDS, ADMISSION_POLICY, COMMANDS_POLICY, Grant, covers
from slipway_operator.kube.client import Kube


def admission_grants(policy: str) -> list[Grant]:
    """What `require_admission_policy` needs."""
    return [Grant(kind, ("get",), names=(policy,)) for kind in ADMISSION_KINDS]


async def require_admission_policy(
    kube: Kube, policy: str, guarded: Kind, field: str, question: str, *, reading: str = ""
) -> None:
    """Refuses `field` unless the policy is bound and guards the kind. `reading` is a field that it must look at."""
    for kind in ADMISSION_KINDS:
        obj = await kube.get(kind, policy) if await kube.serves(kind) else None
        if obj is None or (kind == ADMISSION_POLICY and not covers(obj, guarded, reading)):
            raise BadInput(
                f"{field}: the {kind.name} {policy} is {'out of date' if obj else 'missing'}, so nothing has checked "
                f"{question}. Install it with Slipway's manifests (it needs Kubernetes 1.30 or later), then retry."
            )


async def admit_packages(
    kube: Kube, guarded: Kind, field: str, wanted: list[str], pins: Pins | None = None, *, policy: str = COMMANDS_POLICY
) -> None:
    """Naming a package or a version chooses what root runs. Asking for the updates that are on offer does not."""
    if named_in(wanted) or (wanted and pins):
        await require_admission_policy(kube, policy, guarded, field, "who may choose packages", reading="packages")
