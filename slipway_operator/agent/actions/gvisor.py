"""Installs gVisor: two binaries, their options, and a handler in containerd's config."""

import asyncio
import fcntl
import filecmp
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomlkit

from slipway_operator.activities.gardener.actions import HANDLER, InstallGVisor
from slipway_operator.agent.containerd import CONFIG, config_with_handler, read_text, reconfigure, runtimes_in
from slipway_operator.agent.downloads import fetch_verified
from slipway_operator.agent.host import RELEASES, STATE, Host
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import digest
from slipway_operator.core.text import first_line

_RUNSC = "runsc"
_SHIM = "containerd-shim-runsc-v1"
_OPTIONS = "/etc/containerd/runsc.toml"
_HANDLER: Json = {
    "runtime_type": "io.containerd.runsc.v1",
    "options": {"TypeUrl": "io.containerd.runsc.v1.options", "ConfigPath": _OPTIONS},
}


async def install(action: InstallGVisor, work: Work) -> None:
    """Everything that can be refused comes before the first change. On a node that is done, nothing changes."""
    with _alone(work.host):
        if _is_inherited(work.host, action.binary_path) and not action.replace_inherited:
            await _set_flags(action, work)
        else:
            await _install_release(action, work)


async def _install_release(action: InstallGVisor, work: Work) -> None:
    host = work.host
    folder = action.binary_path
    binaries = {name: await _fetch(work, action.release_url, name) for name in (_RUNSC, _SHIM)}
    # With runtime_path and binary_name, the folder need not be on containerd's PATH.
    config = await config_with_handler(work, HANDLER, _HANDLER | {"runtime_path": f"{folder}/{_SHIM}"})
    options = _options(host, {"binary_name": f"{folder}/{_RUNSC}"}, action.flags)
    # Tried where it is to live, since the downloads may be on a file system that runs nothing.
    candidate = f"{folder}/{_RUNSC}.slipway-candidate"
    try:
        await asyncio.to_thread(_put, host, binaries[_RUNSC], candidate)
        await _check_flags(work, candidate, action.flags)
    finally:
        host.path(candidate).unlink(missing_ok=True)
    for name, source in binaries.items():
        await asyncio.to_thread(_put, host, source, f"{folder}/{name}")
    await reconfigure(work, {_OPTIONS: options, CONFIG: config})


async def _set_flags(action: InstallGVisor, work: Work) -> None:
    """The binaries and containerd's config stay as upstream's extension left them."""
    await _check_flags(work, f"{action.binary_path}/{_RUNSC}", action.flags)
    await reconfigure(work, {_OPTIONS: _options(work.host, {}, action.flags)})


def _is_inherited(host: Host, folder: str) -> bool:
    """Upstream's handler has no runtime_path, and Slipway's always has."""
    handler = runtimes_in(_table(host, CONFIG)).get(HANDLER, {})
    installed = all(host.path(f"{folder}/{name}").is_file() for name in (_RUNSC, _SHIM))
    return installed and _HANDLER.items() <= handler.items() and "runtime_path" not in handler


def _options(host: Host, settings: Json, flags: dict[str, str]) -> str:
    """The text of runsc.toml. A file that already means the same is kept, which saves a restart."""

    def in_effect(given: Json) -> Json:
        return {name: value for name, value in given.items() if value != "false"}

    present = _table(host, _OPTIONS)
    if settings.items() <= present.items() and in_effect(present.get("runsc_config", {})) == in_effect(flags):
        return read_text(host, _OPTIONS) or "[runsc_config]\n"
    return tomlkit.dumps(settings | {"runsc_config": dict(sorted(flags.items()))})


def _table(host: Host, path: str) -> Json:
    """A file that is no TOML counts as empty. Editing containerd's config says what is wrong with it."""
    try:
        return tomllib.loads(read_text(host, path) or "")
    except tomllib.TOMLDecodeError:
        return {}


async def _check_flags(work: Work, runsc: str, flags: dict[str, str]) -> None:
    """A flag that this release does not know would keep every sandbox from starting."""
    code, output = await work.host.execute(
        [runsc, *(f"--{name}={value}" for name, value in flags.items()), "--version"]
    )
    if code:
        cause = first_line(output.strip())[:300]
        raise ActionFailed(f"{runsc} does not run with these flags, so the node was left alone: {cause}")


@contextmanager
def _alone(host: Host) -> Iterator[None]:
    """Two pools' selectors may match the same node."""
    host.path(STATE).mkdir(parents=True, exist_ok=True)
    with host.path(f"{STATE}/gvisor.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ActionFailed("another installer is putting gVisor on this node") from None
        yield


def _put(host: Host, source: Path, target: str) -> None:
    if not host.path(target).exists() or not filecmp.cmp(source, host.path(target), shallow=False):
        host.write(target, source, 0o755)


async def _fetch(work: Work, release_url: str, name: str) -> Path:
    url = f"{release_url}/{await work.probe('uname', '-m')}/{name}"
    return await fetch_verified(work, url, f"{RELEASES}/gvisor-{digest(release_url)}/{name}", "sha512")
