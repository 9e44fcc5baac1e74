"""Moving this node's etcd member to a later patch, and putting the old one back."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from slipway_operator.activities.kubeadm.actions import UpgradeEtcd
from slipway_operator.activities.kubeadm.cluster import with_tag
from slipway_operator.activities.kubeadm.etcd import version_of
from slipway_operator.agent import static_pods
from slipway_operator.agent.etcd import MANIFEST, Etcd
from slipway_operator.agent.host import Host
from slipway_operator.agent.releases import fetch_images
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.etcd import CheckEtcd
from slipway_operator.core.model import Json
from slipway_operator.core.text import format_duration, last_lines

_KEPT = "etcd.yaml"
_VERSION = "version"
_LONGEST_PROBATION = 10.0


async def upgrade_etcd(action: UpgradeEtcd, work: Work) -> None:
    """A member that does not come back is reverted here, because the API server may have gone with it."""
    etcd = Etcd.on(work.host, action.certificates_dir)
    if not etcd or not etcd.version:
        raise ActionFailed(f"{MANIFEST} is missing, or its image's tag names no version")
    reverted = f"reverted-{work.attempt}"
    is_old = etcd.version < version_of(action.tag)
    is_due = is_old and work.recall(reverted) is None
    if is_due:
        await _prepare(action, work, etcd)
    before = work.recall(_VERSION)
    with work.resumable(action):
        if is_due:
            image = with_tag(etcd.image, action.tag)
            static_pods.edit(work.host, MANIFEST, ("spec", "containers", 0, "image"), image)
        if work.recall(reverted) is None:
            work.tell(f"etcd {action.tag} to come up")
            if not (why := await _comes_up(action, etcd, lambda running: running != before)):
                return
            if before is None:
                raise ActionFailed(f"etcd is not healthy, though Slipway has not changed it: {why}")
            work.note("log", _last_log_lines(work.host))
            work.note(reverted, why)
        work.tell(f"etcd {before} to be put back")
        work.host.copy(work.note_file(_KEPT), MANIFEST)
        trouble = await _comes_up(action, etcd, lambda running: running == before)
        state = f"did not come up either ({trouble})" if trouble else "is running"
        raise ActionFailed(
            f"etcd {action.tag} did not come up in {format_duration(action.patience)} ({work.recall(reverted)}). "
            f"The old manifest was put back, and {before} {state}",
            output=work.recall("log") or "",
        )


async def _prepare(action: UpgradeEtcd, work: Work, etcd: Etcd) -> None:
    """The image is fetched again, since preflight may be days ago and the kubelet deletes unused images."""
    image = with_tag(etcd.image, action.tag)
    if not action.without_image and (lack := await fetch_images(work, [image], pull=action.pull)):
        raise ActionFailed(
            f"this node lacks {lack}, so etcd was not touched. Load that image, name another in slipway.dev/etcd-tag, "
            "or leave the pull to the kubelet by adding images to slipway.dev/ignore-findings"
        )

    async def unwell() -> str:
        members = [each for each in await etcd.members() if each.ailment and each.name not in action.excused]
        return "; ".join(f"{each.label}: {each.ailment}" for each in members)

    work.tell("every member of etcd to be healthy")
    if why := await _until_clear(unwell, action.patience.total_seconds(), probation=0):
        raise ActionFailed(f"etcd cannot spare this member, so it was not touched ({why})")
    work.note(_VERSION, await etcd.running_version())
    work.host.copy(MANIFEST, work.note_file(_KEPT))


async def _comes_up(action: UpgradeEtcd, etcd: Etcd, is_wanted: Callable[[str], bool]) -> str:
    """Returns why the member did not come up. The old one answers for a while, so the version is checked too."""

    async def obstacle() -> str:
        try:
            running = await etcd.running_version()
        except ActionFailed as error:
            return str(error)
        return await etcd.ailment(etcd.urls[0]) if is_wanted(running) else f"the kubelet still runs {running}"

    return await _until_clear(obstacle, action.patience.total_seconds(), probation=_LONGEST_PROBATION)


async def _until_clear(obstacle: Callable[[], Awaitable[str]], patience: float, *, probation: float) -> str:
    """A member can answer and then die, so the way must stay clear as long as it took to clear, up to `probation`."""
    began = time.monotonic()
    cleared_after = 0.0
    while True:
        why = await obstacle()
        waited = time.monotonic() - began
        cleared_after = waited if why else cleared_after
        if (why and waited >= patience) or (not why and waited >= cleared_after + min(cleared_after, probation)):
            return why
        await asyncio.sleep(0.25)


def _last_log_lines(host: Host) -> str:
    """The end of etcd's log, which the kubelet deletes with the pod."""
    try:
        newest = max(host.path("/var/log/pods").glob("kube-system_etcd-*/etcd/*.log"), key=lambda f: f.stat().st_mtime)
        return last_lines(newest.read_text(errors="replace"))
    except (OSError, ValueError):
        return ""


async def check_etcd(_: CheckEtcd, work: Work) -> Json:
    etcd = Etcd.external(work.host)
    return {"members": [each.wire() for each in await etcd.members()] if etcd else []}
