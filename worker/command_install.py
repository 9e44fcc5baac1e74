"""What a command installs in a cluster, and how it is found again."""

import asyncio
from collections.abc import Sequence

from slipway_operator.activities.api import Api
from slipway_operator.core.agent_pods import PRIORITY_CLASSES
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD, LEASE, NAMESPACE, SERVICE_ACCOUNT, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_deleting, labels_of
from slipway_operator.core.rbac import ADMISSION_KINDS, MANAGE, RUN_COMMANDS, Grant, Permission
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker import install

LABEL = "slipway.dev/installed-by"
_OURS = {LABEL: "command"}
_RBAC = "rbac.authorization.k8s.io/v1"
_KINDS = (
    CRD,
    NAMESPACE,
    SERVICE_ACCOUNT,
    PRIORITY_CLASSES,
    Kind(api_version=_RBAC, name="Role", plural="roles"),
    Kind(api_version=_RBAC, name="RoleBinding", plural="rolebindings"),
    Kind(api_version=_RBAC, name="ClusterRole", plural="clusterroles", namespaced=False),
    *ADMISSION_KINDS,
)
_EVERYTHING = Grant(Kind(api_version="*/*", name="*", plural="*"), ("*",))


class Footprint:
    """The worker acts as whoever runs the command, so it has no account here."""

    def __init__(self, kube: Kube, namespace: str, apis: Sequence[Api]) -> None:
        self._kube, self._namespace, self._apis = kube, namespace, apis

    async def lacking_rights(self) -> set[str]:
        if not await install.refused(self._kube, [_EVERYTHING], self._namespace):
            return set()
        grants: list[Permission] = [Grant(kind, MANAGE, at_home=kind.namespaced) for kind in _KINDS]
        grants += [grant for api in self._apis for grant in install.worker_grants(api)]
        grants += [*install.AGENT_GRANTS, RUN_COMMANDS, Grant(LEASE, MANAGE)]  # One can grant only what one has.
        return await install.refused(self._kube, grants, self._namespace)

    async def missing(self) -> list[Ref]:
        return [_ref(wanted) for wanted, found in await self._compare() if not found]

    async def install(self) -> None:
        """Adds what is missing, and brings its own up to date. Anyone else's stays, but for the namespace's label."""
        crds = []
        for wanted, found in await self._compare():
            kind = _ref(wanted).kind
            if found and LABEL not in labels_of(found):
                if kind == NAMESPACE:
                    await self._kube.patch(kind, found, {"metadata": {"labels": labels_of(wanted)}})
            elif kind == CRD:
                crds.append(_marked(wanted, labels=_OURS))
            elif kind == NAMESPACE:
                await self._kube.apply(kind, _marked(wanted, labels=_OURS))
            else:
                # As Helm would have written it, or `helm install` would refuse to take it over.
                release = {"meta.helm.sh/release-name": "slipway", "meta.helm.sh/release-namespace": self._namespace}
                labels = _OURS | {"app.kubernetes.io/managed-by": "Helm"}
                await self._kube.apply(kind, _marked(wanted, labels=labels, annotations=release), manager="helm")
        await install.establish(self._kube, crds)

    async def _compare(self) -> list[tuple[Json, Json | None]]:
        if not await self._kube.serves(ADMISSION_KINDS[0]):
            raise BadInput("This cluster has no ValidatingAdmissionPolicy. Slipway needs Kubernetes 1.30 or later.")
        wanted = [*install.manifests(self._namespace, self._apis, worker=False), *install.crds(self._apis)]
        found = await asyncio.gather(*(self._kube.read(_ref(each)) for each in wanted))
        for each, existing in zip(wanted, found, strict=True):
            if existing and is_deleting(existing):
                raise BadInput(f"{_ref(each)} is being deleted. Wait until it is gone.")
        return list(zip(wanted, found, strict=True))


async def installed(kube: Kube) -> list[Ref]:
    """Whatever a command has installed, in any version. Helm takes the label off what it takes over."""
    return [Ref.to(kind, obj) for kind in _KINDS async for obj in kube.each(kind, labels=LABEL, metadata_only=True)]


async def remove(kube: Kube, refs: Sequence[Ref]) -> None:
    """Returns when they are gone. The policies go last, since they guard the kinds."""
    for batch in ([ref for ref in refs if ref.kind == CRD], [ref for ref in refs if ref.kind != CRD]):
        for ref in batch:
            await kube.delete(ref)
        for ref in batch:
            await _until_gone(kube, ref)


async def _until_gone(kube: Kube, ref: Ref) -> None:
    for _ in range(600):
        if not await kube.read(ref):
            return
        await asyncio.sleep(0.2)
    raise KubeError(409, f"{ref} is still being deleted. See why with: kubectl describe {ref}")


def _ref(manifest: Json) -> Ref:
    return Ref.to(next(kind for kind in _KINDS if kind.name == manifest["kind"]), manifest)


def _marked(manifest: Json, **marks: dict[str, str]) -> Json:
    meta = manifest["metadata"]
    return manifest | {"metadata": meta | {field: meta.get(field, {}) | more for field, more in marks.items()}}
