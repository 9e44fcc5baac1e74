"""Checks a document as far as that is possible without a cluster, and turns it into the manifest to send."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from slipway_operator.activities.api import Served
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.status import WRITTEN_BY_SLIPWAY
from slipway_operator.starter.targets import served_kinds

_SET_BY_THE_SERVER = (
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
)


class _Metadata(Model):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    labels: Json = {}
    annotations: Json = {}
    finalizers: list[str] = []
    owner_references: list[Json] = []


class _Envelope(Model):
    api_version: str
    kind: str
    metadata: Json
    spec: Json | None = None


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Begin any refusal with the place of the document that caused it."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{origin}: {error}" if origin else str(error)) from None


@contextmanager
def as_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal of an annotation name the flag that it came from."""
    try:
        yield
    except BadInput as error:
        key, colon, advice = str(error).partition(":")
        raise BadInput(f"--{key.rpartition('/')[2]}{colon}{advice}" if key in flags else str(error)) from None


def served_for(body: Json) -> Served | None:
    for field in ("kind", "apiVersion"):
        if not body.get(field):
            raise BadInput(f"{field}: this field is required. Add it.")
    served = next((served for served in served_kinds() if served.kind.name == body["kind"]), None)
    if served and body["apiVersion"] != (wanted := served.kind.api_version):
        raise BadInput(f"apiVersion: Slipway serves {body['kind']} as {wanted}, not as {body['apiVersion']}.")
    return served


def cleaned(body: Json, kind: Kind, namespace: str | None, default_namespace: str) -> Json:
    """With its name and namespace settled, and without what `kubectl get -o yaml` adds about the exported object."""
    given = body.get("metadata") or {}
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if key not in _SET_BY_THE_SERVER and value is not None}
    meta = parse(_Metadata, given, at="metadata", exact=True).wire()
    if not (meta.get("name") or meta.get("generateName")):
        raise BadInput("metadata.name: this field is required. Add it.")
    meta.setdefault("name", meta.pop("generateName", "") + secrets.token_hex(3))
    for field in ("labels", "annotations"):
        for key, value in meta.get(field, {}).items():
            if not isinstance(value, str):
                raise BadInput(f"metadata.{field}.{key}: should be text. Put the value in quotes.")
    written = meta.pop("namespace", "")
    if kind.namespaced:
        if written and namespace and written != namespace:
            raise BadInput(f"metadata.namespace is {written}, but -n says {namespace}. Drop one of them.")
        meta["namespace"] = written or namespace or default_namespace
    return {key: value for key, value in body.items() if key != "status"} | {"metadata": meta}


def checked(manifest: Json, served: Served, flags: Mapping[str, str]) -> Json:
    """A rollout gets `flags` as annotations, which win over its own."""
    parse(_Envelope, manifest, exact=True)
    annotations = {key: value for key, value in annotations_of(manifest).items() if key not in WRITTEN_BY_SLIPWAY}
    annotations |= flags if served.rollout else {}
    manifest = manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}
    with as_flags(flags):
        served.validate(manifest)
    return manifest
