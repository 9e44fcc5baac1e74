"""What stands in the way of a trial, and the point from which a control plane can no longer go back.

A trial changes only the three manifests. The commit is the ordinary upgrade, which overwrites them.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from slipway_operator.activities.kubeadm import removals
from slipway_operator.activities.kubeadm.cluster import ControlPlane, Images
from slipway_operator.activities.kubeadm.removals import FLAG, GATE, Setting
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, labels_of, name_of
from slipway_operator.core.text import some
from slipway_operator.core.trial import COMPONENTS, EMULATION, emulated
from slipway_operator.core.versions import Version

COMMITTING = "slipway.dev/committing"
"""On a Node, from just before kubeadm ends its trial until its pods show that. A kubeadm that fails puts them back."""


def why_committed(plane: ControlPlane, nodes: Iterable[Json], old: Version) -> str:
    """Why no release of that minor may read this cluster's data any more. Empty if one may."""
    if ahead := [node for node, pods in plane.pods.items() if any(each[:2] > old[:2] for each, _ in pods.values())]:
        return f"{max(plane.versions())} runs without emulation on {some(ahead)}"
    if plane.configured and plane.configured[:2] > old[:2]:
        return f"kubeadm has applied {plane.configured}"
    for node in nodes:
        if (version := Version.find(annotations_of(node).get(COMMITTING, ""))) and version[:2] > old[:2]:
            return f"kubeadm has begun to commit {version} on {name_of(node)}"
    return ""


def refuse_if_committed(plane: ControlPlane, nodes: Iterable[Json], old: Version) -> None:
    if why := why_committed(plane, nodes, old):
        raise BadInput(
            f"The control plane cannot go back to {old}, because the upgrade is committed: {why}. It may have stored "
            f"objects that {old.minor_text} cannot read.\n"
            "Finish the upgrade. Or restore etcd from a backup, "
            "which loses every write since: see docs/reference/recovery.md."
        )


def settings_of(pods: Iterable[Json]) -> Iterator[Setting]:
    """Those of the mirror pods, without the flag that a trial has added."""
    for pod in pods:
        container = pod["spec"]["containers"][0]
        words = [*container.get("command", ()), *container.get("args", ())]
        place = f"the manifest on {pod['spec'].get('nodeName')}"
        found = removals.in_words(labels_of(pod)["component"], place, words)
        yield from (each for each in found if not (emulated(pod) and f"--{each.name}" == EMULATION))


def gates_in(metric_lines: Iterable[str]) -> set[str]:
    """An API server reports each feature gate that its release has, or that which it emulates."""
    return {name for line in metric_lines for name in re.findall(r'\bname="(\w+)"', line)}


def refuse_settings(
    release: Version, running: Sequence[Setting], configured: Sequence[Setting], known_gates: Collection[str]
) -> None:
    """`running` are the pods' settings, which a trial keeps. `configured` are kubeadm's, for a reconfiguration."""
    ours = [each for each in (*running, *configured) if each.component in COMPONENTS]
    old = release.minor_before.minor_text
    if places := {each.place for each in ours if (each.kind, f"--{each.name}") == (FLAG, EMULATION)}:
        raise BadInput(f"reversible: a trial sets {EMULATION}, and so does {some(places)}. Remove that one first.")
    known = {*known_gates, *(each.name for each in running)}
    for each in ours:
        if known_gates and each.kind == GATE and each.name not in known and ":" not in each.name:
            raise BadInput(
                f"reversible: {old} has no feature gate {each.name}, so {each.component} cannot have it while it "
                f"emulates {old}. Take it out of {each.place}, and set it after the commit."
            )
    if refused := {each for each in running if removals.is_refused([release], Images(), each)}:
        names = some({f"{each.component}'s {each.kind} {each.name}" for each in refused})
        raise BadInput(
            f"reversible: a trial keeps the flags that run now, and {release} does not start with {names}. "
            "Remove that first, with: slipway reconfigure"
        )
