"""What the nodes told a rollout of their packages and reboots, in words. `reports` hold their records' data."""

from collections.abc import Collection, Mapping

from slipway_operator.activities.rollout.visit.actions import DOUBT, IN_VAIN
from slipway_operator.activities.rollout.visit.models import INSTALLED, PENDING, PackageNote
from slipway_operator.core.model import Json
from slipway_operator.core.text import count, some

TOLD = (PENDING, INSTALLED, DOUBT, IN_VAIN)
"""The keys of a record's data that this module reads."""
_MOST_CAUSES = 3


def packages_in_brief(data: Json) -> str:
    """For one record, whose log names the packages."""
    if note := PackageNote.under(INSTALLED, data):
        text = f"installed {count(note.count, 'package')}"
    elif note := PackageNote.under(PENDING, data):
        text = f"{count(note.count, 'package')} to install"
    else:
        return ""
    return text + (f"; kept back {some(note.kept_back)}" if note.kept_back else "")


def package_remarks(reports: Mapping[str, Json], expected: Collection[str], *, rebooted: bool = True) -> list[str]:
    """`expected` are the nodes that should have their packages by now. `rebooted`: each that needed it has been."""
    pending = notes_under(reports, PENDING)
    installed = {node: note for node, note in notes_under(reports, INSTALLED).items() if note.count}
    lines = [f"Installed {_overall(installed)}."] if installed else []
    if runtimes := {note.runtime for note in installed.values()} - {""}:
        lines.append(f"The new container runtime is {some(runtimes)}.")
    if installed and not rebooted:
        lines.append("Some may need a reboot. To give it to those, run: slipway reboot --if-required")
    owed = (node for node in expected if node not in pending or pending[node].count)
    if left := [node for node in owed if INSTALLED not in reports.get(node, {})]:
        lines.append(f"Not all packages were installed on {some(left)}. Run it again for them.")
    if not lines and pending:
        due = {node: note for node, note in pending.items() if note.count}
        lines.append(f"Still to install: {_overall(due)}." if due else "No package had an update.")
    if kept := {name for note in pending.values() for name in note.kept_back}:
        lines.append(f"Kept back: {some(kept, 10)}. They are held, belong to Kubernetes, or need a removal.")
    return lines


def notes_under(reports: Mapping[str, Json], key: str) -> dict[str, PackageNote]:
    return {node: note for node, data in sorted(reports.items()) if (note := PackageNote.under(key, data))}


def _overall(notes: Mapping[str, PackageNote]) -> str:
    most = max(notes.values(), key=lambda note: note.count)
    differ = any(note.digest != most.digest for note in notes.values())
    return f"{'up to ' if differ else ''}{most} on {count(len(notes), 'node')}"


def reboot_warnings(reports: Mapping[str, Json]) -> list[str]:
    return doubts(reports) + reboots_in_vain(reports)


def doubts(reports: Mapping[str, Json]) -> list[str]:
    return [f"Cannot tell whether a reboot is required on {nodes}: {why}." for nodes, why in _by_cause(reports, DOUBT)]


def reboots_in_vain(reports: Mapping[str, Json]) -> list[str]:
    return [
        f"After a reboot, another is still required on {nodes}: {why}." for nodes, why in _by_cause(reports, IN_VAIN)
    ]


def _by_cause(reports: Mapping[str, Json], key: str) -> list[tuple[str, str]]:
    """The rarer causes share the last line, so that the text stays short and leaves no node uncounted."""
    nodes: dict[str, list[str]] = {}
    for node, report in sorted(reports.items()):
        if why := report.get(key):
            nodes.setdefault(why, []).append(node)
    causes = sorted(nodes, key=lambda why: -len(nodes[why]))
    lines = [(some(nodes[why]), why) for why in causes[:_MOST_CAUSES]]
    rest = [node for why in causes[_MOST_CAUSES:] for node in nodes[why]]
    return lines + ([(some(rest), "the causes differ from node to node")] if rest else [])
