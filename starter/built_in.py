"""On a cluster without a standing worker, a command installs what it needs and is the worker while it runs."""

import asyncio
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import typer
from temporalio.client import Client

from slipway_operator.activities.context import Context
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.objects import is_deleting
from slipway_operator.core.status import Phase
from slipway_operator.core.text import some
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import changes_to
from slipway_operator.starter.flags import Format
from slipway_operator.starter.resources import Resource, everything, served_kinds, still_cordoned
from slipway_operator.starter.views.json_logs import logging_to
from slipway_operator.starter.views.progress import follow_all
from slipway_operator.starter.views.text import table, warn
from slipway_operator.worker import built_in_temporal
from slipway_operator.worker.built_in_health import require_room
from slipway_operator.worker.built_in_worker import built_in_apis, fenced, is_busy, serving
from slipway_operator.worker.cluster_lease import CLAIMS, Displaced, Hold, Superseded, Uninstalled, is_held
from slipway_operator.worker.install import Footprint
from slipway_operator.worker.registry import all_apis, select_apis, served_by
from slipway_operator.worker.remit import Remit, ask_holder_to_serve, named_on
from slipway_operator.worker.settings import BuiltInSettings, state_folder

_UNDER_A_POLICY = ("kubeadm", "node-rollout")
_MOST_OTHERS = 10
Write = Callable[[Context], Awaitable[list[Resource]]]
"""Writes what a command asks for, and returns the resources that its worker is to serve."""


async def built_in_for(context: Context, kinds: Sequence[Kind]) -> "BuiltInWorker | None":
    """The worker for new resources of these kinds. None means that a standing worker will do the work."""
    if (names := await built_in_apis(context.kube)) is None:
        return None
    if FLEET_ROLLOUT in kinds:
        raise BadInput("A FleetRollout needs a hub with a standing worker. Install the chart with apis.fleet=true.")
    needed = [api for api in all_apis() if {served.kind for served in api.served} & set(kinds)]
    names += _UNDER_A_POLICY if any(served.standing for served in served_by(needed)) else ()
    worker = BuiltInWorker(context, [*names, *(api.name for api in needed)])
    await worker.require_clearance()
    return worker


async def built_in_of(resource: Resource) -> "BuiltInWorker | None":
    """The worker for a resource that exists. It serves only the APIs that an earlier command was allowed to install."""
    names = await built_in_apis(resource.context.kube)
    ours = names and any(served.kind == resource.ref.kind for served in served_by(select_apis(names)))
    return BuiltInWorker(resource.context, names) if names and ours else None


async def see_through(
    resource: Resource, *, wait: bool, output: Format = Format.TEXT, hoped: Phase | None = Phase.SUCCEEDED
) -> None:
    """Follow the resource if `wait` says so, or if its latest change needs this command as its worker."""
    idle = resource.has_stopped and not is_deleting(resource.obj)
    worker = None if idle else await built_in_of(resource)
    if not (idle or worker) and await built_in_apis(resource.context.kube) is not None:
        warn(
            f"warning: this cluster has no worker for {resource.ref}, so it stands still. "
            "To have a command do the work, run: slipway apply -f FILE"
        )
    if not worker or not await worker.may_serve():
        if wait:
            await follow_all([resource], output, hoped)
        return
    async with worker.attending(resource):
        if wait or await worker.is_needed_for(resource):
            await follow_all([resource], output, hoped, attended=True)


async def is_unattended(resource: Resource) -> bool:
    """Whether the resource has work left that stands still until a command serves it."""
    if resource.has_stopped or not await built_in_of(resource):
        return False
    lease = await resource.context.kube.read(CLAIMS) or {}
    return not (
        is_held(lease) and await Remit(resource.context.home, served_kinds(), named_on(lease)).covers(resource.ref)
    )


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise BadInput("There is no terminal on which to ask, so nothing was changed. To go ahead, add --yes.")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Otherwise Ctrl-C would wait for Enter.
    try:
        if not typer.confirm(question, err=True):
            raise BadInput("Nothing was changed.")
    finally:
        signal.signal(signal.SIGINT, handler)


def listing(refs: Sequence[Ref]) -> list[str]:
    by_kind = groupby(sorted(refs, key=lambda ref: ref.kind.name), lambda ref: ref.kind.name)
    return table([(f"  {kind}", ", ".join(ref.name for ref in same)) for kind, same in by_kind])


