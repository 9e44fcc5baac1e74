"""`slipway list --fleet`: one row for each cluster, with whatever is stuck first."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from pydantic import ValidationError

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet import tokens
from slipway_operator.activities.fleet.members import list_members, reach, why_unreachable
from slipway_operator.activities.fleet.models import Member
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, memory_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Model
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import is_true, labels_of
from slipway_operator.core.status import ROUTINE, Phase
from slipway_operator.core.text import first_sentence
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.resources import Resource, everything
from slipway_operator.starter.views.status import news_of
from slipway_operator.starter.views.text import table
from slipway_operator.worker.enrolment import MEMBER_APIS
from slipway_operator.worker.registry import served_by
from slipway_operator.worker.task_queue import cluster_id

HUB = "(hub)"
_FIRST_ANSWER, _ALL_ANSWERS = 5, 60
"""Seconds. A member that has answered once is only large or far away, and gets longer."""
_SOON = timedelta(days=7)


class State(StrEnum):
    """In the order of the rows."""

    FAILED = "Failed"
    UNREACHABLE = "Unreachable"
    BLOCKED = "Blocked"
    WAITING = "Waiting"
    WORKING = "Working"
    IDLE = "Idle"


class Item(Model):
    state: State
    text: str


class ClusterRow(Model):
    name: str
    state: State
    versions: list[str] = []
    nodes: int | None = None
    ready_nodes: int | None = None
    certificate_expiry: datetime | None = None
    pending_reboots: int | None = None
    """None, here and above, when no MaintenancePolicy has checked."""
    work: list[Item] = []

    def cells(self, now: datetime) -> tuple[str, ...]:
        expiry = self.certificate_expiry
        return (
            self.name,
            ",".join(self.versions) or "?",
            f"{self.ready_nodes}/{self.nodes}" if self.nodes is not None else "?",
            f"{expiry:%Y-%m-%d} ({(expiry - now).days}d)" if expiry else "?",
            "?" if self.pending_reboots is None else str(self.pending_reboots),
            self.state,
            "".join(each.text for each in self.work[:1]) + f" (and {len(self.work) - 1} more)" * (len(self.work) > 1),
        )


async def fleet_rows(hub: Context) -> list[ClusterRow]:
    members, home = await asyncio.gather(list_members(hub), cluster_id(hub.kube))
    if not members:
        raise BadInput("This cluster has no members. Use the hub's context, or add one with: slipway fleet add")
    name = next((member.name for member in members if member.cluster == home), HUB)
    others = (_member_row(hub, member) for member in members if member.name != name)
    rows = await asyncio.gather(_row(name, hub, is_hub=True), *others)
    return sorted(rows, key=lambda row: (_rank(row), row.name))


def fleet_lines(rows: Sequence[ClusterRow]) -> list[str]:
    now = datetime.now(UTC)
    headings = ("CLUSTER", "VERSION", "READY", "CERTIFICATES", "REBOOTS", "STATE", "WORK")
    lines = table([headings, *(row.cells(now) for row in rows)])
    if any(row.nodes is not None and None in (row.certificate_expiry, row.pending_reboots) for row in rows):
        lines += ["", "A MaintenancePolicy with renewCertificatesWithin and reboot: IfRequired fills in each ?."]
    return lines


def _rank(each: ClusterRow | Item) -> int:
    return [*State].index(each.state)


async def _member_row(hub: Context, member: Member) -> ClusterRow:
    try:
        there = await reach(hub, member)
        async with asyncio.timeout(_FIRST_ANSWER) as patience:
            await there.kube.request("GET", "/version")
            patience.reschedule(asyncio.get_running_loop().time() + _ALL_ANSWERS)
            return await _row(member.name, there, trouble=tokens.trouble_with(member, datetime.now(UTC)))
    except (KubeError, BadInput, NotYet, TimeoutError, ValidationError) as error:
        cause = Item(state=State.UNREACHABLE, text=why_unreachable(member, error))
        return ClusterRow(name=member.name, state=cause.state, work=[cause])


async def _row(name: str, cluster: Context, *, is_hub: bool = False, trouble: str = "") -> ClusterRow:
    async def read_nodes() -> list[tuple[bool, object]]:
        return [(is_true(node, "Ready"), kubelet_version(node)) async for node in cluster.kube.each(NODE)]

    nodes, resources = await asyncio.gather(
        read_nodes(), everything(cluster, None, None if is_hub else served_by(MEMBER_APIS))
    )
    memories = [memory_of(each.obj) for each in resources if each.ref.kind == MAINTENANCE_POLICY]
    expiry = min(
        (each.certificates.expiry for each in memories if each.certificates and each.certificates.expiry), default=None
    )
    reboots = [len(each.reboots.required) + each.reboots.more for each in memories if each.reboots]
    work = [item for each in resources for item in _items(each)]
    work += [Item(state=State.BLOCKED, text=trouble)] if trouble else []
    if expiry and expiry - datetime.now(UTC) < _SOON:
        work.append(Item(state=State.BLOCKED, text=f"a certificate expires on {expiry:%Y-%m-%d}"))
    work.sort(key=_rank)
    return ClusterRow(
        name=name,
        state=work[0].state if work else State.IDLE,
        versions=sorted({str(version) for _, version in nodes if version}),
        nodes=len(nodes),
        ready_nodes=sum(ready for ready, _ in nodes),
        certificate_expiry=expiry,
        pending_reboots=sum(reboots) if reboots else None,
        work=work,
    )


def _items(resource: Resource) -> Iterator[Item]:
    """None for what has ended or is up to date, or for a policy's routine check that goes well."""
    summary = resource.summary
    is_over = summary.finished or resource.has_no_workflow or resource.is_at_rest or summary.phase == Phase.SUCCEEDED
    if is_over and resource.is_current:
        return
    if summary.phase == Phase.FAILED or any(each.answer == "retry" for each in summary.questions):
        state = State.FAILED
    elif summary.blocked or summary.retrying or not resource.is_current:
        state = State.BLOCKED
    elif summary.questions or summary.phase in (Phase.PENDING, Phase.PAUSED, Phase.CANCELLED):
        state = State.WAITING
    else:
        state = State.WORKING
    if state != State.WORKING or ROUTINE not in labels_of(resource.obj):
        yield Item(state=state, text=f"{resource.ref}: {first_sentence(news_of(resource))}")
