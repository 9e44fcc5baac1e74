"""Removes what commands have installed in a cluster that has no standing worker."""

import shutil
from contextlib import closing

from slipway_operator.activities.context import Context
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD
from slipway_operator.core.objects import finalizers_of
from slipway_operator.core.status import Phase
from slipway_operator.core.text import some
from slipway_operator.starter.built_in import confirm, listing, second_copy, ungrouped
from slipway_operator.starter.resources import Target, everything
from slipway_operator.starter.views.text import say, warn
from slipway_operator.worker import command_install
from slipway_operator.worker.built_in_worker import standing_worker
from slipway_operator.worker.cluster_lease import CLAIMS, all_claims
from slipway_operator.worker.command_lease import Displaced, Hold, Superseded
from slipway_operator.worker.registry import all_apis
from slipway_operator.worker.settings import BuiltInSettings, state_folder


async def uninstall(context: Context, *, yes: bool) -> None:
    kube = context.kube
    if sign := await standing_worker(kube):
        raise _not_ours(sign)
    refs, lease = await command_install.installed(kube), await kube.read(CLAIMS)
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
                    await command_install.remove(kube, refs)
        except Displaced as error:
            raise second_copy(str(error)) from None
        except Superseded as error:
            raise _not_ours(f"the worker {error} has claimed it") from None
        await kube.delete(CLAIMS)
        shutil.rmtree(folder)
    say("Slipway is uninstalled.")


def _is_unfinished(target: Target) -> bool:
    """A finalizer means that a worker still has something to undo, such as a cordon."""
    ended = target.summary.finished or target.has_no_workflow or (target.has_stopped and not target.summary.questions)
    return bool(finalizers_of(target.obj)) or not ended or target.summary.phase == Phase.DELETING


def _not_ours(sign: str) -> BadInput:
    return BadInput(
        f"This cluster belongs to a standing worker: {sign}. Nothing was removed.\n"
        "Remove that first, as with `helm uninstall`, and then run this again with SLIPWAY_BUILT_IN=true."
    )
