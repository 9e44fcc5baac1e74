"""What installing the downloaded packages would do to the things that people have set up around them."""

from itertools import product
from pathlib import PurePosixPath

from agent.checks.writable import check_writable
from agent.packages import files
from agent.packages.edits import NEEDED, REPLACED, Edit
from agent.packages.manager import PARTS, PackageManager
from agent.packages.sources import minor_of
from resources.kubeadm.actions import RELEASED, Preflight
from resources.kubeadm.findings import Finding
from resources.text import some


async def check_packages(action: Preflight, packages: PackageManager) -> list[Finding]:
    host, node = packages.host, action.node
    shipped: set[str] = set()
    edits: set[Edit] = set()
    stuck: set[str] = set()
    keyrings = await packages.keys_to_renew()
    written = {name for name in keyrings if name.startswith("/")}
    for version, part in product(action.versions, PARTS):
        survey = await packages.survey(version, part)
        shipped |= {*survey.files}
        edits |= {*survey.edits}
        for file, held in (await packages.holds_after(version, part)).items():
            stuck |= {f"`{rule}` in {file}" for rule in held.stuck}
            written |= {file} if held.text != files.read(host, file) else set()
        if source := packages.source_to_move(minor_of(version)):
            written.add(source.file)
    diverted = {file: other for file, other in (await packages.diversions()).items() if file in shipped}
    written |= shipped - diverted.keys() - {edit.file for edit in edits if edit.is_config}
    found = check_writable(host, node, {*written, *(str(PurePosixPath(file).parent) for file in written)})
    found += _check_edits(action, edits) + _check_diversions(node, diverted)
    if stuck:
        text = f"The upgrade of {node} passes over {some(stuck)}, and cannot move it to the new version. Correct it."
        found.append(_finding(node, "holds", text))
    for keyring, keys in keyrings.items():
        text = (
            f"The signing key {some(key.fingerprint for key in keys)} in {keyring} on {node} is out of date. The "
            "repository serves a renewal with the same fingerprint, which replaces it when kubeadm is installed."
        )
        found.append(_finding(node, "key", text))
    return found


def _check_edits(action: Preflight, edits: set[Edit]) -> list[Finding]:
    """Nothing is said of a file that is meant to be edited, or of documents that were left out to save room."""
    node, found = action.node, []
    if kept := {e.file for e in edits if e.is_kept and not e.is_config and not e.file.startswith("/usr/share/")}:
        text = (
            f"Someone has changed or removed {some(kept)} on {node}. The upgrade keeps that, so the new package's "
            "copy is not used. An upgrade of the package by hand would undo it; a unit's settings are safe in "
            "/etc/systemd/system/kubelet.service.d."
        )
        found.append(_finding(node, "edits", text))
    if missing := {edit.file for edit in edits if not edit.is_kept and edit.kind == "removed"}:
        found.append(_finding(node, "edits", f"The upgrade needs {some(missing)}, and puts it back on {node}."))
    replaced = {edit.file for edit in edits if not edit.is_kept} - missing
    # Network plugins write over those of kubernetes-cni as a matter of course, so only a build of one's own blocks.
    own = replaced & set(map(action.binary, RELEASED))
    for programs, way in ((own, " To keep builds of your own, start again with release-url."), (replaced - own, "")):
        if programs:
            text = f"A package will replace {some(programs)} on {node}, which no package has put there."
            found.append(_finding(node, "programs", f"{text} A copy goes to {REPLACED}.{way}", blocking=bool(way)))
    return found


def _check_diversions(node: str, diverted: dict[str, str]) -> list[Finding]:
    return [
        _finding(
            node,
            "diversions",
            f"dpkg diverts {file} on {node}, so the new one goes to {other} and yours stays in use. "
            f"Unless that is meant, run: dpkg-divert --remove {file}",
            blocking=file in NEEDED,
        )
        for file, other in sorted(diverted.items())
    ]


def _finding(node: str, about: str, text: str, *, blocking: bool = False) -> Finding:
    return Finding(check="install", subject=f"{node}/{about}", text=text, blocking=blocking)
