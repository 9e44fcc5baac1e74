"""What Slipway needs in a cluster: its namespace, two least-privileged accounts, admission policies and CRDs."""

import asyncio
from collections.abc import Iterable, Sequence

from slipway_operator.activities.api import Api
from slipway_operator.activities.fleet import api as fleet
from slipway_operator.activities.rollout.grants import ROLLOUT_GRANTS
from slipway_operator.activities.rollout.hooks import models
from slipway_operator.activities.rollout.plan.warnings import SURROUNDINGS_GRANTS
from slipway_operator.core import health_checks
from slipway_operator.core.agent_pods import AGENT_ACCOUNT, PRIORITY_CLASSES, priority_class
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD, EVENT, LEASE, NAMESPACE, SERVICE_ACCOUNT, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK, NodeTaskSpec, NodeTaskStatus
from slipway_operator.core.objects import annotations_of, digest, is_deleting, is_true, labels_of, name_of
from slipway_operator.core.rbac import (
    ADMISSION_KINDS,
    COMMANDS_ROLE,
    EDIT,
    MANAGE,
    READ,
    RUN_COMMANDS,
    Grant,
    Permission,
    UrlGrant,
    rules,
    status_of,
)
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Waits, changes_to
from slipway_operator.worker import admission
from slipway_operator.worker.cluster_lease import PAIRING_GRANTS
from slipway_operator.worker.registry import all_apis
from slipway_operator.worker.settings import DEFAULT_NAMESPACE
from slipway_operator.worker.signing.key import KEY_GRANTS, KEY_SECRET

WORKER_ACCOUNT = "slipway-worker"
AGENT_GRANTS = (Grant(NODE_TASK, READ, at_home=True), status_of(NODE_TASK)._replace(at_home=True))
_INSTALLED = "slipway.dev/installed-schema"
_RBAC = "rbac.authorization.k8s.io"
_REVIEW = Kind(
    api_version="authorization.k8s.io/v1", name="SubjectAccessReview", plural="subjectaccessreviews", namespaced=False
)
_OWN_REVIEW = _REVIEW.but(name="SelfSubjectAccessReview", plural="selfsubjectaccessreviews")
LABEL = "slipway.dev/installed-by"
"""On whatever a command has installed."""
_OURS = {LABEL: "command"}
_KINDS = (
    CRD,
    NAMESPACE,
    SERVICE_ACCOUNT,
    PRIORITY_CLASSES,
    Kind(api_version=f"{_RBAC}/v1", name="Role", plural="roles"),
    Kind(api_version=f"{_RBAC}/v1", name="RoleBinding", plural="rolebindings"),
    Kind(api_version=f"{_RBAC}/v1", name="ClusterRole", plural="clusterroles", namespaced=False),
    *ADMISSION_KINDS,
)
_EVERYTHING = Grant(Kind(api_version="*/*", name="*", plural="*"), ("*",))


