"""Rebooting. The agent dies with its node, and the next one finds the proof: a request made in another boot."""

import asyncio

from agent.reboot_need import Need, need_of
from agent.work import ActionFailed, Work
from resources.model import Json
from resources.node_rollout.actions import BOOT_ID, DOUBT, IN_VAIN, REQUIRED, CheckReboot, Reboot
from resources.text import format_duration

_SIGNALLED = 128


async def check_reboot(_: CheckReboot, work: Work) -> Json:
    need = await need_of(work.host)
    return {DOUBT: need.doubt} if need.doubt else {REQUIRED: bool(need.cause)}


async def reboot(action: Reboot, work: Work) -> Json:
    boot_id, requests = work.host.boot_id(), work.journal.entries()
    if any(request.boot_id != boot_id for request in requests):
        after = await need_of(work.host) if action.if_required else Need()
        return {
            key: value for key, value in {BOOT_ID: boot_id, DOUBT: after.doubt, IN_VAIN: after.cause}.items() if value
        }
    if action.if_required and not requests and not (need := await need_of(work.host)).cause:
        return {DOUBT: need.doubt} if need.doubt else {}
    try:
        # Named after the attempt, so that a retry asks again when the node accepted a request and stayed up.
        await work.run(f"reboot-{work.attempt}", ["systemctl", "reboot"])
    except ActionFailed as error:
        # The shutdown may stop the unit that asked for it. Only an exit of its own is a refusal.
        if error.exit_code is not None and error.exit_code < _SIGNALLED:
            raise
    await asyncio.sleep(action.patience.total_seconds())
    raise ActionFailed(
        f"the node is still in the same boot {format_duration(action.patience)} after `systemctl reboot`"
    )


HANDLERS = {CheckReboot: check_reboot, Reboot: reboot}
