"""Changing containerd's config so that the node keeps its runtime: checked first, and put back if the restart fails."""

import tomllib
from collections.abc import Iterator, Mapping, MutableMapping
from copy import deepcopy
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.work import ActionFailed, Work, await_commands
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig
from slipway_operator.core.text import some

CONFIG = "/etc/containerd/config.toml"
_SPLIT_CRI = "io.containerd.cri.v1.runtime"
_CRI_PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: _SPLIT_CRI, 4: _SPLIT_CRI}
# Beside the real file, so that relative imports mean the same.
_CANDIDATE = f"{CONFIG}.slipway-candidate"
_UNFINISHED = f"{STATE}/containerd-change.json"
_RESTART = ("systemctl", "restart", "containerd")


def _runtimes_path(config: Json) -> tuple[str, ...]:
    version = config.get("version", 1)
    if not isinstance(version, int) or version not in _CRI_PLUGINS:
        raise BadInput(f"{CONFIG} has version {version!r}. Slipway knows versions 1 to 4.")
    return "plugins", _CRI_PLUGINS[version], "containerd", "runtimes"


def with_runtimes(text: str, runtimes: Json) -> str:
    """Set these keys of these handlers. Every other key, and every comment, stays."""
    try:
        config = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{CONFIG} is not valid TOML: {error}. Repair it on the node.") from None
    addition = runtimes
    for key in reversed(_runtimes_path(config)):
        addition = {key: addition}
    expected = _merged(config, addition)
    if expected == config:
        return text
    for edit in (_appended, _edited_in_place):
        try:
            # An editor that keeps the layout can put a key under the wrong header, so a second parser checks it.
            if tomllib.loads(edited := edit(text, addition)) == expected:
                return edited
        except (tomllib.TOMLDecodeError, TOMLKitError, TypeError, ValueError):
            continue
    raise BadInput(f"{CONFIG} cannot be edited safely. Write its runtimes as plain [tables].")


def _merged(base: Json, addition: Json) -> Json:
    result = deepcopy(base)
    for key, value in addition.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = _merged(base[key], value) if nested else value
    return result


def _appended(text: str, addition: Json) -> str:
    return text.removesuffix("\n") + "\n\n" + tomlkit.dumps(addition)


def _edited_in_place(text: str, addition: Json) -> str:
    document = tomlkit.parse(text)
    _set(document, addition)
    return tomlkit.dumps(document)


def _set(table: MutableMapping[str, Any], addition: Json) -> None:
    for key, value in addition.items():
        if isinstance(value, dict) and key not in table and isinstance(table, InlineTable):
            table[key] = tomlkit.inline_table()
        if isinstance(value, dict) and key in table:
            _set(table[key], value)
        elif table.get(key) != value:
            table[key] = value


def read_dump(output: str) -> Json:
    """Drops log lines, and zero values, which containerd prints for some unset keys and not for others."""
    try:
        config = tomllib.loads("\n".join(line for line in output.splitlines() if not line.startswith('time="')))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"`containerd config dump` did not print TOML: {error}") from None
    config.pop("imports", None)  # It lists the file that was read.
    return _without_zeros(config)


