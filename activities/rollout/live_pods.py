"""Reading the pods that run, and their volumes."""

from kube.client import Kube
from resources.kinds import Kind
from resources.model import Json
from resources.objects import dig

CLAIM = Kind(api_version="v1", name="PersistentVolumeClaim", plural="persistentvolumeclaims")
VOLUME = Kind(api_version="v1", name="PersistentVolume", plural="persistentvolumes", namespaced=False)
_LIVE = "status.phase!=Succeeded,status.phase!=Failed"
LIVE_PODS = f"spec.nodeName!=,{_LIVE}"


def live_pods_on(node: str) -> str:
    return f"spec.nodeName={node},{_LIVE}"


async def volumes_of(kube: Kube, pod: Json) -> list[Json]:
    volumes = []
    for mounted in pod["spec"].get("volumes", []):
        if claim := dig(mounted, "persistentVolumeClaim", "claimName"):
            bound = dig(await kube.get(CLAIM, claim, pod["metadata"]["namespace"]), "spec", "volumeName")
            volumes.append(await kube.get(VOLUME, bound) if bound else None)
    return [volume for volume in volumes if volume]
