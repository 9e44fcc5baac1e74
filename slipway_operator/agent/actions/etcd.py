"""Moving this node's etcd member to a later patch, and putting the old one back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slipway_operator.activities.kubeadm.actions import UpgradeEtcd
from slipway_operator.activities.kubeadm.cluster import with_tag
from slipway_operator.activities.kubeadm.etcd import version_of
from slipway_operator.agent import containers, static_pods
from slipway_operator.agent.etcd import MANIFEST, Etcd
from slipway_operator.agent.probation import Probation, until_clear
from slipway_operator.agent.releases import fetch_images
from slipway_operator.agent.replacement import Restart, is_unsettled, keep, replace
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.etcd import CheckEtcd
from slipway_operator.core.model import Json
from slipway_operator.core.text import format_duration

_VERSION = "version"


@dataclass
class _Member(Restart):
    """The old member answers for a while, so it is known by its version."""

    name: str
    files: Mapping[str, bytes]
    action: UpgradeEtcd
    etcd: Etcd
    before: str | None

    async def await_new(self) -> str:
        return await self._comes_up(lambda running: running != self.before)

    async def await_old(self) -> str:
        return await self._comes_up(lambda running: running == self.before)

    async def last_log_lines(self) -> str:
        container = containers.newest(self.etcd.host, "etcd")
        return container.last_log_lines() if container else ""

    async def _comes_up(self, is_wanted: Callable[[str], bool]) -> str:
        etcd = self.etcd

        async def obstacle() -> str:
            try:
                running = await etcd.running_version()
            except ActionFailed as error:
                return str(error)
            return await etcd.ailment(etcd.urls[0]) if is_wanted(running) else f"the kubelet still runs {running}"

        return await until_clear(obstacle, self.action.patience, Probation())


async def upgrade_etcd(action: UpgradeEtcd, work: Work) -> None:
    """A member that does not come back is reverted here, because the API server may have gone with it."""
    etcd = Etcd.on(work.host, action.certificates_dir)
    if not etcd or not etcd.version:
        raise ActionFailed(f"{MANIFEST} is missing, or its image's tag names no version")
    manifest = work.host.path(MANIFEST).read_bytes().decode()
    if etcd.version < version_of(action.tag):
        if work.recall(f"reverted-{work.attempt}") is None and not is_unsettled(work):
            await _prepare(action, work, etcd)
        manifest = static_pods.with_value(
            manifest, ("spec", "containers", 0, "image"), with_tag(etcd.image, action.tag)
        )
    before = work.recall(_VERSION)
    member = _Member(f"etcd {action.tag}", {MANIFEST: manifest.encode()}, action, etcd, before)
    if before is None:
        if why := await member.await_new():
            raise ActionFailed(f"etcd is not healthy, though Slipway has not changed it: {why}")
    elif reverted := await replace(work, action, [member], action.patience):
        state = f"did not come up either ({reverted.trouble})" if reverted.trouble else "is running"
        raise ActionFailed(
            f"etcd {action.tag} did not come up in {format_duration(action.patience)} ({reverted.why}). "
            f"The old manifest was put back, and {before} {state}",
            output=reverted.log,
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
    if why := await until_clear(unwell, action.patience):
        raise ActionFailed(f"etcd cannot spare this member, so it was not touched ({why})")
    work.note(_VERSION, await etcd.running_version())
    keep(work, [MANIFEST])


async def check_etcd(_: CheckEtcd, work: Work) -> Json:
    etcd = Etcd.external(work.host)
    return {"members": [each.wire() for each in await etcd.members()] if etcd else []}
