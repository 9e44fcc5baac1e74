"""From documents to manifests that are ready to send, and what sending each of them would do."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from slipway_operator.activities.api import Served
from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, labels_of
from slipway_operator.core.status import WRITTEN_BY_SLIPWAY
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.input.manifests import Document
from slipway_operator.starter.input.validation import blaming, checked, cleaned, served_for
from slipway_operator.starter.targets import default_namespace, served_kinds

# Not the worker's name, so that an apply never takes over, and later drops, what the worker wrote.
_MANAGER = "slipway-cli"


@dataclass(frozen=True)
class Draft:
    origin: str
    kind: Kind
    served: Served | None
    """None for a companion: a Namespace, a Secret or whatever else shares a file with Slipway's resources."""
    manifest: Json

    @property
    def ref(self) -> Ref:
        return Ref.to(self.kind, self.manifest)

    async def write(self, kube: Kube) -> Json:
        return await kube.apply(self.kind, self.manifest, manager=_MANAGER)

    async def dry_run(self, kube: Kube, *, stand_in: str = "") -> Json:
        """The object as the server would store it. `stand_in` is a namespace to use while its own does not exist."""
        meta = self.manifest["metadata"]
        moved = {"namespace": stand_in, "name": f"dry-run-{secrets.token_hex(4)}"} if stand_in else {}
        try:
            stored = await kube.apply(
                self.kind, self.manifest | {"metadata": meta | moved}, manager=_MANAGER, dry_run=True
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
            draft = Draft(origin, kind, served, checked(manifest, served, flags) if served else manifest)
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
    annotations = {key: value for key, value in annotations_of(obj).items() if key not in WRITTEN_BY_SLIPWAY}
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
