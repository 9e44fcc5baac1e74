"""Commands that people wrote, and upstream's pass, fail and wait."""

import asyncio

from slipway_operator.activities.kubeadm.actions import (
    Rehearse,
)
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.node_task import RunCommand


async def run_command(action: RunCommand, work: Work) -> None:
    await work.run("command", action.argv)


async def rehearse(action: Rehearse, work: Work) -> None:
    await asyncio.sleep(action.seconds)
    if action.fail:
        raise ActionFailed("this command always fails")
