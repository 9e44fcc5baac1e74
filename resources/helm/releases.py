"""Helm's release Secrets. They hold values and manifests too, so only the chart's kubeVersion ever leaves here."""

import base64
import json
import zlib
from collections.abc import Iterable, Mapping

from resources.helm.constraints import allows
from resources.model import Json
from resources.objects import dig, labels_of
from resources.text import some
from resources.versions import Version

DEPLOYED, OF_HELM = "owner=helm,status=deployed,name,version", "type=helm.sh/release.v1"
"""The label selector and the field selector of the Secrets to read."""
_LARGEST_RELEASE = 16 * 2**20


def latest_revisions(secrets: Iterable[Json]) -> dict[str, Json]:
    """By release, as namespace/name. An interrupted upgrade can leave several marked as deployed."""

    def revision(secret: Json) -> tuple[int, str]:
        return len(number := labels_of(secret)["version"]), number

    return {
        f"{each['metadata']['namespace']}/{labels_of(each)['name']}": each for each in sorted(secrets, key=revision)
    }


def constraint_against(secret: Json, target: Version) -> str | None:
    """The chart's kubeVersion if that rules the target out, and otherwise "". None: the release cannot be read."""
    try:
        packed = base64.b64decode(base64.b64decode(secret["data"]["release"]))
        release = json.loads(zlib.decompressobj(wbits=31).decompress(packed, _LARGEST_RELEASE))
        constraint = dig(release, "chart", "metadata", "kubeVersion", default="")
        return " ".join(constraint.split()) if constraint and not allows(constraint, target) else ""
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError, zlib.error):
        return None


def warnings_of(constraints: Mapping[str, str | None], target: Version) -> list[str]:
    """`constraints` has the answer of `constraint_against` for each release."""
    warnings = [
        f"Helm release {release} has a chart for Kubernetes {constraint}, so `helm upgrade` will refuse that chart on "
        f"{target}. Move it to a chart that allows {target}."
        for release, constraint in sorted(constraints.items())
        if constraint
    ]
    if unread := [release for release, constraint in constraints.items() if constraint is None]:
        warnings.append(
            f"These Helm releases were not checked against {target}, since their Secrets are damaged or too large: "
            f"{some(unread)}. Look up their charts' kubeVersion."
        )
    return warnings
