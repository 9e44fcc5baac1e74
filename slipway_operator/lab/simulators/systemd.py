"""systemd-run, systemctl, journalctl and uname. Units run in the machines process, so they outlive agents."""

import asyncio
import re
from dataclasses import dataclass

from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Machine, Outcome
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.simulators import kubelet

ORDER = 0
_KUBELET_COMMAND = (
    "{ path=/usr/bin/kubelet ; argv[]=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS "
    "$KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS ; ignore_errors=no ; start_time=[n/a] ; stop_time=[n/a] ; pid=0 ; "
    "code=(null) ; status=0/0 }"
)
_NOT_FOUND = {
    "LoadState": "not-found",
    "ActiveState": "inactive",
    "SubState": "dead",
    "Result": "success",
    "ExecMainCode": "0",
    "ExecMainStatus": "0",
    "NRestarts": "0",
}


@dataclass
class Unit:
    run: asyncio.Task[Outcome]
    remains: bool

    @property
    def properties(self) -> dict[str, str]:
        if not self.run.done():
            state = {"ActiveState": "activating", "SubState": "start"}
        elif self.run.cancelled():
            state = {"ActiveState": "failed", "SubState": "failed", "Result": "signal"}
            state |= {"ExecMainCode": "2", "ExecMainStatus": "15"}
        elif code := self.run.result().exit_code:
            state = {"ActiveState": "failed", "SubState": "failed", "Result": "exit-code"}
            state |= {"ExecMainCode": "1", "ExecMainStatus": "203" if code in (126, 127) else str(code)}
        elif self.remains:
            state = {"ActiveState": "active", "SubState": "exited", "ExecMainCode": "1"}
        else:
            return _NOT_FOUND
        return _NOT_FOUND | {"LoadState": "loaded"} | state


def register(registry: Registry) -> None:
    registry.programs |= {"systemd-run": _run, "systemctl": _systemctl, "journalctl": _journalctl, "uname": _uname}
    registry.probes += [
        "systemd-run",
        "journalctl",
        "uname",
        "systemctl (show|is-active|reset-failed|stop (?!kubelet))",
    ]


def units_of(machine: Machine) -> dict[str, Unit]:
    """The transient units, by name without `.service`. A reboot would empty this."""
    units: dict[str, Unit] = machine.state.setdefault("units", {})
    return units


def _properties(machine: Machine, name: str) -> dict[str, str]:
    if name == "kubelet":
        service = kubelet.service_of(machine)
        detail = {"active": "running", "activating": "auto-restart", "inactive": "dead"}[service.state]
        state = {"ActiveState": service.state, "SubState": detail, "NRestarts": str(service.restarts)}
        return _NOT_FOUND | {"LoadState": "loaded", "ExecStart": _KUBELET_COMMAND} | state
    unit = units_of(machine).get(name)
    return unit.properties if unit else _NOT_FOUND


async def _run(call: Call) -> None:
    flags = parse_flags(
        call.args,
        switches=["--remain-after-exit", "--quiet", "--no-block"],
        options=["--unit", "--description", "--service-type", "--property", "--setenv"],
    )
    machine, name = call.machine, flags.value("--unit").removesuffix(".service")
    if not re.fullmatch(r"[\w:.\\-]{1,247}", name, re.ASCII) or not flags.words:
        raise Exit("The simulated systemd-run needs a valid --unit and a command line.")
    if _properties(machine, name)["LoadState"] == "loaded":
        raise Exit(
            f"Failed to start transient service unit: Unit {name}.service was already loaded or has a fragment file."
        )
    try:
        machine.load(flags.words[0])
    except Exit as end:
        if str(end).endswith(("No such file or directory", "Permission denied")):
            raise Exit(f"Failed to find executable {flags.words[0]}: {str(end).rpartition(': ')[2]}") from None
    output = dict(each.partition("=")[::2] for each in flags.given.get("--property", [])).get("StandardOutput", "")
    log = machine.path(output.removeprefix("append:")) if output.startswith("append:") else None

    async def run() -> Outcome:
        if log:
            if not log.parent.is_dir():
                return Outcome(209, "")  # EXIT_STDOUT
            log.touch()
        return await machine.execute([_expand(word) for word in flags.words], log=log)

    unit = units_of(machine)[name] = Unit(call.world.spawn(run()), flags.on("--remain-after-exit"))
    if flags.value("--service-type") == "oneshot" and not flags.on("--no-block"):
        await asyncio.gather(asyncio.shield(unit.run), return_exceptions=True)
        if unit.properties["ActiveState"] == "failed":
            raise Exit(f"Job for {name}.service failed because the control process exited with error code.")


def _expand(word: str) -> str:
    """systemd substitutes variables in arguments, and a simulated unit has none."""
    return re.sub(r"\$\$|\$\{\w+\}|^\$\w+$", lambda match: "$" if match[0] == "$$" else "", word)


async def _systemctl(call: Call) -> None:
    flags = parse_flags(call.args, switches=["--quiet", "--no-pager", "--no-block"], options=["--property", "-p"])
    machine, units = call.machine, units_of(call.machine)
    match [word.removesuffix(".service") for word in flags.words]:
        case ["daemon-reload"]:
            pass
        case ["show", name]:
            wanted = flags.items("--property", "-p")
            for key, value in sorted(_properties(machine, name).items()):  # Not in the order asked for.
                if key in wanted or not wanted:
                    call.print(f"{key}={value}")
        case ["is-active", name]:
            state = _properties(machine, name)["ActiveState"]
            raise Exit("" if flags.on("--quiet") else state, 0 if state == "active" else 3)
        case ["restart", "kubelet"]:
            kubelet.restart(machine)
        case ["start", "kubelet"]:
            if kubelet.service_of(machine).state != "active":
                kubelet.restart(machine)
        case ["stop", "kubelet"]:
            kubelet.stop(machine)
        case ["stop", name] if name in units:
            if units[name].run.cancel():
                await asyncio.gather(units[name].run, return_exceptions=True)
            elif units[name].properties["ActiveState"] != "failed":
                del units[name]
        case ["reset-failed", name] if name in units:
            if units[name].properties["ActiveState"] == "failed":
                del units[name]
        case ["stop" | "start" | "restart" | "reset-failed" as verb, name]:
            raise Exit(f"Failed to {verb} {name}.service: Unit {name}.service not loaded.", 1 if "-" in verb else 5)
        case _:
            raise Exit(f"Unknown command verb '{' '.join(flags.words)}'.")


async def _journalctl(call: Call) -> None:
    flags = parse_flags(call.args, switches=["--no-pager"], options=["-u", "--unit", "-n", "--lines", "-o", "--output"])
    if flags.value("-u", "--unit").removesuffix(".service") != "kubelet":
        raise Exit("-- No entries --", 0)
    call.print("\n".join(kubelet.service_of(call.machine).journal[-int(flags.value("-n", "--lines") or 0) :]))


async def _uname(call: Call) -> None:
    flags = parse_flags(call.args, switches=["-m", "-s"])
    call.print("x86_64" if flags.on("-m") else "Linux")
