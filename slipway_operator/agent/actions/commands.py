"""Commands that people wrote."""

from slipway_operator.agent.work import Work
from slipway_operator.core.node_task import RunCommand


async def run_command(action: RunCommand, work: Work) -> None:
    await work.run("command", action.argv)


HANDLERS = {RunCommand: run_command}
