"""What Slipway needs in a cluster: its namespace, two least-privileged accounts, admission policies and CRDs."""

import asyncio
from collections.abc import Iterable, Sequence

from slipway_operator.activities.api import Api
from slipway_operator.activities.rollout.grants import ROLLOUT_GRANTS
from slipway_operator.activities.rollout.hooks import models
from slipway_operator.activities.rollout.plan.warnings import SURROUNDINGS_GRANTS
from slipway_operator.core import health_checks
from slipway_operator.core.agent_pods import AGENT_ACCOUNT, priority_class
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import CRD, EVENT, NAMESPACE, SERVICE_ACCOUNT, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK, NodeTaskSpec, NodeTaskStatus
from slipway_operator.core.objects import annotations_of, digest, is_true, name_of
from slipway_operator.core.rbac import (
    COMMANDS_ROLE,
    EDIT,
    READ,
    RUN_COMMANDS,
    Grant,
    Permission,
    UrlGrant,
    rules,
    status_of,
)
from slipway_operator.kube.client import Kube
from slipway_operator.kube.waits import Waits, changes_to
from slipway_operator.worker import admission
from slipway_operator.worker.cluster_lease import PAIRING_GRANTS
from slipway_operator.worker.registry import all_apis
from slipway_operator.worker.settings import DEFAULT_NAMESPACE

WORKER_ACCOUNT = "slipway-worker"
AGENT_GRANTS = (Grant(NODE_TASK, READ, at_home=True), status_of(NODE_TASK)._replace(at_home=True))
_INSTALLED = "slipway.dev/installed-schema"
_RBAC = "rbac.authorization.k8s.io"
_REVIEW = Kind(
    api_version="authorization.k8s.io/v1", name="SubjectAccessReview", plural="subjectaccessreviews", namespaced=False
)
_OWN_REVIEW = _REVIEW.but(name="SelfSubjectAccessReview", plural="selfsubjectaccessreviews")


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
    for api in apis or all_apis():
        result += roles(f"{WORKER_ACCOUNT}-{api.name}", WORKER_ACCOUNT, namespace, worker_grants(api))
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
    return [
        crd(),
        models.crd(),
        health_checks.crd(),
        *(crd for api in apis or all_apis() for crd in api.crds()),
    ]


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
