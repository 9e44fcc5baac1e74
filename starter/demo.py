"""Narrates the demo. The upgrade is started and followed just as a user's would be."""

import asyncio
import os
import shlex
from pathlib import Path
from urllib.parse import quote

from slipway_operator.activities.context import Context
from slipway_operator.core.status import Phase
from slipway_operator.lab import demo
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.processes import environment
from slipway_operator.starter.flags import Scope
from slipway_operator.starter.resources import find
from slipway_operator.starter.views.progress import Follower, display_for
from slipway_operator.starter.views.text import say, table

_NAME = "demo"
_UPGRADE = ("upgrade", "--to", demo.TARGET, "--name", _NAME, "--canary", "1", "--max-unavailable", "2")


def run_demo(path: Path, *, keep: bool) -> bool:
    """Whether everything that the demo claims came true."""
    fleet = demo.FLEET
    say(
        "Starting a real Kubernetes control plane and Temporal on loopback, with simulated machines:",
        f"{fleet.control_planes} control planes and {fleet.workers} workers at {fleet.version}, and a shop of "
        f"{demo.REPLICAS} pods whose disruption budget needs {demo.NEEDED}.",
    )
    lab = demo.set_stage(path, keep=keep)
    try:
        return _perform(lab)
    finally:
        if keep:
            say("", f"The lab is still up. Temporal UI: {lab.temporal_ui}", *_advice(path))
        else:
            lab.down()
            say("", "The lab is down again. To look around in it and in the Temporal UI, run: slipway demo --keep")


def _advice(path: Path) -> list[str]:
    where = f"--dir {shlex.quote(str(path))}"
    return [f'Use it:  eval "$(slipway lab env {where})"; slipway status {_NAME}', f"End it:  slipway lab down {where}"]


def _perform(lab: Lab) -> bool:
    # From here on, nothing in the user's environment may point this process at another cluster or a proxy.
    own = environment(lab.env())
    os.environ.clear()
    os.environ.update(own)
    say("", f"$ slipway {' '.join(_UPGRADE)}")
    if (started := lab.slipway(*_UPGRADE)).exit_code:
        raise LabError(started.output)
    phase = Scope().reading().run(lambda context: _follow(context, lab))
    checks = demo.verdict(lab)
    say("", "How often each command ran, from the ledger that the machines keep:", "")
    say(*table(demo.commands_by_node(lab)), "")
    say(*(f"{'ok    ' if check.holds else 'FAILED'}  {check.text}" for check in checks))
    return phase == Phase.SUCCEEDED and all(check.holds for check in checks)


async def _follow(context: Context, lab: Lab) -> Phase | None:
    target, display = await find(context, _NAME, None), display_for()
    say(f"Temporal UI: {lab.temporal_ui}/namespaces/default/workflows/{quote(target.ref.workflow_id, safe='')}", "")
    following = asyncio.create_task(Follower(target, display).run())
    crash = asyncio.create_task(demo.crash_the_worker(lab, lambda text: display.note(f">>> {text}")))
    await asyncio.wait([following, crash], return_when=asyncio.FIRST_COMPLETED)
    if crash.done():
        crash.result()
    return await following
