"""What the new kubeadm's own checks say of this node."""

import re

from agent import kubeadm_files
from agent.work import Work
from resources.kubeadm.actions import Preflight
from resources.kubeadm.findings import Finding
from resources.text import last_lines, some

_ERROR = re.compile(r"\[ERROR ([^\]]+)\]: (.{1,400})")
_WARNING = re.compile(r"\[WARNING ([^\]]+)\]: (.{1,600})")
_LOGGED_WARNING = re.compile(r"^W\d{4} \S+ +\d+ (\w+)\.go:\d+\] (.{1,600})", re.MULTILINE)


async def ask_kubeadm(action: Preflight, work: Work, kubeadm: str) -> list[Finding]:
    """Only for the next minor, since kubeadm refuses a cluster that is further behind."""
    config_file, _ = kubeadm_files.write(action, work.host, work.note_file("kubeadm"))
    found: dict[str, Finding] = {}
    for argv in action.kubeadm_checks(kubeadm, config_file):
        work.tell("kubeadm's own checks")
        code, output = await work.host.execute(argv)
        found |= {each.text: each for each in _warnings(action, output)}
        if code:
            return [_refusal(action, output), *found.values()]
    return list(found.values())


def _refusal(action: Preflight, output: str) -> Finding:
    errors = dict(_ERROR.findall(output))
    said = "; ".join(f"{name}: {text}" for name, text in errors.items()) or " ".join(last_lines(output, 4, 600).split())
    way = f", or add {some(errors)} to slipway.dev/ignore-preflight-errors" if errors else ""
    text = f"kubeadm {action.next_version} would refuse to upgrade {action.node} ({said}). Mend that{way}."
    return Finding(check="kubeadm", subject=action.node, text=text)


def _warnings(action: Preflight, output: str) -> list[Finding]:
    """kubeadm also warns of each error that it was told to ignore."""
    ignored = {name.lower() for name in action.ignored_errors}
    return [
        Finding(
            check="kubeadm",
            subject=f"{action.node}/{name}",
            text=f"kubeadm {action.next_version} warns: {text.strip()}",
            blocking=False,
        )
        for name, text in (*_WARNING.findall(output), *_LOGGED_WARNING.findall(output))
        if not {"all", name.lower()} & ignored
    ]
