"""systemd-run, systemctl and journalctl, for the kubelet, an external etcd, and transient units of real programs."""

import asyncio
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from labs.real import events, sandbox
from labs.real.layout import ETCD_ENVIRONMENT, ETCD_PROGRAM
from labs.real.node.service import KubeletService
from slipway_operator.lab.machines.flags import Flags, parse_flags
from slipway_operator.lab.machines.machine import Exit, Outcome
from slipway_operator.lab.simulators.systemd import Unit

_UNKNOWN = [("LoadState", "not-found"), ("ActiveState", "inactive"), ("SubState", "dead")]


class Systemd:
    def __init__(self, kubelet: KubeletService) -> None:
        self._kubelet = kubelet
        self._etcd: asyncio.subprocess.Process | None = None
        self._units: dict[str, Unit] = {}
        self._timers: dict[str, asyncio.Task[None]] = {}

    async def run(self, args: list[str]) -> str:
        flags = parse_flags(
            args,
            switches=["--remain-after-exit", "--quiet", "--no-block", "--collect"],
            options=["--unit", "--description", "--service-type", "--property", "--setenv", "--on-active"],
        )
        name = flags.value("--unit").removesuffix(".service")
        if dict(self._properties(name))["LoadState"] == "loaded" or f"{name}.timer" in self._timers:
            raise Exit(f"Failed to start transient service unit: Unit {name}.service was already loaded.")
        if not shutil.which(flags.words[0], path=sandbox.PATH):
            raise Exit(f"Failed to find executable {flags.words[0]}: No such file or directory")
        log = _assignments(flags, "--property").get("StandardOutput", os.devnull).removeprefix("append:")
        argv = [word.replace("$$", "$") for word in flags.words]
        if delay := flags.value("--on-active"):
            self._timers[f"{name}.timer"] = asyncio.create_task(self._fire(f"{name}.timer", int(delay), argv))
            return ""
        command = asyncio.create_task(_execute(argv, _assignments(flags, "--setenv"), log))
        self._units[name] = Unit(command, flags.on("--remain-after-exit"))
        if flags.value("--service-type") == "oneshot" and not flags.on("--no-block") and (await command).exit_code:
            raise Exit(f"Job for {name}.service failed because the control process exited with error code.")
        return ""

    async def _fire(self, timer: str, delay: int, argv: list[str]) -> None:
        await asyncio.sleep(delay)
        del self._timers[timer]
        await _execute(argv, {}, os.devnull)

    async def systemctl(self, args: list[str]) -> str:
        flags = parse_flags(
            args, switches=["--quiet", "--no-pager", "--value", "--no-block"], options=["--property", "-p"]
        )
        match [word.removesuffix(".service") for word in flags.words]:
            case ["daemon-reload"]:
                pass
            case ["show", name]:
                wanted = flags.items("--property", "-p")
                shown = [(key, value) for key, value in self._properties(name) if key in wanted or not wanted]
                return "\n".join(value if flags.on("--value") else f"{key}={value}" for key, value in shown)
            case ["is-active" | "status", "kubelet"]:
                state = dict(self._kubelet.properties())["ActiveState"]
                raise Exit(state, 0 if state == "active" else 3)
            case ["is-enabled", "kubelet"]:
                return "enabled"
            case ["cat", "kubelet"]:
                return "\n".join(f"# {file}\n{file.read_text()}" for file in self._kubelet.unit_files())
            case ["start" | "stop" | "restart" | "try-restart" as verb, "kubelet"]:
                if verb != "start":
                    await self._kubelet.stop()
                if verb != "stop":
                    self._kubelet.start()
            case ["start", "etcd"] if not self._etcd:
                settings = dict(line.split("=", 1) for line in Path(ETCD_ENVIRONMENT).read_text().splitlines())  # noqa: ASYNC240
                with open("/var/log/etcd.log", "ab") as log:  # noqa: ASYNC230
                    self._etcd = await asyncio.create_subprocess_exec(ETCD_PROGRAM, env=settings, stderr=log)
            case ["stop", "etcd"] if self._etcd:
                self._etcd.terminate()
                await self._etcd.wait()
                self._etcd = None
            case ["stop", timer] if timer in self._timers:
                self._timers.pop(timer).cancel()
            case ["stop" | "reset-failed", name] if name in self._units and self._units[name].run.done():
                del self._units[name]
            case [_, name] if name != "kubelet" and name not in self._units:
                raise Exit(f"Unit {name}.service could not be found.", 4)
            case _:
                raise Exit(f"The lab's systemctl cannot do this: {shlex.join(args)}")
        return ""

    async def journalctl(self, args: list[str]) -> str:
        flags = parse_flags(args, switches=["--no-pager"], options=["--unit", "--lines", "--output"])
        journal = self._kubelet.journal if flags.value("--unit") == "kubelet" else []
        return "\n".join(journal[-int(flags.value("--lines") or 0) :])

    def _properties(self, name: str) -> list[tuple[str, str]]:
        if name == "kubelet":
            return self._kubelet.properties()
        return list(self._units[name].properties.items()) if name in self._units else _UNKNOWN


def _assignments(flags: Flags, name: str) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in flags.given.get(name, ()))


async def _execute(argv: list[str], environment: Mapping[str, str], log: str) -> Outcome:
    events.record("command started", shlex.join(argv))
    with open(log, "ab") as file:  # noqa: ASYNC230
        process = await asyncio.create_subprocess_exec(
            *argv, env={"PATH": sandbox.PATH, **environment}, stdout=file, stderr=file, start_new_session=True
        )
    exit_code = await process.wait()
    events.record("command ended", shlex.join(argv), str(exit_code))
    return Outcome(exit_code, "")
