"""Two of the agent's judgements that the lab's machines cannot provoke."""

import itertools
import os
import uuid

from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.agent import kubelet
from slipway_operator.agent.actions.backup import back_up
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.journal import JOURNALS
from slipway_operator.agent.work import Work


async def test_a_crash_loop_is_given_up_on_before_the_deadline(tmp_path):
    restarts = itertools.count(7)

    async def systemd(_):
        return Finished(0, f"ActiveState=activating\nNRestarts={next(restarts)}\n")

    assert not await kubelet.comes_up(Host(tmp_path, systemd), patience=3600)
    assert next(restarts) == 11


async def test_a_backup_asked_for_again_after_later_commands_means_a_restore(tmp_path):
    host, owner, action = Host(tmp_path, None), uuid.uuid4(), BackUp(version="v1.34.3", etcd=True)
    host.write("/etc/kubernetes/pki/ca.key", b"key")
    taken = await back_up(action, Work(host, f"{owner}-backup-1", 1))
    assert await back_up(action, Work(host, f"{owner}-backup-1", 1)) == taken

    journal = f"{JOURNALS}/{owner}-apply-3.jsonl"
    host.write(journal, b"")
    later = host.path(f"{taken['backup']}/SHA256SUMS").stat().st_mtime + 1
    os.utime(host.path(journal), (later, later))
    assert await back_up(action, Work(host, f"{owner}-backup-1", 1)) == {"restored": True}
