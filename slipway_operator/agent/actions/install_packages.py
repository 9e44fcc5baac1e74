"""Installing the packages that were fetched, with no network, and putting back a container runtime that fails."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from slipway_operator.agent import services
from slipway_operator.agent.packages import edits
from slipway_operator.agent.packages.choice import Installed
from slipway_operator.agent.packages.edits import Edit, FileSurvey
from slipway_operator.agent.packages.holds import Move
from slipway_operator.agent.packages.ordering import without_epoch
from slipway_operator.agent.packages.store import Fetched, Store
from slipway_operator.agent.packages.updater import Download
from slipway_operator.agent.packages.updaters import keep, updater_of
from slipway_operator.agent.runtime import Runtime
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.packages import InstallPackages, PackageUpdates, RestoreRuntime
from slipway_operator.core.text import count, some

_REBOOT_REQUIRED = "/run/reboot-required"
Inventory = dict[str, Installed]


async def install_packages(action: InstallPackages, work: Work) -> Json:
    """A runtime that fails is put back here, because on a control plane it can take the API server with it."""
    job = _Job(work, action.patience)
    with work.resumable(action):
        failure = work.recall(f"failed-{work.attempt}")
        if failure is None:
            try:
                return (await job.install()).wire()
            except (ActionFailed, BadInput, OSError) as error:
                if not await job.has_touched_runtime():
                    raise
                failure = json.dumps([str(error), getattr(error, "output", "")])
                work.note(f"failed-{work.attempt}", failure)
        cause, output = json.loads(failure)
        _, outcome = await job.put_back("revert")
        raise ActionFailed(f"{cause}. {outcome}", output=output)


async def restore_runtime(action: RestoreRuntime, work: Work) -> None:
    job = _Job(work, action.patience)
    with work.resumable(action):
        is_well, outcome = await job.put_back("restore")
        if not is_well:
            raise ActionFailed(outcome, output=await services.last_log_lines(work.host, job.runtime.unit))


class _Job:
    def __init__(self, work: Work, patience: timedelta) -> None:
        self.work = work
        self.host = work.host
        self.patience = patience
        self.updater = updater_of(work.host)
        self.store = Store(work.host, work.owner_uid)
        self.fetched = self.store.read()
        # Within a round, a restarted agent comes to the same commands. A retry or a power cut has it look afresh.
        self.round = f"{work.attempt}-{work.host.boot_id()[:8]}"
        self._is_starting_runtime = False

    @property
    def runtime(self) -> Runtime:
        if not self.fetched.runtime:
            raise ActionFailed("this resource has not replaced the node's container runtime, so none is put back")
        return self.fetched.runtime

    def _save(self, **changes: object) -> Fetched:
        self.fetched = self.store.write(self.fetched.but(**changes))
        return self.fetched

    async def install(self) -> PackageUpdates:
        await asyncio.to_thread(self.store.clear_finished)
        name = f"install-{self.round}"
        before = await self._inventory_before(name)
        due = json.loads(await self.work.remember(f"due-{name}", lambda: self._prepare(before)))
        downloads = [each for each in self.fetched.downloads if each.name in due]
        if downloads:
            self.work.tell(f"{count(len(downloads), 'package')} to be installed")
            await self._install(name, downloads, before)
        after = await self.updater.inventory()
        if lacking := [each.name for each in downloads if not _has(after, each)]:
            raise ActionFailed(f"{self.updater.name} did not install {some(lacking)}", output=self.work.output)
        await self._note_stale_services([each.name for each in downloads if each.old])
        if not self.fetched.runtime and downloads:
            await self.work.run(f"daemon-reload-{name}", ["systemctl", "daemon-reload"])
        reported = await self._start_runtime(name, due) if self.fetched.runtime else ""
        self._save(unsure=[], is_installed=True)
        again = {each.name for each in self.fetched.way_back}  # A retry after RestoreRuntime needs these.
        await asyncio.to_thread(self.store.keep_only, [each for each in self.fetched.downloads if each.name in again])
        done = {each.name for each in self.fetched.downloads if _has(after, each)}
        updates = self.fetched.updates
        held = {each.name for each in updates.changes if each.name in after and after[each.name].is_held} - done
        return updates.but(
            changes=[each for each in updates.changes if each.name in done],
            kept_back=sorted({*updates.kept_back, *held}),
            runtime=reported,
        )

    async def _inventory_before(self, name: str) -> Inventory:
        async def look() -> str:
            await self.updater.wait_for_locks(self.work.tell)
            return json.dumps(await self.updater.inventory())

        noted = json.loads(await self.work.remember(f"before-{name}", look))
        return {package: Installed(*fields) for package, fields in noted.items()}

    def _is_due(self, download: Download, have: Installed | None) -> bool:
        """The node may have changed since the download. What was updated further, held or removed is left so."""
        if have is None:
            return not download.old or download.is_named
        if download.new in (have.version, *have.beside):
            return not have.is_whole or download.name in self.fetched.unsure
        is_behind = self.updater.order(have.version) < self.updater.order(download.new)
        return download.is_exact or (is_behind and not have.is_held)

    async def _prepare(self, before: Inventory) -> str:
        due = [each for each in self.fetched.downloads if self._is_due(each, before.get(each.name))]
        if gone := [each.name for each in due if not self.host.path(each.file).exists()]:
            raise ActionFailed(f"the download of {some(gone)} is gone. Skip this node, or cancel and start again")
        names = [each.name for each in due]
        if self.fetched.runtime and not self.fetched.unsure and not self.fetched.is_installed:
            await self._look_at_runtime(due, before)
        elif self.fetched.old_runtime:
            # Someone may have mended the configuration since the old runtime was put back.
            with suppress(ActionFailed):
                if (reading := await self.runtime.read(self.host)).version == self.fetched.old_runtime.version:
                    self._save(old_runtime=reading)
        self._save(unsure=names, is_installed=False)
        return json.dumps(names)

    async def _look_at_runtime(self, due: list[Download], before: Inventory) -> None:
        """The way back leads to the runtime as it is now, which may not be as it was at the download."""
        way_back = {each.name: each for each in self.fetched.way_back if each.name in before}
        edited = list(await self.updater.altered(list(way_back)))
        for each in due:
            if each.name in way_back and before[each.name].version != each.old:
                way_back[each.name] = await keep(self.updater, self.store, each, before[each.name].version)
        self._save(way_back=list(way_back.values()), edited=edited, old_runtime=await self.runtime.read(self.host))

    async def _install(self, name: str, downloads: Sequence[Download], before: Inventory) -> None:
        # One folder for all rounds, since a power cut can come between the install and the return of the edits.
        aside = f"{self.store.folder}/edits"
        if not edits.is_set_aside(self.host, aside):
            survey = await self._survey([each.name for each in downloads if each.name in before])
            await asyncio.to_thread(edits.set_aside, self.host, survey, aside, aside)
        try:
            await self.updater.install_downloads(self.work, name, downloads, before)
        except ActionFailed as error:
            await asyncio.to_thread(edits.bring_back, self.host, aside)
            raise self.updater.explained(error) from None
        await asyncio.to_thread(edits.bring_back, self.host, aside)
        exact = [each for each in downloads if each.is_exact and each.old]
        moves = [Move(each.name, without_epoch(each.old), without_epoch(each.new)) for each in exact]
        await asyncio.to_thread(self.updater.move_holds, moves)

    async def _survey(self, names: list[str]) -> FileSurvey:
        """Edited configuration stays. The runtime also keeps its edited unit, and the very file that was checked."""
        of_runtime = [each.name for each in self.fetched.way_back if each.name in names]
        others = self.updater.at_risk([name for name in names if name not in of_runtime])
        found = [each for each in (await self.updater.altered(others)).values() if each.is_config]
        # Old files that were put back differ from the listed package too, and are nobody's edits.
        altered = (await self.updater.altered(of_runtime)).values()
        found += [each for each in altered if each.is_config or each.file in self.fetched.edited]
        if of_runtime and (file := self.runtime.config_file):
            found.append(Edit(file, "changed" if self.host.path(file).exists() else "removed"))
        return FileSurvey([], [each for each in found if each.is_kept])

    async def _note_stale_services(self, updated: list[str]) -> None:
        """No package may restart anything, so a service that runs replaced files is a cause for a reboot."""
        ours = f"{self.runtime.unit}.service" if self.fetched.runtime else ""
        for file in await self.updater.files_of(updated):
            folder, _, unit = file.rpartition("/")
            is_service = folder.endswith("/systemd/system") and unit.endswith(".service") and "@" not in unit
            if is_service and unit != ours and "running" in (await self.host.unit_state(unit, "SubState")).values():
                self.host.update(_REBOOT_REQUIRED, b"*** System restart required ***\n")
                return

    async def _start_runtime(self, name: str, installed: list[str]) -> str:
        """Gives what the Node will report, if that changes."""
        self._is_starting_runtime = True
        old = self.fetched.old_runtime
        assert old
        new = await self.runtime.check_successor(self.host, old)
        for helper in {"runc", "crun"}.intersection(installed):
            await self.work.probe(helper, "--version")
        if not await self.runtime.restarts(self.work, name, new, self.patience):
            log = await services.last_log_lines(self.host, self.runtime.unit)
            raise ActionFailed(f"{self.runtime.unit} {new.version} did not come up", output=log)
        is_news = new.version != old.version or self.fetched.updates.runtime
        return self.runtime.on_node(new) if is_news else ""

    async def has_touched_runtime(self) -> bool:
        now = await self.updater.inventory()
        moved = [each for each in self.fetched.way_back if each.name in self.fetched.unsure and not _has(now, each)]
        return self._is_starting_runtime or bool(moved)

    async def put_back(self, purpose: str) -> tuple[bool, str]:
        """The files go back first, so that the node has a runtime again whatever becomes of the packages."""
        runtime = self.runtime
        way_back = self.fetched.way_back
        what = some(f"{each.name} {each.new}" for each in way_back)
        self.work.tell(f"{what} to be put back")
        name = f"{purpose}-{self.round}"
        self._save(unsure=sorted({*self.fetched.unsure, *(each.name for each in way_back)}), is_installed=False)
        spared = [file for file in self.fetched.edited if Edit(file, "changed").is_kept]
        for each in way_back:
            files = f"{self.store.kept(each.name, each.new)}/files"
            await asyncio.to_thread(edits.copy_tree, self.host, files, spared)
        assert self.fetched.old_runtime
        is_up = await runtime.restarts(self.work, name, self.fetched.old_runtime, self.patience)
        lost = [each.name for each in way_back if not each.file]
        trouble = f"no repository had the old package of {some(lost)}" if lost else ""
        try:
            if packages := [each for each in way_back if each.file]:
                await self._install(name, packages, await self._inventory_before(name))
        except (ActionFailed, OSError) as error:
            trouble = str(error)
        outcome = f"{what} was put back, and {runtime.unit} {'is running' if is_up else 'did not come up either'}"
        if trouble:
            outcome += f". Only its files are back, and {self.updater.name} may list the new version: {trouble}"
        return is_up, outcome


def _has(inventory: Inventory, download: Download) -> bool:
    have = inventory.get(download.name)
    return have is not None and have.is_whole and download.new in (have.version, *have.beside)
