"""What a release wrote or offered stays as it is. SHA256SUMS gains lines at each release, and never loses one."""

import hashlib
import re
import subprocess
from pathlib import Path

import pytest

from slipway_operator.lab.processes import SLIPWAY, environment
from tests.released.surface import parse, surface
from tests.support.histories import write_histories

HERE = Path(__file__).parent
SUMS = {name: checksum for checksum, name in map(str.split, (HERE / "SHA256SUMS").read_text().splitlines())}
NOT_PROMISED = ("activities ", "activity ", "workflow ", "signal ")
"""Running workflows are migrated, so what they call is no promise."""
IN_A_CHECKOUT_ONLY = re.compile(r"(flags of )?slipway[ /](guest|real)\b")
"""These labs have left the command for `./run`."""


def test_no_released_file_has_changed_or_gone():
    present = [name for name in SUMS if (HERE.parent / name).exists()]
    assert {name: hashlib.sha256((HERE.parent / name).read_bytes()).hexdigest() for name in present} == SUMS


@pytest.mark.parametrize("existing", ["up.json", "up.MaintainNode.json"])
def test_the_recorder_refuses_to_replace_a_history(tmp_path, existing):
    (tmp_path / existing).write_text("released")
    with pytest.raises(FileExistsError, match=f"{existing} is recorded already"):
        write_histories(None, "operation/-/up/1", tmp_path, "up")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["released"]


def test_replay_says_of_each_released_history_that_it_will_be_migrated():
    done = subprocess.run([*SLIPWAY, "replay", HERE / "histories"], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    migrated = [line.split()[1] for line in done.stdout.splitlines() if "it will be migrated" in line]
    assert sorted(migrated) == sorted(str(HERE.parent / name) for name in SUMS if "/histories/" in name)


def test_every_stored_sample_and_surface_has_a_checksum():
    files = [*(HERE / "stored").rglob("*.json"), *HERE.glob("surface*.txt")]
    assert {str(file.relative_to(HERE.parent)) for file in files} <= SUMS.keys()


def test_no_released_name_has_gone():
    today = surface()
    keys = today["annotations and labels"]
    keys |= {key.partition("/")[0] + "/" for key in keys}  # A release also listed the prefixes that it built keys from.
    gone = [
        f"{heading}: {name}"
        for file in HERE.glob("surface*.txt")
        for heading, names in parse(file.read_text()).items()
        for name in sorted(names - today[heading])
        if not (heading.startswith(NOT_PROMISED) or IN_A_CHECKOUT_ONLY.match(heading) or IN_A_CHECKOUT_ONLY.match(name))
    ]
    assert not gone, "\n".join(gone)
