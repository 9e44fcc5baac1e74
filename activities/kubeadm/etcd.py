"""etcd's way from one minor to the next. kubeadm moves it, but never checks that it is ready to be moved."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slipway_operator.activities.kubeadm.cluster import Running
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.rules import ETCD_BEFORE, Trait, has
from slipway_operator.core.versions import Version

Route = Sequence[tuple[Version, Version | None]]
"""Each release of Kubernetes that is to come, with the etcd that its kubeadm installs."""


class MinorChange(NamedTuple):
    """A release that takes etcd to another minor."""

    release: Version
    before: Version
    after: Version

    @property
    def skips_a_minor(self) -> bool:
        return self.after.minor - self.before.minor > 1

    @property
    def patch(self) -> Version | None:
        """What every member must be brought to first."""
        least = ETCD_BEFORE.get(self.after[:2])
        return least if least and self.before < least and not self.skips_a_minor else None


def moves(running: Version, path: Route) -> Iterator[MinorChange]:
    """kubeadm leaves alone an etcd that is newer than its own."""
    for release, brought in path:
        if brought and brought > running:
            if brought[:2] != running[:2]:
                yield MinorChange(release, running, brought)
            running = brought


def finding_for(patch: Version) -> str:
    """Whoever accepts this finding goes on to the next minor without that patch."""
    return f"etcd-version/{patch.major}.{patch.minor + 1}"


def version_of(tag: str) -> Version:
    if not re.fullmatch(r"v?\d+\.\d+\.\d+[\w.-]{0,60}", tag, re.ASCII) or not (version := Version.find(tag)):
        raise ValueError(f"{tag!r} is not a tag of etcd's image. Give one such as 3.5.32-0, without the repository")
    return version


def check_tags(tags: list[str]) -> list[str]:
    least = {each[:2]: each for each in ETCD_BEFORE.values()}
    versions = [version_of(tag) for tag in tags]
    for tag, version in zip(tags, versions, strict=True):
        if version[:2] not in least or version < least[version[:2]]:
            known = " or ".join(str(each)[1:] for each in least.values())
            raise ValueError(f"{tag} does not prepare etcd for its next minor. Use {known}, or a later patch")
    if len({version[:2] for version in versions}) < len(tags):
        raise ValueError("give one tag for each minor of etcd")
    return tags


def chosen_tag(default: str, chosen: Iterable[str]) -> str:
    return next((tag for tag in chosen if version_of(tag)[:2] == version_of(default)[:2]), default)


def check_path(running: Version, path: Route, prepared: Collection[Version]) -> list[Finding]:
    """`prepared` has the releases before which the plan patches etcd."""
    found = []
    for move in moves(running, path):
        line = f"{move.after.major}.{move.after.minor}"
        moving = f"{move.release} moves etcd from {move.before} to {line}"
        if move.skips_a_minor:
            text = (
                f"{moving}, but etcd cannot skip a minor. Set etcd.local.imageTag in the ConfigMap "
                "kube-system/kubeadm-config to a release of the next one."
            )
            found.append(Finding(check="etcd-version", subject=line, text=text))
        elif move.patch and move.release not in prepared:
            text = (
                f"{moving}, which is safe only from {move.patch}, and this plan has no stage for that patch. "
                "Cancel it, and start a new upgrade that does not accept this finding."
            )
            found.append(Finding(check="etcd-version", subject=line, text=text, blocking=move.release == path[0][0]))
    for release, brought in path:
        if brought and running <= brought < Version(3, 6, 0) and has(release, Trait.NEEDS_ETCD_3_6):
            text = (
                f"kubeadm {release} gives etcd flags that {brought} does not know. Remove or raise "
                "etcd.local.imageTag in the ConfigMap kube-system/kubeadm-config."
            )
            return [*found, Finding(check="etcd-version", subject="pinned", text=text)]
    return found


def check_members(members: Mapping[str, Running]) -> list[Finding]:
    """`members` are the static pods by node. An external etcd has none, and only the nodes can ask it."""
    found = [
        Finding(
            check="etcd", subject=f"etcd-{node}", text=f"The pod kube-system/etcd-{node} is not ready. Repair it first."
        )
        for node, (_, ready) in members.items()
        if not ready
    ]
    if len(members) == 2:
        text = "etcd has two members, so it loses its quorum while either restarts. Add a third."
        found.append(Finding(check="etcd", subject="quorum", text=text, blocking=False))
    return found
