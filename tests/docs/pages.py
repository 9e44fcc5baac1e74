"""The manual's pages, and a reader who types their commands."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md")))
}

NOT_TYPED = {
    "./run ": "it is this suite, or the demo, which tests/cli/test_demo.py runs",
    "SLIPWAY_RECORD=missing ./run": "it is this suite",
    "rm tests/histories": "it changes the checkout",
    "SLIPWAY_TEST_CONTAINERD=": "it is this suite",
    "slipway demo": "tests/cli/test_demo.py runs it",
    "slipway worker": "the lab runs it",
    "./run real": "it needs root, and tests/real runs it",
    "./run guest": "it needs root, qemu and most of an hour",
    "python -m benchmarks": "each needs a quiet machine for minutes",
    "docker ": "it needs a container engine",
    "apt-get ": "it changes the machine",
    "pip install": "it changes the machine",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def lines_of(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def typed_lines(page):
    return [line for line in lines_of(page) if not line.startswith(tuple(NOT_TYPED))]


def write_launcher(folder, name="slipway", first=""):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(
        f'#!/bin/sh\n{first}\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -P -m slipway_operator.starter "$@"\n'
    )
    (folder / name).chmod(0o755)


class Reader:
    """Types a page's lines in order, in a lab that is up already. `words` are the reader's own names for things."""

    def __init__(self, lab, page, folder):
        self.lab, self.folder, self.ahead, self.words = lab, folder, typed_lines(page), {}
        self.exports = ""
        write_launcher(folder / "bin", first='case "$1 $2" in "lab up" | "lab down") exit 0 ;; esac')
        for name in ("examples", "deploy"):
            (folder / name).symlink_to(ROOT / name)
        self.env = {"PATH": f"{folder / 'bin'}:{lab.env()['PATH']}", "SLIPWAY_LAB_DIR": str(lab.home.path)}

    def types(self, through, *, exits=0):
        """Every line up to the next that starts with these words. Returns what that one printed."""
        while True:
            line = typed = self.ahead.pop(0)
            for theirs, ours in self.words.items():
                typed = typed.replace(theirs, str(ours))
            script = f'cd "$0"; {self.exports}{typed}'
            result = self.lab.run("bash", "-o", "pipefail", "-ec", script, self.folder, env=self.env)
            self.exports += f"{typed}; " if typed.startswith("export ") else ""
            assert result.exit_code == (exits if line.startswith(through) else 0), f"{typed}\n{result.output}"
            if line.startswith(through):
                return result.output
