"""A command never repeats unasked, wherever the agent dies. The machine is one of the lab's."""

import asyncio
from pathlib import Path

import pytest

from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.journal import JOURNALS, DamagedJournal, Entry, Journal
from slipway_operator.agent.work import ActionFailed, Work

COMMAND = ["/usr/bin/kubeadm", "upgrade", "node"]


class Killed(BaseException):
    pass


@pytest.fixture
def lab(make_lab):
    return make_lab(workers=1)


def host_of(lab, die_at=None):
    """Dies just before or just after its nth call to the machine."""
    moments = iter(range(1000))

    async def execute(argv):
        if next(moments) == die_at:
            raise Killed
        done = lab.execute("worker-1", *argv)
        if next(moments) == die_at:
            raise Killed
        return Finished(done.exit_code, done.stdout)

    return Host(lab.root("worker-1"), execute)


def run(host, step="step", attempt=1, **options):
    return asyncio.run(Work(host, step, attempt).run("join", COMMAND, **options))


@pytest.mark.parametrize("fails", [False, True])
def test_a_death_at_any_moment_leaves_one_run(lab, fails):
    for moment in range(6):
        step = f"step-{moment}"
        if fails:
            lab.fault("fail", "worker-1", "upgrade node", exit_code=7)
        with pytest.raises(Killed):
            run(host_of(lab, moment), step)
        if fails:
            with pytest.raises(ActionFailed, match="exited with code 7"):
                run(host_of(lab), step)
        else:
            assert "kubelet configuration" in run(host_of(lab), step)
            run(host_of(lab), step, attempt=2)
        assert len(lab.ledger("upgrade node")) == moment + 1


def test_an_outcome_lost_in_a_reboot_is_asked_of_the_node_or_of_a_person(lab):
    host = host_of(lab)
    for step in ("checked", "unchecked"):
        Journal(host, step).append(
            Entry(event="intent", command="join", attempt=1, argv=COMMAND, unit=step, boot_id="old")
        )

    async def yes():
        return True

    run(host, "checked", took_effect=yes)
    with pytest.raises(ActionFailed, match="outcome is unknown"):
        run(host, "unchecked")
    assert lab.ledger("upgrade node") == []
    run(host, "unchecked", attempt=2)
    assert len(lab.ledger("upgrade node")) == 1


def test_a_torn_last_line_is_dropped_but_other_damage_stops_the_step(tmp_path):
    host = Host(tmp_path, None)
    journal, entry = (
        Journal(host, "s"),
        Entry(event="intent", command="c", attempt=1, argv=["x"], unit="u", boot_id="b"),
    )
    journal.append(entry)
    file = host.path(f"{JOURNALS}/s.jsonl")
    file.write_bytes(file.read_bytes() + b'{"event": "res')
    assert journal.entries() == [entry]
    journal.append(entry)
    assert journal.entries() == [entry, entry]
    file.write_bytes(b"garbage\n" + file.read_bytes())
    with pytest.raises(DamagedJournal):
        journal.entries()


def test_a_link_on_the_host_resolves_under_the_hosts_root(tmp_path):
    (tmp_path / "var").mkdir()
    (tmp_path / "var/lib").symlink_to("/data/../../big")
    assert Host(tmp_path, None).path("/var/lib/slipway") == tmp_path / Path("big/slipway")