def second_copy(rival: str) -> BadInput:
    return BadInput(
        f"Another slipway command is working on this cluster: process {rival}. Nothing was changed.\n"
        "Let it finish, or stop it. `slipway list` shows its work, and `slipway watch NAME` follows it."
    )


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raise the error that ended a task group, in place of the ExceptionGroup around it."""
    try:
        yield
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None


class BuiltInWorker:
    def __init__(self, context: Context, apis: Sequence[str]) -> None:
        self._context = context
        self._apis = select_apis(apis)
        self._settings = BuiltInSettings.load()
        self._footprint = Footprint(context.kube, context.namespace, self._apis)
        self._decided = asyncio.Event()
        """Set once this command serves the cluster, or has found that another process does."""
        self._temporal: Client | None = None
        self._has_held = False
        self._write: Write | None = None
        self._own: list[Resource] = []
        self._remit = Remit(context.home, served_by(self._apis), [])

    async def may_serve(self) -> bool:
        if lacking := await self._footprint.lacking_rights():
            warn(f"warning: the work moves only while an administrator follows it. You may not {some(lacking)}.")
        return not lacking

    async def require_clearance(self) -> None:
        if lacking := await self._footprint.lacking_rights():
            raise BadInput(
                f"This cluster has no Slipway worker, and you lack the rights to stand in for one: "
                f"you may not {some(lacking)}. Nothing was changed.\n"
                "Use a kubeconfig with the role cluster-admin, or ask an administrator to install Slipway's chart."
            )
        for api in self._apis:
            kinds = [served.kind for served in api.served]
            for conflict in await api.upstream.conflicts(self._context.kube, kinds) if api.upstream else []:
                if conflict.serious:
                    raise BadInput(f"{conflict.detail}. Nothing was changed.\nFix: {conflict.fix}")

    @asynccontextmanager
    async def starting(self, write: Write, *, is_new: bool, yes: bool) -> AsyncIterator[list[Resource]]:
        """Ask, install, write, and only then serve, so that nothing moves by the request as it stood before."""
        folder = await state_folder(self._context.kube)
        with closing(self._hold(folder)) as hold:
            if rival := await hold.rival(warn):
                raise second_copy(rival)
            missing = await self._footprint.missing()
            lines = ["", "This cluster has no Slipway worker, so this command is the worker until it ends."]
            if missing:
                lines += ["It will install these, and `slipway uninstall` removes them:", *listing(missing)]
                lines.append(f"Agents run as privileged pods in {self._context.namespace}, while there is work.")
            if built_in_temporal.needs_download(self._settings):
                built_in_temporal.require_a_build()
                lines.append(f"It will download {built_in_temporal.PACKAGE} from {self._settings.conda_channel}.")
            warn("\n".join(lines))
            confirm("Go ahead?", yes=yes or not (missing or is_new))
            self._write = write
            async with self._beside(hold, folder, alone=True):
                yield self._own

    @asynccontextmanager
    async def attending(self, resource: Resource) -> AsyncIterator[None]:
        """Serve the resource, or have the command that holds the cluster serve it."""
        self._own = [resource]
        folder = await state_folder(self._context.kube)
        with closing(self._hold(folder)) as hold:
            async with self._beside(hold, folder, alone=False):
                yield

    async def is_needed_for(self, resource: Resource) -> bool:
        """Wait until this command serves (True), or another worker has seen the resource's latest change (False)."""

        async def settled() -> bool:
            obj = await self._context.kube.read(resource.ref)
            return bool(self._temporal) or not obj or Resource(self._context, resource.served, obj).is_current

        await self._context.home.waits.until(settled, changes_to(resource.ref), deadline=None, poll=1)
        return bool(self._temporal)

    def _hold(self, folder: Path) -> Hold:
        return Hold(self._context.kube, folder, insists=bool(self._settings.built_in))

    @asynccontextmanager
    async def _beside(self, hold: Hold, folder: Path, *, alone: bool) -> AsyncIterator[None]:
        ending: typer.Exit | None = None
        try:
            with ungrouped():
                async with asyncio.TaskGroup() as group:
                    duty = group.create_task(self._stand_by(hold, folder, alone=alone))
                    await self._decided.wait()
                    try:
                        yield
                    except typer.Exit as error:
                        ending = error
                    await self._wind_down()
                    duty.cancel()
        except asyncio.CancelledError:
            warn(await self._farewell() if self._has_held or self._own else "Stopped. Nothing was started.")
            raise
        except BadInput as error:
            raise BadInput(f"{error}\n{await self._farewell()}") if self._has_held and self._own else error from None
        if ending:
            raise ending

    async def _farewell(self) -> str:
        what = some(str(each.ref) for each in self._own)
        lines = ["Stopped. A command that has begun on a node runs to its end, and nothing else starts."]
        if not self._has_held:
            lines = [f"Stopped following {what}."]
        covered = self._own
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(5):
                covered = await self._covered() if self._has_held else covered
        name = self._own[-1].ref.argument if self._own else "NAME"
        way_on = f"To go on, run the same command again, or: slipway watch {name}"
        return "\n".join([*lines, *await still_cordoned(covered), way_on])

    async def _stand_by(self, hold: Hold, folder: Path, *, alone: bool) -> None:
        told = ""
        while True:
            try:
                with ungrouped():
                    rival = await hold.rival(warn) or await self._serve(hold, folder)
                    await ask_holder_to_serve(self._context.kube, [each.ref for each in self._own])
                news = rival and f"The work is in the hands of process {rival}."
            except Displaced as error:
                if self._has_held:
                    self._has_held = False
                    raise BadInput(
                        f"This command lost the cluster to {error}, as one does when its machine sleeps. "
                        "It changes nothing more.\n`slipway list` shows how the work stands."
                    ) from None
                rival = str(error)
                news = told
            except Superseded as error:
                if alone and not self._own:
                    raise BadInput(f"The worker {error} serves this cluster. Nothing was started.") from None
                warn(f"The worker {error} has taken this cluster over, and does the work from here on.")
                self._has_held = False
                return self._decided.set()
            except Uninstalled:
                self._has_held = False
                raise
            except KubeError as error:
                if not self._decided.is_set():
                    raise
                news = f"warning: cannot stand in for a worker, and will try again: {error}"
            if alone and not self._decided.is_set():
                raise second_copy(rival)
            if news not in ("", told):
                warn(news)
            told = news
            self._decided.set()
            await asyncio.sleep(2)

    async def _serve(self, hold: Hold, folder: Path) -> str:
        """Serve until this is cancelled or fails. It returns at once if what the command is about has gone."""
        if not await self._is_wanted():
            return ""
        program = await built_in_temporal.find_program(self._settings)
        require_room(folder)
        async with hold.held([api.name for api in self._apis]), fenced(self._context, hold) as context:
            if not await self._is_wanted():  # An uninstall lets go of the Lease a moment before it deletes it.
                return ""
            self._has_held = True
            await Footprint(context.kube, context.namespace, self._apis).install()
            if self._write and not self._own:
                self._own = [replace(each, context=self._context) for each in await self._write(context)]
            self._remit = Remit(context.home, served_by(self._apis), [each.ref for each in self._own])
            await self._remit.announce()
            await self._tell_of_others()
            with logging_to(folder / "worker.log"):
                async with serving(context, self._apis, self._remit, hold, program, folder) as temporal:
                    warn(f"Temporal UI, while this command runs: {temporal.ui}\nLogs and database: {folder}")
                    if not temporal.private:
                        warn(built_in_temporal.NOT_PRIVATE)
                    self._temporal = temporal.client
                    self._decided.set()
                    try:
                        return await asyncio.Future[str]()
                    finally:
                        self._temporal = None

    async def _is_wanted(self) -> bool:
        kube = self._context.kube
        if not all([await kube.serves(each.ref.kind) for each in self._own]):
            raise Uninstalled
        return not self._own or any([await kube.read(each.ref) for each in self._own])

    async def _resources(self) -> list[Resource]:
        found = await everything(self._context, None, served_by(self._apis))
        return [resource for resource in found if not resource.has_no_workflow]

    async def _covered(self) -> list[Resource]:
        """By the user's own connection, which outlasts the hold."""
        remit = Remit(self._context.home, served_by(self._apis), self._remit.named)
        live = [each for each in await self._resources() if each.ref in remit.named or not each.summary.finished]
        return [each for each in live if await remit.covers(each.ref)]

    async def _tell_of_others(self) -> None:
        unfinished = [each for each in await self._resources() if each.summary.questions or not each.has_stopped]
        others = [each for each in unfinished if not await self._remit.covers(each.ref)]
        for each in others[:_MOST_OTHERS]:
            cordoned = await each.cordoned()
            state = each.summary.phase + (f", with {some(cordoned)} cordoned" if cordoned else "")
            verb = "status" if each.has_stopped else "watch"
            warn(
                f"{each.ref} is unfinished ({state}), and stays as it is. To go on: slipway {verb} {each.ref.argument}"
            )
        if others[_MOST_OTHERS:]:
            warn(f"So do {len(others) - _MOST_OTHERS} more. See: slipway list")

    async def _wind_down(self) -> None:
        """Wait until no workflow is busy. A status can say Failed or Succeeded while work is still in hand."""
        quiet = looks = 0
        while (temporal := self._temporal) and quiet < 2:  # A single look could miss a hand-over between workflows.
            with suppress(KubeError):
                busy = [str(each.ref) for each in await self._covered() if await _is_moving(temporal, each)]
                quiet = 0 if busy else quiet + 1
                looks += bool(busy)
                if busy and looks == 10:
                    warn(f"Staying until {some(busy)} has finished what it has in hand. Ctrl-C stops sooner.")
            await asyncio.sleep(0.1 if quiet else min(1, 0.1 + looks / 20))


async def _is_moving(temporal: Client, resource: Resource) -> bool:
    unheard = resource.served.needs_work(resource.obj) and (is_deleting(resource.obj) or not resource.is_current)
    return unheard or await is_busy(temporal, resource.ref.workflow_id)
