"""systemd's transient timers. They can be set and stopped, and never fire, since no machine has a shell."""

from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit
from slipway_operator.lab.machines.registry import Registry


def register(registry: Registry) -> None:
    run = registry.programs["systemd-run"]
    control = registry.programs["systemctl"]

    async def systemd_run(call: Call) -> None:
        if not any(word.startswith("--on-active") for word in call.args):
            return await run(call)
        flags = parse_flags(call.args, switches=["--collect", "--quiet"], options=["--unit", "--on-active"])
        if (timer := f"{flags.value('--unit')}.timer") in _timers(call):
            raise Exit(f"Failed to start transient timer unit: Unit {timer} was already loaded or has a fragment file.")
        return _timers(call).add(timer)

    async def systemctl(call: Call) -> None:
        match call.args:
            case ["stop", timer] if timer in _timers(call):
                _timers(call).remove(timer)
            case _:
                await control(call)

    registry.programs |= {"systemd-run": systemd_run, "systemctl": systemctl}


def _timers(call: Call) -> set[str]:
    """A reboot forgets them."""
    timers: set[str] = call.machine.state.setdefault(f"timers-{call.machine.boot_id}", set())
    return timers
