"""Replacing files that a node's components start from, and putting them all back if one does not come up.

None of it needs the API server, which may be what has gone. A restarted agent resumes the task from the node. But a
kubelet cannot start the agent's pod anew without an API server, so systemd puts the files back if the node boots, or
if the agent is away for too long, before the new ones have proved themselves.
"""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import PurePosixPath
from typing import NamedTuple

from slipway_operator.agent.host import sync_folder
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.node_task import Action

_MARGIN = timedelta(minutes=2)
"""Covers a probation and the last slow probe, so that the timer never overtakes an agent that is alive."""
_SCRIPT = "put-back.sh"
_TIMER = "slipway-deadline"
_AT_BOOT = "slipway-put-back.service"
_UNITS = "/etc/systemd/system"
_WANTED = f"{_UNITS}/multi-user.target.wants"


class Restart(ABC):
    """One component's move to new files. Each wait returns why the component is not up, or nothing."""

    name: str
    files: Mapping[str, bytes]
    """The new content, by path, in the order of writing."""

    @abstractmethod
    async def await_new(self) -> str: ...

    @abstractmethod
    async def await_old(self) -> str: ...

    @abstractmethod
    async def last_log_lines(self) -> str: ...

    def commands_after_put_back(self) -> list[list[str]]:
        """What the component needs to take up its old files when no agent is there."""
        return []


class Reverted(NamedTuple):
    why: str
    log: str
    trouble: str
    """Why the old files have not brought everything back. Empty if they have."""


def kept_copy(work: Work, file: str) -> str:
    return work.note_file(PurePosixPath(file).name)


def keep(work: Work, files: Iterable[str]) -> None:
    """These are what `replace` puts back."""
    for file in files:
        work.host.copy(file, kept_copy(work, file))


def is_unsettled(work: Work) -> bool:
    """Whether an attempt broke off midway. The node's files may then be new ones, and must not be kept as old."""
    return work.recall(_SCRIPT) is not None


async def replace(work: Work, action: Action, restarts: Sequence[Restart], patience: timedelta) -> Reverted | None:
    """Takes the restarts one after another. Called again in the same attempt, it goes on, or gives the same answer."""
    reverted = f"reverted-{work.attempt}"
    ended = f"ended-{work.attempt}"
    with work.resumable(action):
        if work.recall(ended) is None:
            if work.recall(reverted) is None and (why := await _advance(work, restarts, patience)):
                work.note(reverted, why)
            work.note(ended, "" if work.recall(reverted) is None else await _go_back(work, restarts))
        await _disarm(work)
    if (cause := work.recall(reverted)) is None:
        return None
    return Reverted(cause, work.recall("log") or "", work.recall(ended) or "")


async def _advance(work: Work, restarts: Sequence[Restart], patience: timedelta) -> str:
    host = work.host
    try:
        work.note("log", "")
        _arm_for_boot(work, restarts)
        for position, restart in enumerate(restarts):
            await _set_timer(work, patience + _MARGIN)
            work.note(f"reached-{work.attempt}", str(max(position, _reached(work))))
            for file, content in restart.files.items():
                host.update(file, content)
            work.tell(f"{restart.name} to come up")
            if why := await restart.await_new():
                work.note("log", await restart.last_log_lines())
                return why
    except (ActionFailed, OSError) as error:
        return str(error)
    changed = [file for restart in restarts for file, content in restart.files.items() if host.read(file) != content]
    return f"something else wrote to {changed[0]} meanwhile" if changed else ""


async def _go_back(work: Work, restarts: Sequence[Restart]) -> str:
    """Every file goes back before any wait, since one component may need another."""
    begun = restarts[: _reached(work) + 1]
    for file in (file for restart in begun for file in restart.files):
        work.host.update(file, work.host.path(kept_copy(work, file)).read_bytes())
    work.tell("the old files to take effect")
    troubles = [await restart.await_old() for restart in begun]
    return "; ".join(dict.fromkeys(filter(None, troubles)))


def _reached(work: Work) -> int:
    return int(work.recall(f"reached-{work.attempt}") or 0)


def _arm_for_boot(work: Work, restarts: Sequence[Restart]) -> None:
    """The script touches only a file that still holds the new content, so it can undo nobody's later work."""
    host = work.host
    lines = [
        'put_back() { [ "$(cat "$1")" = "$(cat "$3")" ] && cp -p "$2" "$4" && sync "$4" && mv "$4" "$3"; }',
    ]
    for restart in restarts:
        for file, content in restart.files.items():
            path = PurePosixPath(file)
            work.note(f"new-{path.name}", content.decode())
            copies = [work.note_file(f"new-{path.name}"), kept_copy(work, file)]
            put_back = ["put_back", *copies, file, str(path.with_name(f".{path.name}.slipway-old"))]
            lines.append(" && ".join(map(shlex.join, [put_back, *restart.commands_after_put_back()])))
    lines.append(shlex.join(["rm", "-f", f"{_WANTED}/{_AT_BOOT}", f"{_UNITS}/{_AT_BOOT}"]))
    work.note(_SCRIPT, "\n".join([*lines, ""]))
    unit = (
        "[Unit]\nDescription=Put back the files that Slipway was replacing\nBefore=kubelet.service\n"
        f"[Service]\nType=oneshot\nExecStart=-/bin/sh {work.note_file(_SCRIPT)}\n"
    )
    host.write(f"{_UNITS}/{_AT_BOOT}", unit.encode(), 0o644)
    wanted = host.path(_WANTED)
    wanted.mkdir(exist_ok=True)
    if not (wanted / _AT_BOOT).is_symlink():
        (wanted / _AT_BOOT).symlink_to(f"../{_AT_BOOT}")
    sync_folder(wanted)


async def _set_timer(work: Work, delay: timedelta) -> None:
    await work.host.execute(["systemctl", "stop", f"{_TIMER}.timer"])
    timer = (f"--unit={_TIMER}", f"--on-active={delay.total_seconds():.0f}", "--collect", "--quiet")
    await work.probe("systemd-run", *timer, "--", "/bin/sh", work.note_file(_SCRIPT))


async def _disarm(work: Work) -> None:
    host = work.host
    script = host.path(work.note_file(_SCRIPT))
    script.unlink(missing_ok=True)
    sync_folder(script.parent)
    (host.path(_WANTED) / _AT_BOOT).unlink(missing_ok=True)
    host.path(f"{_UNITS}/{_AT_BOOT}").unlink(missing_ok=True)
    await host.execute(["systemctl", "stop", f"{_TIMER}.timer"])
