"""Which nodes a policy leaves alone because a person has rolled them back."""

from collections.abc import Sequence
from contextlib import suppress

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.models import spec_of
from slipway_operator.activities.kubeadm.rollback import is_rollback
from slipway_operator.activities.kubeadm.rolled_back import RollbackMark
from slipway_operator.activities.maintenance.models import Memory, SeenRollback, Trouble, Work
from slipway_operator.activities.maintenance.situation import Situation
from slipway_operator.activities.maintenance.troubles import ROLLED_BACK, WAITING, due_again, trouble
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import digest, labels_of, name_of
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version


def is_open_rollback(operation: Json) -> bool:
    return is_rollback(operation) and not summary_of(operation).finished


def nodes_rolling_back(operations: Sequence[Json], nodes: Sequence[Json]) -> set[str]:
    selectors = []
    for operation in filter(is_open_rollback, operations):
        with suppress(BadInput):  # One that is invalid rolls nothing back.
            custom = spec_of(operation).custom
            selectors += [group.spec.node_selector for group in custom.workflow] if custom else []
    return {name_of(node) for node in nodes if any(each.matches(labels_of(node)) for each in selectors)}


def noting_rollbacks(at: Situation, memory: Memory) -> Memory:
    """Notes for each new rollback which version the policy named when it happened, and takes in retries."""
    if at.intent is None:
        return memory
    asked = at.intent.spec.kubernetes_version or ""
    known = {each.operation: each for each in memory.rollbacks}
    rollbacks = []
    for operation in sorted({mark.operation for mark in map(RollbackMark.on, at.nodes) if mark}):
        seen = known.get(operation) or SeenRollback(operation=operation, version=memory.named_version or asked)
        if not seen.released and _token(at, operation) in at.controls.retry:
            seen = seen.but(released=True)
            memory = due_again(memory, Work.UPGRADE)
        rollbacks.append(seen)
    obstacles = [each for each in memory.obstacles if each.token not in at.controls.retry]
    return memory.but(rollbacks=rollbacks, named_version=asked, obstacles=obstacles)


def held_by_rollbacks(at: Situation, behind: Sequence[Json], target: Version, plane: ControlPlane) -> list[Trouble]:
    """A patch that the mirror brings out is nobody's word, so a later target counts only if a person named it."""
    known = {each.operation: each for each in at.memory.rollbacks}
    under_way = [name_of(node) for node in behind if name_of(node) in at.rolling_back]
    marked: dict[tuple[str, str], list[str]] = {}
    for node in behind:
        if name_of(node) in under_way or not (mark := RollbackMark.on(node)) or not mark.applies_to(node, plane):
            continue
        seen = known.get(mark.operation)
        is_renamed = seen and seen.version != at.memory.named_version and target > Version.parse(mark.cluster)
        if not (is_renamed or (seen and seen.released)):
            marked.setdefault((mark.operation, mark.version), []).append(name_of(node))
    found = [
        trouble(at, Work.UPGRADE, ROLLED_BACK, f"{some(nodes)} was rolled back to {version}, and stays so.", nodes).but(
            token=_token(at, operation)
        )
        for (operation, version), nodes in sorted(marked.items())
    ]
    if under_way:
        message = f"{some(under_way)} is being rolled back, and is left alone."
        found.append(trouble(at, Work.UPGRADE, WAITING, message, under_way).but(token=""))
    return found


def _token(at: Situation, operation: str) -> str:
    return f"{ROLLED_BACK}@{digest([at.policy.uid, operation], 8)}"
