"""What an agent deletes so that its node does not fill up, and what it never touches."""

import shutil
import uuid

from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.agent import pruning
from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import BACKUPS, KEPT, RELEASES, Host
from slipway_operator.core.node_task import NodeTaskSpec
from slipway_operator.core.versions import Version


def names_in(host, folder):
    return sorted(each.name for each in host.path(folder).iterdir())


async def back_up(host, owner, name):
    action = BackUp(version="v1.34.3", keep=2, folder=name, copy_to=BACKUPS)
    spec = NodeTaskSpec(node_name="n", action=action.name, arguments=action.wire(), step=f"{owner}-{name:0>12}")
    status = await perform(host, spec, lambda _: None)
    assert status.message == "", status.output


async def test_the_newest_backups_stay_with_every_copy_and_all_that_earlier_releases_took(tmp_path):
    host = Host(tmp_path, None)
    host.write("/proc/sys/kernel/random/boot_id", b"boot")
    host.write("/etc/kubernetes/admin.conf", b"")
    host.write(f"{BACKUPS}/0-from-an-earlier-release/SHA256SUMS", b"")
    for name in "12":
        await back_up(host, uuid.uuid4(), name)
    shutil.copytree(host.path(f"{BACKUPS}/1"), host.path(f"{BACKUPS}/1-mine"))
    others = ["0-from-an-earlier-release", "1-mine"]

    def originals():
        return [name for name in names_in(host, BACKUPS) if "-000" not in name and name not in others]

    across_three_minors = uuid.uuid4()
    await back_up(host, across_three_minors, "3")
    assert originals() == ["2", "3"]
    for name in "45":
        await back_up(host, across_three_minors, name)
    assert originals() == ["3", "4", "5"]
    await back_up(host, uuid.uuid4(), "6")
    assert originals() == ["5", "6"]
    assert len(names_in(host, BACKUPS)) == 2 + 6 + len(others)


def test_a_staged_release_stays_only_while_a_rollback_or_a_later_step_can_use_it(tmp_path):
    host = Host(tmp_path, None)
    for version in ("v1.30.1", "v1.32.1", "v1.32.2", "v1.33.1", "v1.33.2"):
        host.write(f"{KEPT}/{version}/kubelet", b"")
        pruning.mark(host, f"{KEPT}/{version}", "uid")
        host.write(f"{RELEASES}/{version}/{'kubelet' if version == 'v1.33.1' else 'packages/kubelet'}", b"")
    host.write(f"{KEPT}/v1.29.0/kubelet", b"from an earlier release")
    for name in ("v1.34.3", "v1.35.0", "v1.31.0-mine"):
        host.write(f"{RELEASES}/{name}/kubelet", b"")
    pruning.prune_releases(host, Version(1, 34, 3))
    assert names_in(host, KEPT) == ["v1.29.0", "v1.32.2", "v1.33.1", "v1.33.2"]
    assert names_in(host, RELEASES) == ["v1.31.0-mine", "v1.32.2", "v1.33.2", "v1.34.3", "v1.35.0"]
