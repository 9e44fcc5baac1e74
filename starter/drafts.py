"""Checks the documents that a person gave, and turns them into manifests that are ready to send."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import quote

from slipway_operator.activities.api import RolloutDriver, Served
from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import annotations_of, dig, labels_of
from slipway_operator.core.status import CONFIRMED_PLAN, WRITTEN_BY_SLIPWAY
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.manifests import Document
from slipway_operator.starter.resources import default_namespace, served_kinds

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
# The worker has another field manager. With the same one, an apply would remove the fields that the worker wrote.
MANAGER = "slipway-cli"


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
    """The document with its name and namespace filled in, and without the fields that the API server sets."""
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
    """Validate a manifest of a served kind. A rollout gets `flags` as annotations, which win over its own."""
    parse(_Envelope, manifest, exact=True)
    annotations = {key: value for key, value in annotations_of(manifest).items() if key not in WRITTEN_BY_SLIPWAY}
    annotations |= flags if served.rollout else {}
    manifest = manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}
    with as_flags(flags):
        served.validate(manifest)
    return manifest


@dataclass(frozen=True)
class Draft:
    origin: str
    kind: Kind
    served: Served | None
    """None for a companion: a Namespace, a Secret or whatever else shares a file with Slipway's resources."""
    manifest: Json
    flags: Mapping[str, str]
    """The annotations that came from flags."""
    name_prefix: str = ""
    """Its generateName, if its name was made from one."""

    @property
    def ref(self) -> Ref:
        return Ref.to(self.kind, self.manifest)

    def driver(self, context: Context) -> RolloutDriver | None:
        return self.served.rollout(context) if self.served and self.served.rollout else None

    def but(self, **metadata: object) -> Self:
        return replace(self, manifest=self.manifest | {"metadata": self.manifest["metadata"] | metadata})

    async def stored(self, kube: Kube) -> Json | None:
        return await kube.read(self.ref) if await kube.serves(self.kind) else None

    async def foreseen(self, kube: Kube) -> Json:
        """As it would be stored, with defaults and other writers' fields, or as written if the server cannot say."""
        with suppress(BadInput, KubeError):
            stored = await self.dry_run(kube)
            del stored["metadata"]["uid"]
            return stored
        return self.manifest

    async def write(self, kube: Kube) -> Json:
        return await kube.apply(self.kind, self.manifest, manager=MANAGER)

    async def dry_run(self, kube: Kube, *, stand_in: str = "") -> Json:
        """The object as the server would store it. `stand_in` is a namespace to use while its own does not exist."""
        meta = self.manifest["metadata"]
        moved = {"namespace": stand_in, "name": f"dry-run-{secrets.token_hex(4)}"} if stand_in else {}
        try:
            stored = await kube.apply(
                self.kind, self.manifest | {"metadata": meta | moved}, manager=MANAGER, dry_run=True
            )
        except KubeError as error:
            if not error.code or error.is_missing_kind:
                raise
            raise BadInput(f"the cluster refuses {self.ref}: {error}") from None
        return stored | {"metadata": stored["metadata"] | {key: meta[key] for key in moved}}


async def drafts_of(
    context: Context, documents: Sequence[Document], flags: Mapping[str, str], namespace: str | None
) -> list[Draft]:
    """Companions come first. `flags` are annotations for each rollout; `namespace` is that of -n."""
    fallback = await default_namespace(context)
    drafts: dict[Ref, Draft] = {}
    for origin, body in documents:
        with blaming(origin):
            served = served_for(body)
            kind = served.kind if served else await _discover(context.kube, str(body["apiVersion"]), str(body["kind"]))
            manifest = cleaned(body, kind, namespace, fallback)
            draft = Draft(origin, kind, served, checked(manifest, served, flags) if served else manifest, flags)
            if not dig(body, "metadata", "name"):
                draft = replace(draft, name_prefix=body["metadata"]["generateName"])
            if draft.ref in drafts:
                raise BadInput(f"{draft.ref} is also in {drafts[draft.ref].origin}. Remove or rename one.")
            drafts[draft.ref] = draft
    ours = [draft.served for draft in drafts.values() if draft.served]
    if not ours:
        raise BadInput(f"None of these documents is of a kind that Slipway serves: {', '.join(_served_names())}.")
    if flags and not any(served.rollout for served in ours):
        flag = min(flags).rpartition("/")[2]
        raise BadInput(f"--{flag} does not apply to the kind {ours[0].kind.name}, which is not a rollout over nodes.")
    return sorted(drafts.values(), key=lambda draft: (draft.served is not None, draft.kind.namespaced))


def request_of(obj: Json) -> object:
    """The part of an object that its author decides."""
    others = (*WRITTEN_BY_SLIPWAY, CONFIRMED_PLAN)
    annotations = {key: value for key, value in annotations_of(obj).items() if key not in others}
    content = {key: value for key, value in obj.items() if key not in ("metadata", "status")}
    return content, labels_of(obj), annotations


async def _discover(kube: Kube, api_version: str, name: str) -> Kind:
    for own in (NODE_HOOK, HEALTH_CHECK):  # Their CRDs may be about to be installed.
        if (own.api_version, own.name) == (api_version, name):
            return own
    try:
        group = await kube.request("GET", f"/{'apis' if '/' in api_version else 'api'}/{quote(api_version)}")
    except KubeError as error:
        if error.code != 404:
            raise
        group = {}
    known = {each["kind"]: each for each in group.get("resources", []) if "/" not in each["name"]}
    if name not in known:
        advice = did_you_mean(name, [*_served_names(), *known]) or " Check apiVersion, or install its CRD first."
        raise BadInput(f"kind: the cluster has no {name} in {api_version}.{advice}")
    return Kind(api_version=api_version, name=name, plural=known[name]["name"], namespaced=known[name]["namespaced"])


def _served_names() -> list[str]:
    return [served.kind.name for served in served_kinds()]
