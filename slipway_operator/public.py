"""The names that `slipway_operator` offers to other packages."""

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.gardener.actuator import Actuator, ActuatorError, Job
from slipway_operator.activities.gardener.models import ContainerRuntimeSpec, Shoot
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

__all__ = [
    "Actuator",
    "ActuatorError",
    "BadInput",
    "Cluster",
    "ContainerRuntimeSpec",
    "Job",
    "Kind",
    "Kube",
    "KubeError",
    "Ref",
    "Shoot",
    "Subject",
]
