"""What released agents wrote on the two real guests must open in every later version. Add to it; never change it."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from slipway_operator.activities.rollout.visit.actions import BOOT_ID, Reboot
from slipway_operator.agent import journal
from slipway_operator.agent.actions.reboot import reboot
from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.journal import Journal
from slipway_operator.agent.work import Work

RELEASED = Path(__file__).with_name("journals")
FILES = sorted(RELEASED.glob("*/journal/*.jsonl"))


def host_with(node, root):
    """It can run nothing, so a command that is repeated fails the test."""
    host = Host(root, execute=None)
    shutil.copytree(RELEASED / node, host.path(STATE))
    host.write("/proc/sys/kernel/random/boot_id", b"a-later-boot")
    return host


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parts[-3]}-{file.stem[:4]}{file.stem[-2:]}")
async def test_a_journal_opens_whole_and_what_it_shows_as_done_does_not_run_again(file, tmp_path):
    host, lines = host_with(file.parts[-3], tmp_path), [json.loads(line) for line in file.read_text().splitlines()]
    assert [json.loads(entry.model_dump_json()) for entry in Journal(host, file.stem).entries()] == lines
    for command, line in {line["command"]: line for line in lines}.items():
        work = Work(host, file.stem, line["attempt"] + 1)
        if line["argv"] == ["systemctl", "reboot"]:
            assert await reboot(Reboot(patience=timedelta()), work) == {BOOT_ID: "a-later-boot"}
        else:
            await work.run(command, line["argv"])


@pytest.mark.parametrize(("node", "resources"), [("control-plane", 2), ("worker", 3)])
def test_an_itinerary_lists_every_journaled_command(node, resources, tmp_path):
    found = journal.read(host_with(node, tmp_path))
    journaled = {json.loads(line)["unit"] for file in FILES if node in file.parts[-3:] for line in file.open()}
    assert {each["unit"] for work in found for step in work["steps"] for each in step["commands"]} == journaled
    assert [work["remaining"] for work in found] == [[]] * resources
