"""How resources and their nodes stand, for `list`, `status` and `watch`."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self

from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.activities.fleet.status import in_a_line, in_a_word
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, facts_of
from slipway_operator.activities.rollout.visit.report import packages_in_brief
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.progress import NodeProgress, State, progress_of
from slipway_operator.core.status import Phase, explanation
from slipway_operator.core.text import count, first_sentence, gist, printable
from slipway_operator.starter.resources import Resource
from slipway_operator.starter.views.text import clock, roughly, table

_URGENCY = (State.FAILED, State.RUNNING, State.PAUSED, State.PREPARED, State.WAITING)
_LONG_AGO = datetime.min.replace(tzinfo=UTC)
_CHECK_TIMES = ("lastCheckTime", "nextCheckTime")
NODE_HEADINGS = ("NODE", "STAGE", "STATE", "STEP", "TIME", "DETAIL")


class NodeRow(NamedTuple):
    """What is shown of a node's progress: small enough to keep thousands."""

    node: str
    stage: str
    state: State
    step: str
    detail: str
    attempt: int
    started: datetime | None
    stopped: datetime | None
    deadline: datetime | None = None
    dry_run: bool = False

    @classmethod
    def of(cls, progress: NodeProgress) -> Self:
        steps = len(progress.titles)
        note = f"waiting for {' '.join(awaited(progress).split())}" if progress.waiting_for else ""
        doing = progress.title + (f": {note}" if note else "") if progress.holding else note
        message = gist(progress.message).removeprefix(f"{progress.node}: ")
        message = message or ", ".join(f"skipped {title}" for title in _skipped(progress))
        soaked = timedelta(seconds=progress.soaked_seconds)
        message = message or (f"seen healthy for {roughly(soaked)}" if soaked else "")
        message = message or printable(packages_in_brief(progress.data))
        halted = progress.log[-1].end if progress.log and progress.state != State.RUNNING else None
        return cls(
            node=progress.node,
            stage=progress.stage,
            state=progress.state,
            step=f"{min(progress.step + 1, steps)}/{steps}",
            detail=message if progress.over or progress.state == State.FAILED else doing,
            attempt=progress.attempt,
            started=progress.started_at,
            stopped=progress.finished_at or halted,
            deadline=progress.deadline,
            dry_run=any(logged.result == "dry run" for logged in progress.log),
        )

    @property
    def shown_state(self) -> str:
        return "dry run" if self.dry_run and self.state == State.DONE else self.state

    def cells(self) -> tuple[str, ...]:
        took = roughly((self.stopped or datetime.now(UTC)) - self.started) if self.started else ""
        return self.node, self.stage, self.shown_state, self.step, took, self.detail

    def json(self) -> Json:
        return {to_camel(name): to_jsonable_python(value) for name, value in self._asdict().items()}


def awaited(progress: NodeProgress) -> str:
    """The deadline goes on the first line, since the others may end in a command to copy."""
    first, newline, rest = progress.waiting_for.partition("\n")
    return first + (f" (gives up at {clock(progress.deadline)})" if progress.deadline else "") + newline + rest


def _skipped(progress: NodeProgress) -> list[str]:
    return [logged.title for logged in progress.log if logged.result == "skipped"]


def most_telling(rows: Iterable[NodeRow], most: int) -> list[NodeRow]:
    """Failed nodes, then those in hand, then the latest to finish; shown in the order in which they began."""
    latest_first = sorted(rows, key=lambda row: (row.started or _LONG_AGO, row.node), reverse=True)
    kept = sorted(latest_first, key=lambda row: _URGENCY.index(row.state) if row.state in _URGENCY else len(_URGENCY))
    return sorted(kept[:most], key=lambda row: (row.started is None, row.started or _LONG_AGO, row.node))


def resource_json(resource: Resource) -> Json:
    ref = resource.ref
    return {
        "apiVersion": ref.kind.api_version,
        "kind": ref.kind.name,
        "name": ref.name,
        "namespace": ref.namespace,
        "created": resource.obj["metadata"]["creationTimestamp"],
        "current": resource.is_current,
        **resource.summary.model_dump(mode="json", exclude={"observed", "settled"}),
        **({key: dig(resource.obj, "status", key) for key in _CHECK_TIMES} if ref.kind == MAINTENANCE_POLICY else {}),
        **({"clusters": clusters_json(resource.obj)} if ref.kind == FLEET_ROLLOUT else {}),
    }


