"""Finding and downloading updates of the operating system's packages. Nothing that is installed changes."""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.kubelet import read_optional
from slipway_operator.agent.packages.config import matching
from slipway_operator.agent.packages.store import UPDATES, Fetched, Store
from slipway_operator.agent.packages.updater import Download, Size, Updater
from slipway_operator.agent.packages.updaters import keep, updater_of
from slipway_operator.agent.runtime import LacksLibraries, Runtime
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.packages import CheckPackages, FetchPackages, PackageChange, PackageUpdates, named_in
from slipway_operator.core.text import count, some

_DAEMONS = {"containerd": ("containerd", "containerd.io", "moby-containerd"), "crio": ("cri-o",)}
_HELPERS = ("runc", "moby-runc", "crun", "conmon")
_KERNELS = ("linux-image-", "kernel")


async def check_packages(action: CheckPackages, work: Work) -> Json:
    async with _scratch(work) as scratch:
        updates = await updater_of(work.host).updates(scratch, action.wanted, {}, work.tell)
    return updates.but(unchanged={}).wire()


async def fetch_packages(action: FetchPackages, work: Work) -> Json:
    updater = updater_of(work.host)
    store = Store(work.host, work.owner_uid)
    if (earlier := store.find()) and earlier.unsure:
        return earlier.updates.wire()  # The node is halfway, and only these downloads and this way back fit it.
    await asyncio.to_thread(store.begin)
    async with _scratch(work) as scratch:
        updates = await updater.updates(scratch, action.wanted, action.pins, work.tell)
        runtime = await Runtime.on(work.host)
        owner = await _owner_of(updater, runtime, action.wanted, updates) if runtime else ""
        of_runtime = [each.name for each in updates.changes if runtime and each.old and each.name in (owner, *_HELPERS)]
        fetched = Fetched(updates=updates)
        if updates.changes:
            fetched = fetched.but(downloads=await _download(work, updater, scratch, action, updates, of_runtime))
        await asyncio.to_thread(store.keep_only, fetched.downloads)
        if runtime and of_runtime:
            fetched = await _try_runtime(work, updater, scratch, fetched.but(runtime=runtime), owner)
            way_back = [
                await keep(updater, store, each, each.old, scratch)
                for each in fetched.downloads
                if each.name in of_runtime
            ]
            fetched = fetched.but(way_back=way_back)
    store.write(fetched.but(updates=fetched.updates.but(unchanged={})))
    return fetched.updates.wire()


@asynccontextmanager
async def _scratch(work: Work) -> AsyncIterator[str]:
    folder = work.note_file("scratch")
    await asyncio.to_thread(shutil.rmtree, work.host.path(folder), ignore_errors=True)
    work.host.path(folder).mkdir(parents=True, mode=0o700)
    try:
        yield folder
    finally:
        await asyncio.to_thread(shutil.rmtree, work.host.path(folder), ignore_errors=True)
        with suppress(OSError):
            work.host.path(folder).parent.rmdir()


async def _owner_of(updater: Updater, runtime: Runtime, wanted: list[str], updates: PackageUpdates) -> str:
    """The package that the runtime comes from. A request for a new runtime must not end well with the old one."""
    owner = await updater.owner_of(runtime.program)
    for name in named_in(wanted).keys() & _DAEMONS[runtime.unit]:
        if name != owner:
            source = f"the package {owner}" if owner else "no package"
            raise ActionFailed(
                f"this node runs {runtime.program}, which comes from {source}, so {name} would not replace it"
            )
        is_changed = any(each.name == name for each in updates.changes)
        if not is_changed and runtime.program in await updater.altered([name]):
            raise ActionFailed(
                f"{runtime.program} is not the file of the installed package {name}, perhaps because an older one "
                f"was put back. Reinstall the package with {updater.name}, and retry"
            )
    return owner


async def _download(
    work: Work,
    updater: Updater,
    scratch: str,
    action: FetchPackages,
    updates: PackageUpdates,
    of_runtime: list[str],
) -> list[Download]:
    versions = {each.name: each.new for each in updates.changes}
    _require_room(work.host, updates.changes, of_runtime, await updater.sizes(scratch, versions))
    work.tell(f"{count(len(versions), 'package')} to be downloaded")
    try:
        files = await updater.download(scratch, versions, Store(work.host, work.owner_uid).downloads)
    except ActionFailed as error:
        raise ActionFailed(f"{updater.name} cannot download the packages: {error}", output=error.output) from None
    if missing := versions.keys() - files.keys():
        raise ActionFailed(f"{updater.name} did not download {some(missing)}. Retry")
    named = named_in(action.wanted)
    return [
        Download(
            **each.model_dump(), file=files[each.name], is_named=each.name in named, is_exact=bool(named.get(each.name))
        )
        for each in updates.changes
    ]


def _require_room(host: Host, changes: list[PackageChange], of_runtime: list[str], sizes: dict[str, Size]) -> None:
    """An update stands beside the old files only while it is unpacked. A kernel stays beside the old one."""
    size = {each.name: sizes.get(each.name, Size(0, 0)) for each in changes}
    added = [each.name for each in changes if not each.old or each.name.startswith(_KERNELS)]
    # The new runtime is unpacked once, and the old one is kept as files and as a package.
    needs = Counter({UPDATES: sum(each.download for each in size.values())})
    needs[UPDATES] += 3 * sum(size[name].installed for name in of_runtime)
    needs["/usr"] = sum(size[name].installed for name in added) + max(each.installed for each in size.values())
    running = read_optional(host, "/proc/sys/kernel/osrelease").strip()
    if running and any(name.startswith(_KERNELS) for name in added):
        needs["/boot"] = sum(host.path(file).stat().st_size for file in matching(host, [f"/boot/*{running}*"]))
    for folders, needed, free in host.short_of_room(needs):
        raise ActionFailed(
            f"the packages need {needed:,} bytes in {', '.join(folders)}, and {free:,} are free. Make room and retry; "
            f"old kernels, and the backups in {STATE}, are yours to delete"
        )


async def _try_runtime(work: Work, updater: Updater, scratch: str, fetched: Fetched, owner: str) -> Fetched:
    """The new program, unpacked, reads the node's configuration."""
    assert fetched.runtime
    runtime = fetched.runtime
    old = await runtime.read(work.host)
    fetched = fetched.but(old_runtime=old)
    for each in fetched.downloads:
        if each.name == owner:
            await updater.unpack_file(each.file, f"{scratch}/unpacked")
            try:
                new = await runtime.check_successor(work.host, old, f"{scratch}/unpacked")
            except ActionFailed as error:
                if isinstance(error, LacksLibraries) and len(fetched.downloads) > 1:
                    break  # The install checks again, before the restart.
                raise ActionFailed(f"{error}. Nothing was installed. Correct that on the node, and retry") from None
            if new.version != old.version:
                fetched = fetched.but(updates=fetched.updates.but(runtime=runtime.on_node(new)))
    return fetched
