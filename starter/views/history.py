"""What has happened to a resource: each node's steps, people's decisions and Events. `logs` and `report` tell it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from textwrap import indent

from slipway_operator.core.decisions import LoggedDecision, decisions_of
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import EVENT
from slipway_operator.core.model import Model
from slipway_operator.core.progress import NodeProgress, State
from slipway_operator.starter.targets import Target
from slipway_operator.starter.views.printing import clock, roughly
from slipway_operator.starter.views.status_view import awaited


class Entry(Model):
    """A step on a node, or, without a node, an Event."""

    start: datetime
    end: datetime | None = None
    node: str = ""
    stage: str = ""
    title: str
    attempt: int = 1
    result: str
    exit_code: int | None = None
    output: str = ""
    cause: str = ""

    @property
    def verdict(self) -> str:
        remarks = [f"exit code {self.exit_code}"] if self.exit_code else []
        remarks += [f"attempt {self.attempt}"] if self.attempt > 1 else []
        remarks += [roughly(self.end - self.start)] if self.end else []
        return self.result + (f" ({', '.join(remarks)})" if remarks else "")

    @property
    def detail(self) -> str:
        """A cause usually quotes the end of the output."""
        output = self.output.strip("\n")
        unquoted = [line for line in self.cause.splitlines() if line.strip() not in output]
        return "\n".join([*unquoted, output]).rstrip()

    def text(self) -> str:
        place = f"{self.node}  {self.stage}  " if self.node else ""
        return f"{clock(self.start)}  {place}{self.title}: {self.verdict}\n{indent(self.detail, '    ')}".rstrip()


@dataclass
class History:
    steps: list[Entry] = field(default_factory=list)
    """In the order in which they began."""
    decisions: list[LoggedDecision] = field(default_factory=list)
    evicted: dict[str, list[str]] = field(default_factory=dict)

    def lines(self) -> list[str]:
        timed = [(step.start, step.text()) for step in self.steps]
        failures = [step.end for step in self.steps if step.result == "failed" and step.end]
        for each in self.decisions:
            # Kubernetes cuts a write's time to the second, which could put an answer before its failure.
            moment = max([each.at, *(end for end in failures if end.replace(microsecond=0) == each.at)])
            timed.append((moment, f"{clock(each.at)}  {each.text}" + (f", by {each.by}" if each.by else "")))
        lines = [text for _, text in sorted(timed, key=lambda pair: pair[0])]
        return lines + [f"Evicted from {node}: {', '.join(pods)}" for node, pods in self.evicted.items()]


async def history_of(target: Target, nodes: Sequence[str] = ()) -> History:
    history, begun = History(decisions=[] if nodes else decisions_of(target.obj)), set()
    async for progress in target.records():
        begun.add(progress.node)
        if not nodes or progress.node in nodes:
            history.steps += _steps(progress)
            if progress.evicted:
                history.evicted.setdefault(progress.node, []).extend(progress.evicted)
    if unknown := set(nodes) - begun:
        raise BadInput(f"--node: {target.ref} has not worked on {min(unknown)}.{did_you_mean(min(unknown), begun)}")
    history.steps.sort(key=lambda entry: entry.start)
    return history


def _steps(progress: NodeProgress) -> Iterator[Entry]:
    place = {"node": progress.node, "stage": progress.stage}
    attempt = 1  # Of the step; the record counts those of the whole node.
    for logged in progress.log:
        # An older record has only the node's message to say why a step failed.
        stands = progress.state == State.FAILED and logged is progress.log[-1]
        cause = logged.message or (progress.message if stands else "")
        tries = 1 if logged.result == "skipped" else attempt
        told = {"cause": cause, "output": logged.output or cause, "attempt": tries}
        yield Entry.model_validate(dict(logged) | place | told)
        attempt = {"failed": attempt + 1, "stopped": attempt}.get(logged.result, 1)
    if progress.state == State.RUNNING and progress.since:
        waiting = f"Waiting for {awaited(progress)}" if progress.waiting_for else ""
        now = {"title": progress.title, "attempt": attempt, "result": "running", "output": waiting}
        yield Entry.model_validate(place | now | {"start": progress.since})


async def events_of(target: Target) -> list[Entry]:
    """Those that Kubernetes still has: it keeps them for an hour by default."""
    ref = target.ref
    events = await target.context.kube.list(EVENT, ref.namespace or "default", fields=f"involvedObject.uid={ref.uid}")
    events.sort(
        key=lambda event: (event["metadata"]["creationTimestamp"], event["metadata"]["resourceVersion"].zfill(20))
    )
    return [
        Entry(
            start=event["metadata"]["creationTimestamp"],
            title=event.get("reason", ""),
            result=event.get("type", "Normal").lower(),
            output=event.get("message", ""),
        )
        for event in events
    ]
