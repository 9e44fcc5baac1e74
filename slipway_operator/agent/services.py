"""Restarting one of the node's services, and telling whether it has come up. None of it needs the API server."""

from datetime import timedelta

from slipway_operator.agent.host import Host
from slipway_operator.agent.probation import CRASHES_IN_A_LOOP, CrashLoop, Probation, until_clear
from slipway_operator.agent.work import Check, Tell, Work
from slipway_operator.core.text import count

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
    """`probation` is the least time for which it must stay well. One that cannot be asked gets the longest."""
    seen: list[int] = []

    async def obstacle() -> str:
        state = await host.unit_state(unit, "ActiveState,NRestarts")
        restarts = int(state.get("NRestarts") or 0)
        crashes = restarts - (seen[0] if seen else restarts)
        if state.get("ActiveState") == "failed" or crashes >= CRASHES_IN_A_LOOP:
            raise CrashLoop("it keeps crashing")
        if restarts not in seen:
            seen.append(restarts)
            crashed = f"; it has crashed {count(crashes, 'time')}{await _last_error(host, unit)}" if crashes else ""
            tell(f"{'the kubelet' if unit == 'kubelet' else unit} to come up{crashed}")
        is_well = state.get("ActiveState") == "active" and (not answers or await answers())
        return "" if is_well else "it does not answer"

    least = probation if answers else _LONGEST_PROBATION
    return not await until_clear(obstacle, timedelta(seconds=patience), Probation(least, _LONGEST_PROBATION))


async def last_log_lines(host: Host, unit: str) -> str:
    return (await host.execute(["journalctl", f"--unit={unit}", "--lines=10", "--no-pager", "--output=cat"])).output


async def _last_error(host: Host, unit: str) -> str:
    errors = [line for line in (await last_log_lines(host, unit)).splitlines() if "err=" in line]
    return f" ({errors[-1].partition('err=')[2][:300]})" if errors else ""