def crd() -> Json:
    columns = [
        Column("Node", ".spec.nodeName"),
        Column("Action", ".spec.action"),
        Column("Phase", ".status.phase"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    result = definition(NODE_TASK, NodeTaskSpec, NodeTaskStatus, columns=columns)
    spec = result["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"]["step"]["pattern"] = "^[a-z0-9][a-z0-9.-]{0,200}$"
    return result


def worker_grants(api: Api) -> list[Permission]:
    grants: list[Permission] = [Grant(EVENT, ("create",)), *PAIRING_GRANTS, *api.grants]
    for served in api.served:
        grants += [Grant(served.kind, EDIT), status_of(served.kind), *(Grant(r.kind, READ) for r in served.related)]
        grants += (*ROLLOUT_GRANTS, *SURROUNDINGS_GRANTS) if served.rollout else ()
    watched = {kind for served in api.served for kind in (served.kind, *(each.kind for each in served.related))}
    # A kind that is not installed is waited for by watching its CRD.
    custom = sorted(kind.qualified for kind in watched if "." in kind.group)
    return [*grants, Grant(CRD, ("list", "watch"), names=tuple(custom))]


def manifests(
    namespace: str = DEFAULT_NAMESPACE, apis: Sequence[Api] | None = None, *, worker: bool = True
) -> list[Json]:
    """Everything but the CRDs and the worker's Deployment. Without `worker`, also leave out its account and roles."""
    result = [NAMESPACE.new(namespace, labels={"pod-security.kubernetes.io/enforce": "privileged"})]
    result += [SERVICE_ACCOUNT.new(WORKER_ACCOUNT, namespace)] if worker else []
    result.append(SERVICE_ACCOUNT.new(AGENT_ACCOUNT, namespace))
    result.append(priority_class())
    result += roles(AGENT_ACCOUNT, AGENT_ACCOUNT, namespace, AGENT_GRANTS)
    if not worker:
        return [*result, _commands_role(), *admission.policies(namespace)]
    result += roles(KEY_SECRET, WORKER_ACCOUNT, namespace, KEY_GRANTS)
    for api in apis or all_apis():
        result += roles(f"{WORKER_ACCOUNT}-{api.name}", WORKER_ACCOUNT, namespace, worker_grants(api))
        result += admission.member_secrets(namespace, WORKER_ACCOUNT) if api is fleet.API else []
    return [*result, _commands_role(), *health_check_reader(namespace), *admission.policies(namespace)]


def _commands_role() -> Json:
    """Nobody is bound to it until an administrator says so."""
    head = {"apiVersion": f"{_RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": COMMANDS_ROLE}}
    return head | {"rules": [RUN_COMMANDS.rule()]}


def health_check_reader(namespace: str) -> list[Json]:
    """It allows nothing until an administrator labels a ClusterRole."""
    head = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": health_checks.READER_ROLE}}
    selectors = [{"matchLabels": {health_checks.READER_LABEL: "true"}}]
    role = head | {"kind": "ClusterRole", "aggregationRule": {"clusterRoleSelectors": selectors}}
    return [role, binding(role, WORKER_ACCOUNT, namespace)]


def binding(role: Json, account: str, namespace: str) -> Json:
    return {
        "apiVersion": role["apiVersion"],
        "metadata": role["metadata"],
        "kind": f"{role['kind']}Binding",
        "roleRef": {"apiGroup": _RBAC, "kind": role["kind"], "name": name_of(role)},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
    }


def roles(name: str, account: str, namespace: str, grants: Sequence[Permission]) -> list[Json]:
    result: list[Json] = []
    for kind, at_home in (("ClusterRole", False), ("Role", True)):
        if allowed := rules(grants, at_home=at_home):
            metadata = {"name": name, **({"namespace": namespace} if at_home else {})}
            role = {"apiVersion": f"{_RBAC}/v1", "metadata": metadata, "kind": kind, "rules": allowed}
            result += [role, binding(role, account, namespace)]
    return result


def crds(apis: Sequence[Api] | None = None) -> list[Json]:
    """Two APIs may share the kind of their records."""
    of_apis = {name_of(crd): crd for api in apis or all_apis() for crd in api.crds()}
    return [crd(), models.crd(), health_checks.crd(), *of_apis.values()]


async def install_crds(kube: Kube, apis: Sequence[Api] | None = None) -> dict[str, str]:
    """Say what happened to each. One that someone else installed, or changed since, is left alone."""
    return await establish(kube, crds(apis))


async def establish(kube: Kube, wanted: Sequence[Json]) -> dict[str, str]:
    outcomes = {name_of(crd): await install_crd(kube, crd) for crd in wanted}
    waits = Waits(kube)
    for name in outcomes:

        async def established(name: str = name) -> bool:
            return is_true(await kube.get(CRD, name) or {}, "Established")

        await waits.until(established, changes_to(Ref(kind=CRD, name=name)), deadline=None)
    waits.close()
    return outcomes


async def install_crd(kube: Kube, crd: Json) -> str:
    before = await kube.get(CRD, name_of(crd))
    if before and annotations_of(before).get(_INSTALLED) != digest(before["spec"]):
        return "left alone: not installed by Slipway"
    # One write: a CRD that was stored without its mark would look like someone else's. The dry run adds the defaults.
    stored = await kube.apply(CRD, crd, dry_run=True)
    marks = annotations_of(crd) | {_INSTALLED: digest(stored["spec"])}
    after = await kube.apply(CRD, crd | {"metadata": crd["metadata"] | {"annotations": marks}})
    return "created" if not before else "unchanged" if before["spec"] == after["spec"] else "updated"


async def refused(kube: Kube, grants: Iterable[Permission], home: str, subject: Json | None = None) -> set[str]:
    """What the subject, a `user` and its `groups`, may not do, in words. Without one it is about the caller."""
    kind = _REVIEW if subject else _OWN_REVIEW

    async def refusal(need: str, question: Json) -> str:
        review = await kube.create(kind, kind.new("") | {"spec": {**(subject or {}), **question}})
        return "" if review["status"]["allowed"] else need

    needs = [need for grant in dict.fromkeys(grants) for need in _questions(grant, home)]
    return set(await asyncio.gather(*(refusal(*need) for need in needs))) - {""}


def _questions(grant: Permission, home: str) -> list[tuple[str, Json]]:
    """Each thing that the grant allows, in words and as a review asks it."""
    if isinstance(grant, UrlGrant):
        return [(f"get {grant.url}", {"nonResourceAttributes": {"verb": "get", "path": grant.url}})]
    what = {"group": grant.kind.group, "resource": grant.kind.plural, "subresource": grant.subresource}
    what["namespace"] = home if grant.at_home else ""
    return [
        (f"{verb} {grant.rule()['resources'][0]}", {"resourceAttributes": what | {"verb": verb, "name": name}})
        for verb in grant.verbs
        for name in grant.names or [""]
    ]


class Footprint:
    """What a command installs. Its worker acts as whoever runs the command, so that gets no account."""

    def __init__(self, kube: Kube, namespace: str, apis: Sequence[Api]) -> None:
        self._kube = kube
        self._namespace = namespace
        self._apis = apis

    async def lacking_rights(self) -> set[str]:
        if not await refused(self._kube, [_EVERYTHING], self._namespace):
            return set()
        grants: list[Permission] = [Grant(kind, MANAGE, at_home=kind.namespaced) for kind in _KINDS]
        grants += [grant for api in self._apis for grant in worker_grants(api)]
        grants += [*AGENT_GRANTS, *KEY_GRANTS, RUN_COMMANDS, Grant(LEASE, MANAGE)]  # One can grant only what one has.
        return await refused(self._kube, grants, self._namespace)

    async def missing(self) -> list[Ref]:
        return [_ref(wanted) for wanted, found in await self._compare() if not found]

    async def install(self) -> None:
        """Adds what is missing, and brings its own up to date. Anyone else's stays, but for the namespace's label."""
        own_crds = []
        for wanted, found in await self._compare():
            kind = _ref(wanted).kind
            if found and LABEL not in labels_of(found):
                if kind == NAMESPACE:
                    await self._kube.patch(kind, found, {"metadata": {"labels": labels_of(wanted)}})
            elif kind == CRD:
                own_crds.append(_marked(wanted, labels=_OURS))
            elif kind == NAMESPACE:
                await self._kube.apply(kind, _marked(wanted, labels=_OURS))
            else:
                # As Helm would have written it, or `helm install` would refuse to take it over.
                release = {"meta.helm.sh/release-name": "slipway", "meta.helm.sh/release-namespace": self._namespace}
                labels = _OURS | {"app.kubernetes.io/managed-by": "Helm"}
                await self._kube.apply(kind, _marked(wanted, labels=labels, annotations=release), manager="helm")
        await establish(self._kube, own_crds)

    async def _compare(self) -> list[tuple[Json, Json | None]]:
        if not await self._kube.serves(ADMISSION_KINDS[0]):
            raise BadInput("This cluster has no ValidatingAdmissionPolicy. Slipway needs Kubernetes 1.30 or later.")
        wanted = [*manifests(self._namespace, self._apis, worker=False), *crds(self._apis)]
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
