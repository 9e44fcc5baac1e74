"""Adds to a plan the Helm releases whose chart's kubeVersion rules its target out.

Helm's Secrets hold values and manifests too, so the worker never reads them, and only the kubeVersion leaves here.
"""

import base64
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from itertools import takewhile

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, labels_of, name_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.steps import HealthGate
from slipway_operator.core.text import first_line, some
from slipway_operator.core.versions import Version
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

_PART = r"(?:\d{1,18}|[xX*])"
_TAG = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_VERSION = rf"v?({_PART}(?:\.{_PART}){{0,2}})(-{_TAG})?(?:\+{_TAG})?"
_RANGE = re.compile(rf"(?P<low>{_VERSION}) - (?P<high>{_VERSION})", re.ASCII)
_COMPARISON = re.compile(rf"(!=|>=|=>|<=|=<|~>|[=<>~^]|) ?{_VERSION}(?: ?, ?(?!$)| |$)", re.ASCII)
_LONGEST = 500
DEPLOYED = "owner=helm,status=deployed,name,version"
OF_HELM = "type=helm.sh/release.v1"
"""The label selector and the field selector of the Secrets to read."""
_LARGEST_RELEASE = 16 * 2**20


def allows(constraint: str, version: Version) -> bool:
    """Raises ValueError for what is not a constraint."""
    if len(constraint) > _LONGEST:
        raise ValueError("too long for a version constraint")
    text = _RANGE.sub(r">=\g<low> <=\g<high>", " ".join(constraint.split()))
    choices = [_comparisons(choice.strip()) for choice in text.split("||")]
    return any(all(_holds(version, *each.groups()) for each in choice) for choice in choices)


def _comparisons(text: str) -> list[re.Match[str]]:
    found = list(_COMPARISON.finditer(text))
    if not found or "".join(each[0] for each in found) != text:
        raise ValueError("not a version constraint")
    return found


def _holds(version: Version, operator: str, numbers: str, prerelease: str | None) -> bool:
    """The numbers end at the first wildcard, and those that are missing count as zero where a bound is needed."""
    given = tuple(map(int, takewhile(str.isdigit, numbers.split("."))))
    bound = (*given, 0, 0, 0)[:3]
    reached = version >= bound
    equal = version == bound and not prerelease
    if len(given) in (1, 2):
        above = version[: len(given)] > given
        within = version[: len(given)] == given
    else:
        above = reached and not equal
        within = equal
    line = given[:2] if len(given) in (1, 2) or any(given) else ()
    near = reached and version[: len(line)] == line
    return {
        "<": not reached,
        ">=": reached,
        ">": above,
        "<=": not above,
        "!=": not within or bool(prerelease and len(given) == 2),
        "=": equal if len(given) == 3 else near,
        "~": near,
        "^": reached and version.major == bound[0],
    }[{"": "=", "=>": ">=", "=<": "<=", "~>": "~"}.get(operator, operator)]


def latest_revisions(secrets: Iterable[Json]) -> dict[str, Json]:
    """The newest Secret of each release, by namespace/name. An interrupted upgrade can leave several deployed."""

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


async def with_helm_warnings(context: Context, plan: Plan) -> Plan:
    if not (target := _api_server_target(plan)):
        return plan
    try:
        warnings = await _check((await context.cluster(plan.cluster)).kube, target)
    except (KubeError, NotYet, BadInput) as error:
        forbidden = "this account may not list and get Secrets in all namespaces"
        why = (
            forbidden
            if isinstance(error, KubeError) and error.code == 403
            else first_line(str(error)).removesuffix(".")
        )
        warnings = [f"Helm releases were not checked against {target}: {why}."]
    return plan.warned(warnings)


def _api_server_target(plan: Plan) -> Version | None:
    """Helm goes by the API server's version, which neither a rollback nor an upgrade of worker nodes changes."""
    stages = [stage for stage in plan.stages if any(plan.nodes[node].control_plane for node in stage.nodes)]
    if plan.owner.kind == OPERATION:
        return Version.find(plan.detail.get("target", "")) if stages else None
    gates = (step for stage in stages for step in stage.steps if isinstance(step, HealthGate) and step.version)
    return max((Version.parse(gate.version) for gate in gates), default=None)


async def _check(kube: Kube, target: Version) -> list[str]:
    """Read one Secret at a time, since a page of whole ones could take 500 MB."""
    listed = [each async for each in kube.each(SECRET, labels=DEPLOYED, fields=OF_HELM, metadata_only=True)]
    constraints = {}
    for release, each in latest_revisions(listed).items():
        if secret := await kube.get(SECRET, name_of(each), each["metadata"]["namespace"]):
            constraints[release] = constraint_against(secret, target)
    return warnings_of(constraints, target)
