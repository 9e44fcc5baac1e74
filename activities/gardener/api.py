"""Gardener's ContainerRuntime extension."""

from slipway_operator.activities.api import Api, Conflict, Controller, Related, Served, Upstream
from slipway_operator.activities.gardener import models
from slipway_operator.activities.gardener.actuator import ActuatorError, actuator_for, actuator_types
from slipway_operator.activities.gardener.contract import OPERATION, idle_summary, is_ours, next_operation
from slipway_operator.activities.gardener.models import CONTAINER_RUNTIME, Shoot, spec_of
from slipway_operator.activities.gardener.steps import OperationActivities
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import SECRET, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import full_name, name_of
from slipway_operator.core.rbac import Grant
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube

_MANAGED_RESOURCE = Kind(
    api_version="resources.gardener.cloud/v1alpha1", name="ManagedResource", plural="managedresources"
)


def _validate(obj: Json) -> None:
    spec = spec_of(obj)
    types = actuator_types()
    if spec.type not in types:
        hint = did_you_mean(spec.type, types)
        raise BadInput(f"spec.type: there is no actuator for {spec.type}.{hint} Choose from {', '.join(types)}.")
    try:
        actuator_for(spec.type).validate(spec)
    except ActuatorError as error:
        raise BadInput(f"spec.type: {error}") from None


def _needs_work(obj: Json) -> bool:
    if not is_ours(obj, actuator_types()):
        return False
    return bool(next_operation(obj) or idle_summary(Ref.to(CONTAINER_RUNTIME, obj), obj))


async def _runtimes_with_work(kube: Kube, cluster: Json) -> list[Ref]:
    runtimes = await kube.list_if_served(CONTAINER_RUNTIME, name_of(cluster))
    return [Ref.to(CONTAINER_RUNTIME, obj) for obj in runtimes if _needs_work(obj)]


def _shoot_condition(cluster: Json) -> object:
    shoot = Shoot.of(cluster)
    return shoot.failed, shoot.hibernating, shoot.abandoned


async def _upstream_installers(kube: Kube) -> list[Conflict]:
    """Upstream's installers outlive its controller, and go on writing its last flags to every node that joins."""
    managed = await kube.list_if_served(_MANAGED_RESOURCE, metadata_only=True)
    left = [full_name(obj) for obj in managed if name_of(obj).startswith("extension-runtime-gvisor")]
    fix = (
        "delete each; first set spec.keepObjects on those named just extension-runtime-gvisor, to keep the RuntimeClass"
    )
    return [Conflict(f"upstream's ManagedResources still install gVisor: {some(left)}", fix)] if left else []


_REGISTER = (
    "replace the registration runtime-gvisor with Slipway's, from deploy/gardener/; Gardener undoes a scale-down"
)

API = Api(
    name="gardener",
    served=[
        Served(
            kind=CONTAINER_RUNTIME,
            validate=_validate,
            needs_work=_needs_work,
            triggers=(OPERATION,),
            related=[Related(kind=models.CLUSTER, wakes=_runtimes_with_work, fingerprint=_shoot_condition)],
        )
    ],
    crds=models.crds,
    grants=[Grant(SECRET, ("get",), names=models.KUBECONFIG_SECRETS)],
    activities=lambda context: [OperationActivities(context)],
    upstream=Upstream([Controller("gardener-extension-runtime-gvisor", _REGISTER)], checks=[_upstream_installers]),
)
