"""Replacing files and putting them back, with the agent dying at every step of the way."""

import itertools
import os
import subprocess
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import pytest

from slipway_operator.activities.kubeadm.actions import Rehearse
from slipway_operator.agent import containers, kubelet
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.probation import Probation, until_clear
from slipway_operator.agent.reconfiguration.restarts import ControlPlane, StaticPod
from slipway_operator.agent.replacement import Restart, is_unsettled, keep, replace
from slipway_operator.agent.work import Work, unfinished_task

FILES = ("/etc/kubernetes/manifests/etcd.yaml", "/etc/kubernetes/pki/a.key", "/etc/kubernetes/manifests/api.yaml")
UNIT = "/etc/systemd/system/multi-user.target.wants/slipway-put-back.service"
POD = b"{metadata: {name: pod}, spec: {containers: [{livenessProbe: {httpGet: {port: 1}}}]}}"
PATIENCE = timedelta(seconds=5)


class Died(BaseException):
    pass


@dataclass
class Component(Restart):
    name: str
    files: dict
    host: Host
    starts: bool = True

    async def await_new(self):
        assert all(self.host.read(file) == content for file, content in self.files.items())
        return "" if self.starts else "it crashed"

    async def await_old(self):
        assert contents(self.host) == {b"old"}
        return ""

    async def last_log_lines(self):
        return "its last words"


def contents(host):
    return {host.read(file) for file in FILES}


class Node:
    """Its agent dies before the write or the command of that number."""

    def __init__(self, root, *, starts=True, dies_at=-1):
        steps = itertools.count()
        self.timer = None

        def step():
            if self.is_mortal and next(steps) == dies_at:
                raise Died

        async def execute(argv):
            step()
            self.timer = argv[-1] if argv[0] == "systemd-run" else None
            return Finished(0, "")

        class Mortal(Host):
            def write(self, *arguments):
                step()
                super().write(*arguments)

        self.is_mortal = False
        self.host = Mortal(root, execute)
        self.work = Work(self.host, f"{uuid.uuid4()}-apply", 1)
        for file in FILES:
            self.host.write(file, b"old", 0o640)
        keep(self.work, FILES)
        self.restarts = [
            Component("etcd", {FILES[0]: b"new"}, self.host),
            Component("api", dict.fromkeys(FILES[1:], b"new"), self.host, starts),
        ]
        self.is_mortal = True

    async def replace(self):
        return await replace(self.work, Rehearse(), self.restarts, PATIENCE)

    def boot(self):
        """Runs what the unit runs, with every path moved under the scratch root."""
        if self.host.path(UNIT).exists():
            script = self.host.read(self.host.read(UNIT).decode().split()[-1]) or b""
            subprocess.run(["sh"], input=script.decode().replace(" /", f" {self.host.root}/"), text=True, check=True)


@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("starts", [True, False])
async def test_wherever_the_agent_dies_all_files_end_new_or_all_old(tmp_path, monkeypatch, starts, reboots):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Thousands of them would take most of the time.
    for number in itertools.count():
        node = Node(tmp_path / str(number), starts=starts, dies_at=number)
        host = node.host
        try:
            await node.replace()
            break
        except Died:
            is_proved = starts and node.work.recall("ended-1") is not None
        if contents(host) != {b"old"} and not is_proved:
            assert unfinished_task(host, node.work.owner_uid) and is_unsettled(node.work)
        if reboots:
            node.boot()
            assert is_proved or contents(host) == {b"old"}
        answers = {await node.replace(), await node.replace()}
        assert answers == {None if starts else ("it crashed", "its last words", "")}
        assert contents(host) == {b"new" if starts else b"old"}
        assert {host.path(file).stat().st_mode & 0o777 for file in FILES} == {0o640}
        assert sorted(each.name for each in host.path(FILES[0]).parent.iterdir()) == ["api.yaml", "etcd.yaml"]
        assert [each for each in host.path("/etc/systemd").rglob("*") if not each.is_dir()] == []
        assert not (node.timer or unfinished_task(host, node.work.owner_uid) or is_unsettled(node.work))
    assert number > 15


async def test_systemd_puts_back_only_what_nobody_has_written_since(tmp_path):
    node = Node(tmp_path)

    async def die():
        raise Died

    node.restarts[1].await_new = die
    with pytest.raises(Died):
        await node.replace()
    assert node.host.read(node.timer)
    node.host.write(FILES[0], b"upgraded by hand")
    node.boot()
    assert [node.host.read(file) for file in FILES] == [b"upgraded by hand", b"old", b"old"]
    assert not node.host.path(UNIT).exists()


