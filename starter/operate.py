"""`worker`, `crds`, `rbac` and `uninstall`."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from slipway_operator.activities.context import Context
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD
from slipway_operator.core.objects import finalizers_of
from slipway_operator.core.status import Phase
from slipway_operator.core.text import some
from slipway_operator.starter.built_in import confirm, listing, second_copy, ungrouped
from slipway_operator.starter.flags import (
    Apis,
    Kubeconfig,
    KubeContext,
    Scope,
    SystemNamespace,
    TemporalAddress,
    TemporalNamespace,
    Yes,
)
from slipway_operator.starter.resources import Resource, connected, everything, without_traceback
from slipway_operator.starter.views.json_logs import log_as_json
from slipway_operator.starter.views.text import say, say_yaml, table, warn
from slipway_operator.worker import install
from slipway_operator.worker.built_in_worker import standing_worker
from slipway_operator.worker.cluster_lease import CLAIMS, Displaced, Hold, Superseded, all_claims
from slipway_operator.worker.registry import all_apis, select_apis
from slipway_operator.worker.serve import run_worker
from slipway_operator.worker.settings import BuiltInSettings, Settings, state_folder
from slipway_operator.worker.signing.key import key_ref


async def worker(
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
    wait_for_cluster: Annotated[bool | None, typer.Option(help="Start even while the API server is away.")] = None,
    apis: Apis = None,
    queues: Annotated[str | None, typer.Option(help="Task queues to serve: main, ansible. Default: main.")] = None,
    temporal_address: TemporalAddress = None,
    temporal_namespace: TemporalNamespace = None,
    temporal_api_key: Annotated[str | None, typer.Option(help="Prefer TEMPORAL_API_KEY: flags show in ps.")] = None,
    temporal_tls: Annotated[bool | None, typer.Option(help="Implied by an API key or a TLS file.")] = None,
    temporal_tls_ca: Annotated[Path | None, typer.Option(help="The CA that signed Temporal's certificate.")] = None,
    temporal_tls_cert: Annotated[Path | None, typer.Option(help="A client certificate.")] = None,
    temporal_tls_key: Annotated[Path | None, typer.Option(help="The client certificate's key.")] = None,
    temporal_tls_server_name: Annotated[str | None, typer.Option(help="The name to expect of Temporal.")] = None,
    task_queue: Annotated[str | None, typer.Option(help="One for each cluster. Default: slipway.")] = None,
    system_namespace: Annotated[str | None, typer.Option(help="For plans, locks and agents.")] = None,
    agent_image: Annotated[str | None, typer.Option(help="An image with Slipway in it, for agents.")] = None,
    python_image: Annotated[str | None, typer.Option(help="Without that, the Python image for agents.")] = None,
    agent_api_server: Annotated[str | None, typer.Option(help="https://host:port for agents to use.")] = None,
    release_url: Annotated[str | None, typer.Option(help="Where Kubernetes binaries come from.")] = None,
    health_address: Annotated[str | None, typer.Option(help="host:port for /healthz and /readyz.")] = None,
    metrics_address: Annotated[str | None, typer.Option(help="ip:port for Prometheus metrics.")] = None,
    resync: Annotated[float | None, typer.Option(help="Seconds between looks for lost workflows.")] = None,
    watch_silence: Annotated[float | None, typer.Option(help="Seconds until a silent connection is dropped.")] = None,
    workflow_cache: Annotated[int | None, typer.Option(help="Workflows kept in memory.")] = None,
) -> None:
    flags = dict(locals())
    log_as_json()
    with without_traceback():
        await run_worker(Settings.load(**flags).with_profile())


async def crds(
    apply: Annotated[bool, typer.Option("--install", help="Install them. Others' CRDs are left alone.")] = False,
    apis: Apis = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    chosen = select_apis(Settings.load(apis=apis).apis)
    if apply:
        async with connected(Scope(kubeconfig, context)) as opened:
            outcomes = await install.install_crds(opened.kube, chosen)
        say(*table(list(outcomes.items())))
    else:
        say_yaml(install.crds(chosen))


def rbac(apis: Apis = None, system_namespace: SystemNamespace = None) -> None:
    settings = Settings.load(apis=apis, system_namespace=system_namespace)
    say_yaml(install.manifests(settings.system_namespace, select_apis(settings.apis)))


async def uninstall(yes: Yes = False, kubeconfig: Kubeconfig = None, context: KubeContext = None) -> None:
    async with connected(Scope(kubeconfig, context)) as opened:
        await _uninstall(opened, yes=yes)


async def _uninstall(context: Context, *, yes: bool) -> None:
    kube = context.kube
    if sign := await standing_worker(kube):
        raise _not_ours(sign)
    refs = await install.installed(kube)
    lease = await kube.read(CLAIMS)
    if not refs and not lease:
        say("No slipway command has installed anything in this cluster.")
        return
    folder = await state_folder(kube)
    crds = {ref.name for ref in refs if ref.kind == CRD}
    kinds = [
        served
        for api in all_apis()
        for served in api.served
        if (api.name in all_claims(lease or {}) or served.kind.qualified in crds) and await kube.serves(served.kind)
    ]

    async def require_finished() -> None:
        if held := [each for each in (await everything(context, None, kinds) if kinds else []) if _is_unfinished(each)]:
            name = held[0].ref.argument
            raise BadInput(
                f"Work is unfinished: {some(f'{each.ref} ({each.summary.phase})' for each in held)}. "
                f"Nothing was removed.\nFinish it with `slipway watch {name}`, or end it with `slipway delete {name}`."
            )

    with closing(Hold(kube, folder, insists=bool(BuiltInSettings.load().built_in))) as hold:
        if rival := await hold.rival(warn):
            raise second_copy(rival)
        await require_finished()
        say("This removes, with all that they hold:", *listing([*refs, CLAIMS]), f"It also removes {folder}.")
        say("Backups and journals on the nodes stay, and so do CRDs that Slipway did not install.")
        confirm("Remove them?", yes=yes)
        try:
            with ungrouped():
                async with hold.held([]):
                    await require_finished()
                    await install.remove(kube, refs)
        except Displaced as error:
            raise second_copy(str(error)) from None
        except Superseded as error:
            raise _not_ours(f"the worker {error} has claimed it") from None
        await kube.delete(key_ref(context.namespace))
        await kube.delete(CLAIMS)
        shutil.rmtree(folder)
    say("Slipway is uninstalled.")


def _is_unfinished(resource: Resource) -> bool:
    """A finalizer means that a worker still has something to undo, such as a cordon."""
    ended = (
        resource.summary.finished
        or resource.has_no_workflow
        or (resource.has_stopped and not resource.summary.questions)
    )
    return bool(finalizers_of(resource.obj)) or not ended or resource.summary.phase == Phase.DELETING


def _not_ours(sign: str) -> BadInput:
    return BadInput(
        f"This cluster belongs to a standing worker: {sign}. Nothing was removed.\n"
        "Remove that first, as with `helm uninstall`, and then run this again with SLIPWAY_BUILT_IN=true."
    )
