"""Cluster API in the management cluster, at whichever version that stores."""

from slipway_operator.activities.eks_anywhere.cluster_api import (
    MACHINE,
    V1BETA1,
    V1BETA2,
    at_version,
    group_of,
    release_remediation,
)
from slipway_operator.activities.eks_anywhere.models import Reference
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, name_of
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError


async def stored(kube: Kube, kind: Kind) -> Kind | None:
    """Only the stored version is sure to lose no field, with or without a conversion webhook. None: not installed."""
    versions = dig(await kube.get(CRD, kind.qualified), "spec", "versions", default=[])
    known = [each for each in versions if each["served"] and each["name"] in (V1BETA1, V1BETA2)]
    return at_version(kind, max(known, key=lambda each: each["storage"])["name"]) if known else None


async def required(kube: Kube, kind: Kind) -> Kind:
    if found := await stored(kube, kind):
        return found
    raise BadInput(f"This cluster does not serve {kind.qualified} at v1beta1 or v1beta2. Use the management cluster.")


def resolve(kind: Kind, reference: Reference, owner: Json) -> Ref:
    namespace = reference.namespace or dig(owner, "metadata", "namespace", default="default")
    return Ref(kind=kind, namespace=namespace, name=reference.name, uid=reference.uid)


async def follow(kube: Kube, machine: Json, *path: str, version: str = "") -> Ref:
    """Where a reference in a Machine's spec leads. In v1beta2 it names no version, so the preferred one serves."""
    reference = dig(machine, "spec", *path, default={})
    where, group = f"Machine {name_of(machine)}: spec.{'.'.join(path)}", group_of(reference)
    if not group or not reference.get("name"):
        raise BadInput(f"{where} is not set. A control plane's Machine needs it.")
    try:
        version = version or (await kube.request("GET", f"/apis/{group}"))["preferredVersion"]["version"]
        served = (await kube.request("GET", f"/apis/{group}/{version}"))["resources"]
    except KubeError as error:
        if error.code != 404:
            raise
        served = []
    for resource in served:
        if resource["kind"] == reference.get("kind") and "/" not in resource["name"]:
            kind = Kind(api_version=f"{group}/{version}", name=resource["kind"], plural=resource["name"])
            return Ref(kind=kind, namespace=machine["metadata"]["namespace"], name=reference["name"])
    raise BadInput(f"{where}: this cluster has no {reference.get('kind')} in {group} {version}. Install its provider.")


async def rehearse(kube: Kube, ref: Ref, patch: Json, field: str) -> None:
    """Have the API server and its webhooks judge, before any node is touched, a patch that is made at the end."""
    try:
        await kube.request(
            "PATCH",
            path_of(ref.kind, ref.namespace, ref.name),
            params={"dryRun": "All", "fieldValidation": "Strict"},
            body=patch,
            headers={"Content-Type": "application/merge-patch+json"},
        )
    except KubeError as error:
        if not error.is_final:
            raise
        # A complaint about an unknown field quotes the whole object first.
        cause = str(error).rpartition("strict decoding error: ")[2]
        raise BadInput(f"{field}: {ref} would not take it: {cause[:600]}") from None


async def release_all(kube: Kube, owner_uid: str) -> None:
    if kind := await stored(kube, MACHINE):
        async for machine in kube.each(kind, metadata_only=True):
            if release_remediation(machine, owner_uid):
                await kube.edit(Ref.to(kind, machine), lambda current: release_remediation(current, owner_uid))