def _without_zeros(table: Json) -> Json:
    pruned = {key: _without_zeros(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in pruned.items() if value}


def runtimes_in(dump: Json) -> Json:
    return dict(dig(dump, *_runtimes_path(dump), default={}))


def has_handler(dump: Json, name: str, settings: Json) -> bool:
    found = runtimes_in(dump).get(name, {})
    return bool(_merged(found, settings) == found)


def side_effects(before: Json, after: Json, handler: str) -> list[str]:
    """The keys outside the handler's own table that differ between two dumps."""
    own = (*_runtimes_path(after), handler)
    old = dict(flattened(before))
    new = dict(flattened(after))
    differing = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    return sorted(".".join(path) for path in differing if path[: len(own)] != own)


def flattened(table: Mapping[str, Any], at: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flattened(value, (*at, key))
        else:
            yield (*at, key), value


class _Change(Model):
    """On disk from before the first file is written until containerd has restarted, so a crash loses neither."""

    step: str
    restart: str
    """The command's name in the journal."""
    previous: dict[str, str | None]


async def config_with_handler(work: Work, name: str, settings: Json) -> str:
    """The new text of the config. The node's own containerd confirms that it gains the handler and nothing else."""
    text = read_text(work.host, CONFIG)
    if text is None:
        text = await work.probe("containerd", "config", "default")
    edited = with_runtimes(text, {name: settings})
    before = await _effect_of(work, text)
    after = await _effect_of(work, edited)
    # containerd 1.x forgets its built-in runc as soon as the file names any runtime.
    kept = runtimes_in(after)
    if lost := {other: table for other, table in runtimes_in(before).items() if other not in kept}:
        edited = with_runtimes(text, lost | {name: settings})
        after = await _effect_of(work, edited)
    if not has_handler(after, name, settings):
        raise BadInput(
            f"containerd would ignore the handler {name} in {CONFIG}, so the file was left alone. "
            "Check that its version suits this containerd, and that no imported file replaces the CRI plugin's section."
        )
    if changed := side_effects(before, after, name):
        raise BadInput(f"adding the handler {name} would also change {some(changed)}, so {CONFIG} was left alone.")
    return edited


async def _effect_of(work: Work, text: str) -> Json:
    work.host.write(_CANDIDATE, text.encode())
    try:
        return read_dump(await work.probe("containerd", "--config", _CANDIDATE, "config", "dump"))
    finally:
        work.host.path(_CANDIDATE).unlink(missing_ok=True)


async def reconfigure(work: Work, files: dict[str, str]) -> None:
    """Write the files, and restart containerd if any differs. Running containers are not affected."""
    host = work.host

    async def is_running() -> bool:
        return (await host.execute(["systemctl", "is-active", "--quiet", "containerd"])).exit_code == 0

    if unfinished := read_text(host, _UNFINISHED):
        change = _Change.model_validate_json(unfinished)
        # A pod that was deleted midway leaves its restart running, or done.
        if change.step != work.step and (await await_commands(host, change.step)).get(change.restart) == 0:
            host.path(_UNFINISHED).unlink()
            await reconfigure(work, files)
            return
    elif all(read_text(host, path) == text for path, text in files.items()):
        return
    else:
        change = await _begin_change(work, list(files))
    try:
        for path, text in files.items():
            _write(host, path, text)
        await work.run(change.restart, _RESTART, took_effect=is_running)
    except ActionFailed as error:
        for path, previous in change.previous.items():
            _write(host, path, previous)
        try:
            await work.run(f"undo-{change.restart}", _RESTART, took_effect=is_running)
        except ActionFailed as again:
            message = "containerd does not start, even with its previous config put back; see journalctl -u containerd"
            raise ActionFailed(message, exit_code=again.exit_code, output=again.output) from None
        host.path(_UNFINISHED).unlink()
        raise _undone(error) from None
    host.path(_UNFINISHED).unlink()


async def _begin_change(work: Work, paths: list[str]) -> _Change:
    results = [each for each in work.journal.entries() if each.event == "result" and each.command.startswith("restart")]
    if results and results[-1].exit_code != 0:
        try:
            # This runs nothing within the same attempt: the journal answers, before any file is touched again.
            await work.run(results[-1].command, _RESTART)
        except ActionFailed as error:
            raise _undone(error) from None
    previous = {path: read_text(work.host, path) for path in paths}
    change = _Change(restart=f"restart-{len(results) + 1}-of-{work.step}", step=work.step, previous=previous)
    work.host.write(_UNFINISHED, change.model_dump_json().encode())
    return change


def _undone(error: ActionFailed) -> ActionFailed:
    message = f"{error}; containerd runs with its previous config again"
    return ActionFailed(message, exit_code=error.exit_code, output=error.output)


def read_text(host: Host, path: str) -> str | None:
    content = host.read(path)
    return None if content is None else content.decode()


def _write(host: Host, path: str, text: str | None) -> None:
    if text is None:
        host.path(path).unlink(missing_ok=True)
    else:
        host.update(path, text.encode())
