"""Restarting one of the node's services, and telling whether it has come up. None of it needs the API server."""

import asyncio
import time

from slipway_operator.agent.host import Host
from slipway_operator.agent.work import Check, Tell, Work
from slipway_operator.core.text import count

_CRASH_LOOP = 3
_LONGEST_PROBATION = 30.0


async def restart(work: Work, unit: str, name: str) -> None:
    async def is_active() -> bool:
        """An outcome is unknown only after a reboot, which has reloaded and restarted everything."""
        return (await work.host.execute(["systemctl", "is-active", unit])).exit_code == 0

    await work.run(f"daemon-reload-{name}", ["systemctl", "daemon-reload"], took_effect=is_active)
    await work.run(f"restart-{name}", ["systemctl", "restart", unit], took_effect=is_active)


async def comes_up(
    host: Host, unit: str, answers: Check | None, patience: float, tell: Tell, probation: float = 0
) -> bool:
    """A service can answer and then die, so it must stay well for twice as long as it took to get there.

    `probation` is the least time for which it must stay well.
    """
    began = time.monotonic()
    first_restarts = None
    well_since = None
    waited = 0.0
    told = -1
    while True:
        state = await host.unit_state(unit, "ActiveState,NRestarts")
        restarts = int(state.get("NRestarts") or 0)
        first_restarts = restarts if first_restarts is None else first_restarts
        if state.get("ActiveState") == "failed" or restarts - first_restarts >= _CRASH_LOOP:
            return False
        if (crashes := restarts - first_restarts) != told:
            told = crashes
            crashed = f"; it has crashed {count(crashes, 'time')}{await _last_error(host, unit)}" if crashes else ""
            tell(f"{'the kubelet' if unit == 'kubelet' else unit} to come up{crashed}")
        if state.get("ActiveState") == "active" and (not answers or await answers()):
            well_since = waited if well_since is None else well_since
            due = min(2 * well_since, _LONGEST_PROBATION) if answers else _LONGEST_PROBATION
            if waited - well_since >= max(due, probation):
                return True
        elif waited >= patience:
            return False
        else:
            well_since = None
        await asyncio.sleep(0.25)
        waited = time.monotonic() - began


async def last_log_lines(host: Host, unit: str) -> str:
    return (await host.execute(["journalctl", f"--unit={unit}", "--lines=10", "--no-pager", "--output=cat"])).output


async def _last_error(host: Host, unit: str) -> str:
    errors = [line for line in (await last_log_lines(host, unit)).splitlines() if "err=" in line]
    return f" ({errors[-1].partition('err=')[2][:300]})" if errors else ""