async def test_files_that_the_timer_took_back_do_not_pass_for_a_success(tmp_path):
    node = Node(tmp_path)

    async def overtaken():
        node.boot()
        return ""

    node.restarts[1].await_new = overtaken
    assert "something else wrote" in (await node.replace()).why


async def test_a_component_that_answers_and_then_dies_has_not_come_up():
    answers = itertools.chain(["", ""], itertools.repeat("dead"))

    async def obstacle():
        return next(answers)

    assert await until_clear(obstacle, timedelta(0), Probation(3600)) == "dead"


async def test_only_a_container_of_another_pod_counts_and_a_crash_loop_is_given_up_on(tmp_path, monkeypatch):
    host = Host(tmp_path, None)
    host.write(kubelet.CONFIG, b"podLogsDir: /logs")
    host.write(FILES[0], POD)

    def start(uid, number, node="n"):
        file = f"/logs/kube-system_etcd-{node}_{uid}/etcd/{number}.log"
        host.write(file, f"2026-01-01T00:00:00Z stderr F {uid} {number}\n".encode())
        os.utime(host.path(file), ns=(time.time_ns(),) * 2)

    numbers = itertools.count(1)

    async def answers_and_crashes(_):
        start("new", next(numbers))
        return ""

    monkeypatch.setattr(containers, "ailment", answers_and_crashes)
    start("old", 0)
    start("other", 0, node="backup-n")
    etcd = StaticPod("etcd", {}, Work(host, "step", 1), "n", timedelta(0), "old", "kubectl")
    assert "started no new container" in await etcd.await_new()
    start("new", 0)
    etcd.patience = timedelta(hours=1)
    assert "crashed 3 times" in await etcd.await_new()
    assert await etcd.last_log_lines() == "new 2"


async def test_a_component_that_is_well_by_itself_does_not_pass_while_it_locks_another_out(tmp_path, monkeypatch):
    async def refuses(_):
        return "it answers 500"

    monkeypatch.setattr(containers, "ailment", refuses)
    host = Host(tmp_path, None)
    host.write(FILES[2], POD)
    assert await ControlPlane(host, "n", ["api"], timedelta(0)).await_new() == "api no longer serves (it answers 500)"
    assert await ControlPlane(host, "n", [], timedelta(0)).await_new() == ""


@pytest.mark.parametrize(("renewed", "is_steady"), [("00:00:02", False), ("00:00:12", True)])
async def test_an_elected_component_passes_only_under_a_steady_leader(tmp_path, monkeypatch, renewed, is_steady):
    async def kubectl(_):
        return Finished(0, f"2026-01-01T00:00:00.000000Z 2026-01-01T{renewed}.000000Z")

    async def comes_up(*_, probation, **__):
        assert probation > 15
        return ""

    host = Host(tmp_path, kubectl)
    host.write(FILES[2], POD.replace(b"liveness", b"command: [api, --leader-elect=true, --kubeconfig=/k], liveness"))
    monkeypatch.setattr(StaticPod, "_comes_up", comes_up)
    monkeypatch.setattr("slipway_operator.agent.reconfiguration.restarts._FOR_A_STEADY_LEAD", timedelta(0))
    why = await StaticPod("api", {}, Work(host, "step", 1), "n", PATIENCE, "old", "kubectl").await_new()
    assert (not why) == is_steady


@pytest.mark.parametrize(
    ("before", "after", "stale"),
    [
        ({}, {"cpuManagerPolicy": "static"}, ["cpu_manager_state"]),
        ({}, {"kubeReserved": {"cpu": "1"}}, []),
        ({"cpuManagerPolicy": "static"}, {"cpuManagerPolicy": "static", "kubeReserved": {"memory": "1Gi"}}, []),
        (
            {"cpuManagerPolicy": "static"},
            {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"},
            ["cpu_manager_state"],
        ),
        ({"memoryManagerPolicy": "Static"}, {}, ["memory_manager_state"]),
    ],
)
def test_a_checkpoint_goes_only_when_the_kubelet_would_refuse_it(before, after, stale):
    assert [file.rpartition("/")[2] for file in kubelet.stale_checkpoints(before, after)] == stale


def test_a_kept_kubelet_goes_back_without_a_checkpoint_that_it_would_refuse(tmp_path):
    host = Host(tmp_path, None)
    host.write(kubelet.CONFIG, b"maxPods: 1")
    kept = kubelet.Kept(host, "/usr/bin", "v1.33.5")
    kept.save("an upgrade")
    host.write(kubelet.CONFIG, b"cpuManagerPolicy: static")
    for manager in ("cpu", "memory"):
        host.write(f"/var/lib/kubelet/{manager}_manager_state", b"{}")
    kept.put_back()
    assert [each.name for each in host.path("/var/lib/kubelet").glob("*_state")] == ["memory_manager_state"]
