"""Rebooting. The agent dies with its node. The next agent sees in the journal that the request was in another boot."""

import asyncio
import re
from typing import NamedTuple

from slipway_operator.activities.rollout.visit.actions import BOOT_ID, DOUBT, IN_VAIN, REQUIRED, CheckReboot, Reboot
from slipway_operator.agent.host import Host
from slipway_operator.agent.packages.config import matching
from slipway_operator.agent.packages.dnf import Dnf
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.text import format_duration

_MARKERS = ("/run/reboot-required", "/run/reboot-needed")
_KERNELS = ("/boot/vmlinuz-*", "/boot/vmlinux-*", "/boot/Image-*")
_NEEDS_RESTARTING = "/usr/bin/needs-restarting"
_SIGNALLED = 128


class Need(NamedTuple):
    """With neither a cause nor a doubt, the node needs no reboot."""

    cause: str = ""
    doubt: str = ""


async def need_of(host: Host) -> Need:
    if markers := [each for each in _MARKERS if host.path(each).exists()]:
        return Need(cause=f"{markers[0]} exists")
    answers = [each for each in (_ask_kernels(host), await _ask_dnf(host)) if each is not None]
    unseen = (
        "it shows no kernel in /boot like the one that it runs. "
        f"Have whatever updates it create {_MARKERS[0]}, or reboot it without asking"
    )
    return max(answers, key=lambda need: (bool(need.cause), bool(need.doubt)), default=Need(doubt=unseen))


def _ask_kernels(host: Host) -> Need | None:
    """Only a kernel installed since the boot is a cause. Another reboot would pass over an earlier one again."""
    try:
        running = host.path("/proc/sys/kernel/osrelease").read_text().strip()
        booted = int(host.path("/proc/stat").read_text().partition("btime ")[2].split()[0])
    except (OSError, IndexError):
        return None
    # A package sets a file's modification time to that of its build, so only the change time shows the install.
    installed = {file.partition("-")[2]: int(host.path(file).stat().st_ctime) for file in matching(host, _KERNELS)}
    recent = sorted((each for each in installed if _numbers(each) >= _numbers(running)), key=_numbers, reverse=True)
    if fresh := [each for each in recent if installed[each] > booted]:
        return Need(cause=f"the kernel {fresh[0]} was installed after the boot")
    if recent and _numbers(recent[0]) > _numbers(running):
        return Need(
            doubt=f"the kernel {recent[0]} was there before the last boot, which chose {running}. "
            "Make it the boot loader's default and reboot, or remove it"
        )
    return Need() if running in installed else None


def _numbers(release: str) -> list[int]:
    """The numbers before the release's first word: 5, 14, 0 and 427 in 5.14.0-427.el9.x86_64."""
    return [int(each) for each in re.findall(r"\d+", re.split(r"[^\d.-]", release)[0])]


async def _ask_dnf(host: Host) -> Need | None:
    """Red Hat's family leaves no marker. Its plugin also knows of libraries and of firmware."""
    if host.path("/var/lib/dpkg/status").exists():
        return None
    if dnf := Dnf(host).program:
        # Without repositories it needs no network.
        argv = [dnf, "--setopt=reposdir=/dev/null", "needs-restarting", "-r"]
    elif matching(host, [_NEEDS_RESTARTING, "/usr/bin/yum"]):
        argv = [_NEEDS_RESTARTING, "-r"]
    else:
        return None
    code, output = await host.execute(["env", "LC_ALL=C", *argv])
    if not code:
        return Need()
    # It exits 1 for yes, and also for any error, such as a plugin that is not installed.
    if code == 1 and "Reboot is required" in output:
        return Need(cause="needs-restarting says so")
    return Need(
        doubt=f"`{' '.join(argv)}` gives no answer, so only a new kernel would be noticed. "
        "Install dnf-plugins-core, dnf5-plugins or yum-utils"
    )


async def check_reboot(_: CheckReboot, work: Work) -> Json:
    need = await need_of(work.host)
    return {DOUBT: need.doubt} if need.doubt else {REQUIRED: bool(need.cause)}


async def reboot(action: Reboot, work: Work) -> Json:
    boot_id = work.host.boot_id()
    requests = work.journal.entries()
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
