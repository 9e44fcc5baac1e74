"""`worker`, `crds`, `rbac` and `uninstall`."""

import shutil
from contextlib import closing
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from slipway_operator.activities.context import Context
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD
from slipway_operator.core.objects import finalizers_of
from slipway_operator.core.policy import Topic
from slipway_operator.core.status import Phase
from slipway_operator.core.text import some
from slipway_operator.starter.built_in import confirm, listing, second_copy, ungrouped
from slipway_operator.starter.flags import (
    Apis,
    FlagGroup,
    Kubeconfig,
    KubeContext,
    Scope,
    SystemNamespace,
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


def _worker_flag(name: str, field: FieldInfo) -> object:
    """The settings judge the value, and supply it when the flag is left out."""
    takes: Any = bool if field.annotation in (bool, bool | None) else str
    topic = Topic.TEMPORAL if name.startswith(("temporal_", "task_queue", "workflow_")) else None
    topic = Topic.AGENTS if name.startswith(("agent_", "python_")) else topic
    topic = Topic.CLUSTER if name in ("kubeconfig", "context", "wait_for_cluster") else topic
    return Annotated[takes | None, typer.Option(metavar="VALUE", help=field.description, rich_help_panel=topic)]


_ONLY_VARIABLES = {"default_options", "retention", "webhook_url", "slack_webhook_url", "blocked_after"}
_WORKER = {
    name: _worker_flag(name, field) for name, field in Settings.model_fields.items() if name not in _ONLY_VARIABLES
}


async def worker(flags: Annotated[dict[str, object], FlagGroup(_WORKER, dict)]) -> None:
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
