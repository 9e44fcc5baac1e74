"""Whether etcd is well, can be backed up, and has the images that its way to the target needs."""

from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.cluster import with_tag
from slipway_operator.activities.kubeadm.etcd import Path, check_path, moves
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.agent.checks import images
from slipway_operator.agent.etcd import Etcd
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.versions import Version


async def check_health(action: Preflight, etcd: Etcd) -> tuple[list[Finding], int]:
    """Every member must be well, since the upgrade restarts each in turn. Also gives the size of a snapshot."""
    members = await etcd.members()
    found = []
    if unwell := [each for each in members if each.ailment]:
        tally = f"{len(members) - len(unwell)} of {len(members)} are healthy, and a quorum is {len(members) // 2 + 1}"
        causes = "; ".join(f"the member {each.name}: {each.ailment}" if each.name else each.ailment for each in unwell)
        text = f"{causes}{f' ({tally})' if unwell[0].name else ''}. Repair etcd first."
        found.append(Finding(check="etcd", subject=action.node, text=text))
    try:
        return found, await etcd.snapshot_size()
    except ActionFailed as error:
        text = (
            f"Slipway cannot take a snapshot through etcd's gateway ({error}). Set enable-grpc-gateway for etcd. "
            "Or take a snapshot yourself, and accept this finding."
        )
        return found or [Finding(check="backup", subject="etcd", text=text)], 0


async def stage_patches(action: Preflight, work: Work, etcd: Etcd, kubeadm: str, path: Path) -> list[Finding]:
    """For the last release of `path`, whose kubeadm this is."""
    release = str(path[-1][0])
    is_needed = etcd.version and any(move.patch and str(move.release) == release for move in moves(etcd.version, path))
    if not is_needed or release not in action.etcd_patches:
        return []
    image = with_tag(etcd.image, action.etcd_patches[release])
    pinned = action.but(images=action.images.with_etcd(image))
    other = " etcd needs it before its next minor; name a later patch that you have in slipway.dev/etcd-tag."
    return [each.but(text=each.text + other) for each in await images.stage(pinned, work, kubeadm, release, [image])]


def check_versions(action: Preflight, etcd: Etcd, path: Path) -> list[Finding]:
    prepared = [Version.parse(release) for release in action.etcd_patches]
    return check_path(etcd.version, path, prepared) if etcd.version else []
