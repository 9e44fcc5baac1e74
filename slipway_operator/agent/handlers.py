"""From an action's name to the code that performs it."""

import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from slipway_operator.activities.gardener.actions import InstallGVisor
from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.agent import journal
from slipway_operator.agent.actions import backup, certificates, commands, etcd, kubeadm, kubelet, reboot
from slipway_operator.agent.host import Host, log
from slipway_operator.agent.journal import DamagedJournal
from slipway_operator.agent.work import ActionFailed, Tell, Work
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json, parse
from slipway_operator.core.node_task import UNKNOWN_ACTION, Action, NodeTaskSpec, NodeTaskStatus
from slipway_operator.core.text import last_lines

Handler = Callable[[Any, Work], Awaitable[Json | None]]


async def _install_gvisor(action: InstallGVisor, work: Work) -> None:
    from slipway_operator.agent.actions import gvisor  # Compiling tomlkit would slow the start of every other agent.

    await gvisor.install(action, work)


async def _preflight(action: Preflight, work: Work) -> Json:
    from slipway_operator.agent.actions import preflight  # Likewise for its many checks.

    return await preflight.preflight(action, work)


_MODULES = (backup, certificates, commands, etcd, kubeadm, kubelet, reboot)
_HANDLERS: dict[str, tuple[type[Action], Handler]] = {
    action.name: (action, handler) for module in _MODULES for action, handler in module.HANDLERS.items()
}
_HANDLERS[InstallGVisor.name] = InstallGVisor, _install_gvisor
_HANDLERS[Preflight.name] = Preflight, _preflight


async def perform(host: Host, spec: NodeTaskSpec, tell: Tell = lambda _: None) -> NodeTaskStatus:
    """Whatever goes wrong becomes a failed status: the worker is waiting for one."""
    work, title = Work(host, spec.step, spec.attempt, tell), spec.action
    with suppress(KeyError, BadInput, NotImplementedError):
        title = parse(_HANDLERS[spec.action][0], spec.arguments).describe()
    journal.note(host, work.owner_uid, spec.step, title, "Running")
    status = await _attempt(work, spec)
    journal.note(host, work.owner_uid, spec.step, title, status.phase, status.message)
    return status


async def _attempt(work: Work, spec: NodeTaskSpec) -> NodeTaskStatus:
    try:
        if spec.action not in _HANDLERS:
            raise BadInput(f"{UNKNOWN_ACTION} {spec.action}; run the worker's version of its image")
        action, handler = _HANDLERS[spec.action]
        result = await handler(parse(action, spec.arguments, at="arguments", exact=True), work)
    except ActionFailed as error:
        output = last_lines(error.output)
        return NodeTaskStatus(phase="Failed", message=str(error), exit_code=error.exit_code, output=output)
    except (BadInput, DamagedJournal, OSError) as error:
        return NodeTaskStatus(phase="Failed", message=str(error))
    except Exception as error:
        log("error", "action crashed", action=spec.action, exception=traceback.format_exc())
        return NodeTaskStatus(phase="Failed", message=f"the agent hit an unexpected error: {error!r}")
    return NodeTaskStatus(phase="Succeeded", output=last_lines(work.output), result=result or {})