def list_lines(resources: list[Resource]) -> list[str]:
    rows = [["NAMESPACE", "NAME", "PHASE", "DONE", "AGE", "DETAIL"]]
    for resource in resources:
        summary = resource.summary
        detail = first_sentence(news_of(resource))
        done = f"{summary.done}/{summary.total}" if summary.total else ""
        rows.append([resource.ref.namespace, str(resource.ref), _phase(resource), done, _age(resource), detail])
    return table(rows if any(resource.ref.namespace for resource in resources) else [row[1:] for row in rows])


def news_of(resource: Resource) -> str:
    summary = resource.summary
    waiting = f"waiting for {summary.waiting_for}" if summary.waiting_for else ""
    news = summary.message if summary.phase == Phase.FAILED else waiting or summary.message
    return summary.retrying or (news if resource.is_current else "waiting for a worker")


def headline(resource: Resource) -> str:
    return ", ".join([f"{resource.ref}: {_phase(resource)}", *_extent(resource)])


def _phase(resource: Resource) -> str:
    return "Edited" if resource.summary.edited else resource.summary.phase


def _extent(resource: Resource) -> list[str]:
    """A summary's `done` and `total` count a node once in each stage, and other things for other kinds."""
    summary = resource.summary
    if not summary.total:
        return []
    if progress_of(resource.obj):
        return [f"{summary.done} of {count(summary.total, 'step')}"]
    if summary.nodes and summary.phase == Phase.SUCCEEDED:
        return [f"{count(summary.nodes, 'node')} in {count(summary.stages, 'stage')}"]
    stage = [f"stage {summary.stage} of {summary.stages}"] if summary.stage and summary.stages > 1 else []
    if resource.ref.kind == FLEET_ROLLOUT:
        return [*stage, f"{summary.done} of {count(summary.total, 'cluster')} done"]
    going = summary.seconds_left and summary.phase == Phase.RUNNING and not (summary.questions or summary.retrying)
    left = [f"about {roughly(_rounded(summary.seconds_left))} left"] if going else []
    if summary.nodes == summary.total:
        return [*stage, f"{summary.done} of {count(summary.nodes, 'node')} done", *left]
    if summary.stage_nodes == 1:
        return [*stage, *left]
    if summary.stage_nodes:
        return [*stage, f"{summary.stage_done} of its {summary.stage_nodes} nodes done", *left]
    return [*stage, f"{summary.done * 100 // summary.total}% done"]


def _rounded(seconds: int) -> timedelta:
    return timedelta(minutes=round(seconds / 60)) if seconds > 120 else timedelta(seconds=seconds)


def unheard(resource: Resource) -> str:
    what = "the latest change to " if resource.summary.workflow_id else ""
    return f"No worker has picked up {what}{resource.ref} yet. If that lasts, run: slipway doctor"


def status_lines(resource: Resource, rows: list[NodeRow], most: int) -> list[str]:
    lines = [headline(resource), *(f"  {line}" for line in explanation(resource.summary))]
    lines += [] if resource.is_current else [f"  {unheard(resource)}"]
    facts = [
        ("Age:", _age(resource)),
        ("Namespace:", resource.ref.namespace),
        ("Workflow:", resource.summary.workflow_id),
    ]
    if resource.ref.kind == MAINTENANCE_POLICY:
        facts[:0] = [(f"{name}:", fact) for name, fact in facts_of(resource.obj).items()]
    lines += ["", *table([fact for fact in facts if fact[1]])]
    if resource.ref.kind == FLEET_ROLLOUT and (clusters := cluster_lines(resource.obj)):
        lines += ["", *clusters]
    if rows:
        lines += ["", *table([NODE_HEADINGS, *(row.cells() for row in most_telling(rows, most))])]
    if len(rows) > most:
        lines.append(f"{count(len(rows) - most, 'more row')}; --all shows them.")
    return lines


def _age(resource: Resource) -> str:
    return roughly(datetime.now(UTC) - datetime.fromisoformat(resource.obj["metadata"]["creationTimestamp"]))


def clusters_json(fleet: Json) -> list[Json]:
    return [cluster.model_dump(mode="json") for cluster in Promotion.of(fleet).status.clusters]


def cluster_lines(fleet: Json) -> list[str]:
    rows = [
        (
            each.name,
            each.stage,
            in_a_word(each),
            each.resource,
            f"{each.done}/{each.total}" * bool(each.total),
            in_a_line(each),
        )
        for each in Promotion.of(fleet).status.clusters
    ]
    return table([("CLUSTER", "STAGE", "STATE", "RESOURCE", "DONE", "DETAIL"), *rows]) if rows else []
