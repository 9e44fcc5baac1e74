"""A control plane on trial runs the binaries of a new minor, which emulate the old one. Its pods say so themselves."""

from collections.abc import Sequence

from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version, image_version

COMPONENTS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
CONTROL_PLANE_PODS = f"component in ({','.join(COMPONENTS)})"
TRIAL = "slipway.dev/image-before-trial"
"""An annotation in the manifest of a static pod that is on trial."""
EMULATION = "--emulated-version"


def pod_version(pod: Json) -> Version | None:
    return image_version(pod["spec"]["containers"][0]["image"])


def emulated(pod: Json) -> Version | None:
    """The release that a pod on trial stands in for, and can go back to."""
    return image_version(annotations_of(pod).get(TRIAL, ""))


def trial_notice(pods: Sequence[Json]) -> str:
    """Empty unless one of these mirror pods is on trial."""
    tried = [(new, old, pod) for pod in pods if (new := pod_version(pod)) and (old := emulated(pod))]
    if not tried:
        return ""
    new, old, _ = tried[0]
    nodes = some({pod["spec"]["nodeName"] for *_, pod in tried})
    is_committed = any(not emulated(pod) and (pod_version(pod) or old)[:2] > old[:2] for pod in pods)
    way_back = f"To go back to {old}, run `slipway rollback --control-plane`."
    return (
        f"The control plane is on trial: {new} emulates {old.minor_text} on {nodes}. "
        f"To finish, approve its upgrade, or run `slipway upgrade --to {new}` if that has ended. "
        + ("Its commit has begun, so it cannot go back." if is_committed else way_back)
    )
