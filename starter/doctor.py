"""Checks everything that Slipway depends on, changes none of it, and gives the fix for each fault."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import typer
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from slipway_operator.activities.api import Api
from slipway_operator.activities.context import Context
from slipway_operator.activities.fleet import api as fleet
from slipway_operator.activities.fleet import tokens
from slipway_operator.activities.fleet.members import list_members
from slipway_operator.activities.rollout.plan.warnings import read_trial_notice
from slipway_operator.core.agent_pods import AGENT_ACCOUNT
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SERVICE_ACCOUNT, Kind
from slipway_operator.core.model import Model
from slipway_operator.core.node_task import NODE_TASK
from slipway_operator.core.rbac import Permission
from slipway_operator.core.text import count, gist, some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.flags import (
    Apis,
    Format,
    Kubeconfig,
    KubeContext,
    Output,
    SystemNamespace,
    TemporalAddress,
    TemporalNamespace,
)
from slipway_operator.starter.resources import everything
from slipway_operator.starter.views.text import roughly, say, say_json
from slipway_operator.worker import cluster_lease, install
from slipway_operator.worker.built_in_worker import built_in_apis
from slipway_operator.worker.cluster_lease import holder_of, is_held
from slipway_operator.worker.connections import connect_temporal, open_context
from slipway_operator.worker.install import AGENT_GRANTS, WORKER_ACCOUNT, Footprint, worker_grants
from slipway_operator.worker.registry import select_apis, served_by
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.signing.key import KEY_GRANTS
from slipway_operator.worker.task_queue import live_pollers
from slipway_operator.workflows import search

_GRANT_ACCESS = "slipway rbac | kubectl apply -f -"
_AS_ADMINISTRATOR = "run this as an administrator"
_RPC_TIMEOUT = timedelta(seconds=10)


async def doctor(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    system_namespace: SystemNamespace = None,
    apis: Apis = None,
    temporal_address: TemporalAddress = None,
    temporal_namespace: TemporalNamespace = None,
    task_queue: Annotated[str | None, typer.Option(help="The worker's. Default: slipway.")] = None,
    worker_user: Annotated[str | None, typer.Option(help="Who the worker is. Default: its service account.")] = None,
    output: Output = Format.TEXT,
) -> None:
    flags = {name: value for name, value in locals().items() if name not in ("worker_user", "output")}
    findings = []
    async for finding in Doctor(Settings.load(**flags).with_profile(), worker_user).examine():
        findings.append(finding)
        if output == Format.TEXT:
            say(finding.text())
    if output == Format.JSON:
        say_json([finding.model_dump() for finding in findings])
    if any(finding.result == "failed" for finding in findings):
        raise typer.Exit(1)


class Diagnosis(Model):
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""

    def text(self) -> str:
        return f"{self.result:9}{self.check:20}{self.detail}" + (f"\n{'':29}Fix: {self.fix}" if self.fix else "")


def _ok(check: str, detail: str) -> Diagnosis:
    return Diagnosis(check=check, result="ok", detail=detail)


def _fault(check: str, detail: str, fix: str, *, serious: bool = True) -> Diagnosis:
    return Diagnosis(check=check, result="failed" if serious else "warning", detail=detail, fix=fix)


def _verdict(check: str, fine: str, fault: str, fix: str, *, serious: bool = True) -> Diagnosis:
    return _fault(check, fault, fix, serious=serious) if fault else _ok(check, fine)


class Doctor:
    def __init__(self, settings: Settings, worker_user: str | None) -> None:
        self._settings = settings
        self._worker_user = worker_user
        self._apis: Sequence[Api] = select_apis(settings.apis)
        self._built_in = False

    async def examine(self) -> AsyncIterator[Diagnosis]:
        """A cluster that is down does not hide what is wrong with Temporal, nor the other way round."""
        try:
            context = open_context(self._settings)
            try:
                async for finding in self._cluster(context):
                    yield finding
            finally:
                await context.close()
        except (BadInput, KubeError) as error:
            yield _fault("cluster", str(error), "check that it is up, and --kubeconfig, --context or KUBECONFIG")
        if self._built_in:
            return
        async for finding in self._temporal():
            yield finding

    async def _cluster(self, context: Context) -> AsyncIterator[Diagnosis]:
        version = await context.kube.request("GET", "/version")
        server = (await context.kube.credentials.current()).server
        yield _ok("cluster", f"{server} runs {version['gitVersion']}")
        if notice := await read_trial_notice(context.kube):
            detail, _, fix = notice.partition(". ")
            yield _fault("trial", detail, fix, serious=False)
        if (served := await built_in_apis(context.kube, self._settings)) is not None:
            self._built_in = True
            async for finding in _built_in(context, select_apis(self._settings.apis or served or ["kubeadm"])):
                yield finding
            return
        yield await self._crds(context)
        account = f"system:serviceaccount:{context.namespace}:"
        wanted = [*KEY_GRANTS, *(grant for api in self._apis for grant in worker_grants(api))]
        try:
            yield await _permissions(context, "worker", self._worker_user or account + WORKER_ACCOUNT, wanted)
            if any(served.rollout for served in served_by(self._apis)):
                yield await _permissions(context, "agent", account + AGENT_ACCOUNT, AGENT_GRANTS)
        except KubeError as error:
            if error.code != 403:
                raise
            yield _fault("permissions", f"not checked: {error}", _AS_ADMINISTRATOR, serious=False)
        for api in self._apis:
            for finding in await _upstream(context, api):
                yield finding
        if fleet.API in self._apis:
            for finding in await _member_tokens(context):
                yield finding
        try:
            yield await _resources(context)
        except KubeError as error:
            yield _fault("resources", f"not checked: {error}", "see to the findings above", serious=False)

    async def _crds(self, context: Context) -> Diagnosis:
        """An API with none of its CRDs counts as unused, unless --apis names it."""
        lacking = {api.name: [crd for crd in _kinds(api) if not await context.kube.serves(crd)] for api in self._apis}
        in_use = [api for api in self._apis if len(lacking[api.name]) < len(_kinds(api))]
        unused = [] if self._settings.apis or not in_use else [api.name for api in self._apis if api not in in_use]
        self._apis = [api for api in self._apis if api.name not in unused]
        missing = [kind.qualified for api in self._apis for kind in lacking[api.name]]
        if any(served.rollout for served in served_by(self._apis)) and not await context.kube.serves(NODE_TASK):
            missing.append(NODE_TASK.qualified)
        names = ",".join(api.name for api in self._apis)
        fine = f"installed for {names.replace(',', ', ')}" + (f"; not in use: {', '.join(unused)}" if unused else "")
        fault = f"missing: {some(missing)}" if missing else ""
        return _verdict("CRDs", fine, fault, f"slipway crds --install --apis {names}")

    async def _temporal(self) -> AsyncIterator[Diagnosis]:
        place = f"namespace {self._settings.temporal_namespace} at {self._settings.temporal_address}"
        try:
            client = await connect_temporal(self._settings)
            request = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(request, timeout=_RPC_TIMEOUT)
            yield _ok("Temporal", place)
            yield await _search_attributes(client)
            for finding in await self._pairing(client):
                yield finding
            queue = self._settings.task_queue
            yield await _workers(client, queue, "slipway worker", serious=True)
            for name in sorted({name for api in self._apis for name in api.queues}):
                yield await _workers(client, f"{queue}-{name}", f"slipway worker --queues {name}", serious=False)
        except BadInput as error:
            fix = "start Temporal, or set TEMPORAL_ADDRESS and the TLS variables as the worker has them"
            if "temporal_address" not in self._settings.model_fields_set:
                fix += "; if the worker is gone for good, set SLIPWAY_BUILT_IN=true, and each command is its own"
            yield _fault("Temporal", f"cannot use {place}: {str(error).splitlines()[-1].strip()}", fix)
        except RPCError as error:
            create = f"temporal operator namespace create --namespace {self._settings.temporal_namespace}"
            fix = f"check TEMPORAL_NAMESPACE and the credentials, or run: {create}"
            yield _fault("Temporal", f"cannot use {place}: {error.message}", fix)

    async def _pairing(self, client: Client) -> list[Diagnosis]:
        settings = self._settings
        try:
            async with Kube(from_environment(settings.kubeconfig, settings.context)) as kube:
                found = await cluster_lease.conflicts(kube, client, settings, [api.name for api in self._apis])
        except (BadInput, KubeError, RPCError) as error:
            return [_fault("pairing", f"not checked: {error}", "see to the findings above", serious=False)]
        fine = f"neither this cluster nor the task queue {settings.task_queue} has another partner"
        return [_fault("pairing", each.detail, each.fix) for each in found] or [_ok("pairing", fine)]


async def _built_in(context: Context, apis: Sequence[Api]) -> AsyncIterator[Diagnosis]:
    holder = ""
    with suppress(KubeError):
        lease = await context.kube.read(cluster_lease.CLAIMS) or {}
        holder = holder_of(lease) if is_held(lease) else ""
    now = f"process {holder} serves it now" if holder else "none runs now, and `slipway watch NAME` goes on with work"
    yield _ok("workers", f"no standing one, so each command brings its own; {now}")
    lacking = await Footprint(context.kube, context.namespace, apis).lacking_rights()
    fault = f"you may not {some(lacking)}" if lacking else ""
    yield _verdict("your permissions", "you have all that such a command needs", fault, _AS_ADMINISTRATOR)
    for api in apis:
        for finding in await _upstream(context, api):
            yield finding


def _kinds(api: Api) -> list[Kind]:
    specs = [crd["spec"] for crd in api.crds()]
    return [
        Kind(
            api_version=f"{spec['group']}/{spec['versions'][0]['name']}",
            name=spec["names"]["kind"],
            plural=spec["names"]["plural"],
        )
        for spec in specs
    ]


async def _permissions(context: Context, who: str, user: str, grants: Sequence[Permission]) -> Diagnosis:
    groups = ["system:authenticated"]
    if user.startswith("system:serviceaccount:"):
        namespace, _, account = user.removeprefix("system:serviceaccount:").partition(":")
        groups += ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        if not await context.kube.get(SERVICE_ACCOUNT, account, namespace):
            return _fault(f"{who} permissions", f"no ServiceAccount {namespace}/{account}", _GRANT_ACCESS)
    refused = await install.refused(context.kube, grants, context.namespace, {"user": user, "groups": groups})
    fault = f"{user} may not {some(refused)}" if refused else ""
    return _verdict(f"{who} permissions", f"{user} has all that it needs", fault, _GRANT_ACCESS)


async def _upstream(context: Context, api: Api) -> list[Diagnosis]:
    if api.upstream is None:
        return []
    try:
        conflicts = await api.upstream.conflicts(context.kube, [served.kind for served in api.served])
    except KubeError as error:
        if error.code != 403:
            raise
        return [_fault("upstream", f"{api.name}: not checked: {error}", _AS_ADMINISTRATOR, serious=False)]
    faults = [_fault("upstream", f"{api.name}: {each.detail}", each.fix, serious=each.serious) for each in conflicts]
    return faults or [_ok("upstream", f"{api.name}: nothing of upstream's is in the way")]


async def _member_tokens(hub: Context) -> list[Diagnosis]:
    check = "member tokens"
    try:
        members = await list_members(hub)
    except KubeError as error:
        return [_fault(check, f"not checked: {error}", _AS_ADMINISTRATOR, serious=False)]
    now = datetime.now(UTC)
    faults = [
        _fault(check, f"{each.name}: {trouble}", tokens.how_to_add(each.name), serious=tokens.has_expired(each, now))
        for each in members
        if (trouble := tokens.trouble_with(each, now))
    ]
    return faults or ([_ok(check, "none is permanent, expired or overdue")] if members else [])


async def _resources(context: Context) -> Diagnosis:
    resources = await everything(context, None)
    troubled = [resource for resource in resources if resource.summary.retrying or not resource.is_current]
    fault = "; ".join(
        f"{resource.ref}: {gist(resource.summary.retrying) or 'no worker has picked it up'}"
        for resource in troubled[:3]
    )
    fix = f"see the worker's log, and: slipway status {troubled[0].ref.argument}" if troubled else ""
    return _verdict("resources", f"{len(resources)} found, none of them held up by a worker", fault, fix, serious=False)


async def _search_attributes(client: Client) -> Diagnosis:
    request = ListSearchAttributesRequest(namespace=client.namespace)
    names = [key.name for key in search.KEYS]
    try:
        known = (await client.operator_service.list_search_attributes(request, timeout=_RPC_TIMEOUT)).custom_attributes
    except RPCError as error:
        fix = f"make sure that these exist as Keyword: {', '.join(names)}"
        return _fault("search attributes", f"not checked: {error.message}", fix, serious=False)
    missing = [name for name in names if known.get(name) != IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD]
    fault = f"{', '.join(missing)} not registered, so the UI cannot search by resource or node" if missing else ""
    flags = " ".join(f"--name {name} --type Keyword" for name in missing)
    fix = f"temporal operator search-attribute create --namespace {client.namespace} {flags}, and restart the worker"
    return _verdict("search attributes", "registered", fault, fix, serious=False)


async def _workers(client: Client, queue: str, command: str, *, serious: bool) -> Diagnosis:
    pollers = await live_pollers(client, queue)
    alive = [f"{identity.partition(' ')[0]} ({roughly(silence)} ago)" for identity, silence in pollers.items()]
    fine = f"{count(len(alive), 'worker')} polled {queue}: {some(alive)}"
    fault = "" if alive else f"no worker polls the task queue {queue}"
    return _verdict("workers", fine, fault, f"start `{command}`, or check --task-queue", serious=serious)
