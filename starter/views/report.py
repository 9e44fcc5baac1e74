"""What has happened to a resource: as lines for `logs`, and as one HTML page for `report`.

The page is built as a tree of elements, so whatever a node printed can only ever be text.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from textwrap import indent
from xml.etree.ElementTree import Element, SubElement, tostring

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.core.decisions import LoggedDecision, decisions_of
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import EVENT
from slipway_operator.core.model import Model
from slipway_operator.core.plan import Stage
from slipway_operator.core.progress import NodeProgress, State
from slipway_operator.core.status import explanation
from slipway_operator.core.text import count, printable
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.resources import Resource
from slipway_operator.starter.views.plan import checked_lines, plan_lines
from slipway_operator.starter.views.status import awaited, cluster_lines, headline
from slipway_operator.starter.views.text import clock, roughly

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 64rem; margin: 1.5rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; print-color-adjust: exact }
h1 { font-size: 1.4rem; line-height: 1.25 } h3 { font-size: 1rem; margin: 0 }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; border-bottom: 1px solid #d0d7de }
pre { font-size: .8rem; white-space: pre-wrap; background: #f6f8fa; padding: .5rem; margin: .25rem 0 }
small, time, dt, .axis { color: #59636e } time { font-variant-numeric: tabular-nums }
dl { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: .1rem 1rem } dd { margin: 0 }
ol { list-style: none; padding: 0; margin: .25rem 0 1rem } li { padding: .1rem 0 }
li, summary, .axis { display: grid; grid-template-columns: 12rem 1fr max-content; gap: 0 1rem }
li pre { grid-column: 2 / -1 } summary { cursor: pointer; align-items: center; padding: .15rem 0; font-weight: 600 }
summary, .axis { grid-template-columns: 12rem 1fr 4rem } summary small { text-align: right; font-weight: 400 }
summary > :first-child::before { content: "\\25B8  " } [open] > summary > :first-child::before { content: "\\25BE  " }
.axis div { grid-column: 2; display: flex; justify-content: space-between; font-size: .75rem }
.track { position: relative; height: 1rem; background: #eff2f5; overflow: hidden }
.track i { position: absolute; height: 100%; min-width: 2px; box-shadow: -1px 0 #fff }
i, b { background: #6e7781 } b { color: #fff; padding: 0 .4rem; margin-right: .4rem; display: inline-block }
.done { background: #1a7f37 } .failed { background: #cf222e; z-index: 1 } .running { background: #0969da }
.skipped, .stopped { background: #9a6700 } .trouble { color: #cf222e; font-weight: 600 }
section { border-left: 4px solid #cf222e; padding-left: .75rem; margin: .75rem 0 }
@media screen and (max-width: 40rem) {
  summary, .axis { grid-template-columns: 1fr max-content }
  li { grid-template-columns: 1fr; border-top: 1px solid #eff2f5 }
  li time, li pre, .track, .axis div { grid-column: 1 / -1 } .track { grid-row: 2 } li time { font-size: .75rem }
}
@media print {
  body { font-size: 9pt; margin: 0 } pre { font-size: 8pt } .hint { display: none }
  details::details-content { content-visibility: visible } summary > :first-child::before { content: none !important }
  h2, summary, .axis { break-after: avoid } li, section { break-inside: avoid }
}
"""


class HistoryEntry(Model):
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
        """The cause and the output, without the lines of the output that the cause quotes."""
        output = self.output.strip("\n")
        unquoted = [line for line in self.cause.splitlines() if line.strip() not in output]
        return "\n".join([*unquoted, output]).rstrip()

    def text(self) -> str:
        place = f"{self.node}  {self.stage}  " if self.node else ""
        return f"{clock(self.start)}  {place}{self.title}: {self.verdict}\n{indent(self.detail, '    ')}".rstrip()


@dataclass
class History:
    steps: list[HistoryEntry] = field(default_factory=list)
    """In the order in which they began."""
    decisions: list[LoggedDecision] = field(default_factory=list)
    evicted: dict[str, list[str]] = field(default_factory=dict)
    cancelled: dict[str, str] = field(default_factory=dict)
    """The nodes that were cancelled midway, each with where it stood."""
    reached: set[tuple[str, str]] = field(default_factory=set)
    """Each stage and node that has begun."""

    def lines(self) -> list[str]:
        timed = [(step.start, step.text()) for step in self.steps]
        failures = [step.end for step in self.steps if step.result == "failed" and step.end]
        for each in self.decisions:
            # Kubernetes cuts a write's time to the second, which could put an answer before its failure.
            moment = max([each.at, *(end for end in failures if end.replace(microsecond=0) == each.at)])
            timed.append((moment, f"{clock(each.at)}  {each.text}" + (f", by {each.by}" if each.by else "")))
        lines = [text for _, text in sorted(timed, key=lambda pair: pair[0])]
        return lines + [f"Evicted from {node}: {', '.join(pods)}" for node, pods in self.evicted.items()]


async def history_of(resource: Resource, nodes: Sequence[str] = ()) -> History:
    history = History(decisions=[] if nodes else decisions_of(resource.obj))
    begun = set()
    async for progress in resource.records():
        begun.add(progress.node)
        if not nodes or progress.node in nodes:
            history.steps += _steps(progress)
            history.reached |= {(progress.stage, progress.node)} if progress.started_at or progress.log else set()
            if progress.state == State.CANCELLED and progress.started_at:
                undone = ", ".join(progress.titles[progress.step :]) or "its release"
                history.cancelled[progress.node] = f"in {progress.stage}. Not done: {undone}."
            if progress.evicted:
                history.evicted.setdefault(progress.node, []).extend(progress.evicted)
    if unknown := set(nodes) - begun:
        raise BadInput(f"--node: {resource.ref} has not worked on {min(unknown)}.{did_you_mean(min(unknown), begun)}")
    history.steps.sort(key=lambda entry: entry.start)
    return history


def _steps(progress: NodeProgress) -> Iterator[HistoryEntry]:
    place = {"node": progress.node, "stage": progress.stage}
    attempt = 1  # Of the step; the record counts those of the whole node.
    for logged in progress.log:
        # An older record has only the node's message to say why a step failed.
        stands = progress.state == State.FAILED and logged is progress.log[-1]
        cause = logged.message or (progress.message if stands else "")
        tries = 1 if logged.result == "skipped" else attempt
        told = {"cause": cause, "output": logged.output or cause, "attempt": tries}
        yield HistoryEntry.model_validate(dict(logged) | place | told)
        attempt = {"failed": attempt + 1, "stopped": attempt}.get(logged.result, 1)
    if progress.state == State.RUNNING and progress.since:
        waiting = f"Waiting for {awaited(progress)}" if progress.waiting_for else ""
        now = {"title": progress.title, "attempt": attempt, "result": "running", "output": waiting}
        yield HistoryEntry.model_validate(place | now | {"start": progress.since})


async def events_of(resource: Resource) -> list[HistoryEntry]:
    """The resource's Events. Kubernetes keeps them for an hour by default."""
    ref = resource.ref
    events = await resource.context.kube.list(EVENT, ref.namespace or "default", fields=f"involvedObject.uid={ref.uid}")
    events.sort(
        key=lambda event: (event["metadata"]["creationTimestamp"], event["metadata"]["resourceVersion"].zfill(20))
    )
    return [
        HistoryEntry(
            start=event["metadata"]["creationTimestamp"],
            title=event.get("reason", ""),
            result=event.get("type", "Normal").lower(),
            output=event.get("message", ""),
        )
        for event in events
    ]


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    named = {name.rstrip("_").replace("_", "-"): printable(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = printable(text)
    return element


async def report_on(resource: Resource) -> str:
    """The plan and the Events need permissions that someone who may read the resource itself can lack."""
    try:
        plan = await read_plan(resource.context, resource.ref)
        planned = "\n".join(plan_lines(plan)) if plan else ""
    except (KubeError, BadInput) as error:
        plan = None
        planned = f"Not available: {error}"
    try:
        events = "\n".join(event.text() for event in await events_of(resource))
    except KubeError as error:
        events = f"Not available: {error}"
    cluster = str(resource.context.kube.credentials.choice)
    appendices = {"Plan": planned}
    if resource.ref.kind == FLEET_ROLLOUT:
        appendices = {
            "Clusters": "\n".join(cluster_lines(resource.obj)),
            "Plan": "\n".join(checked_lines(resource.obj)),
        }
    return page_of(
        resource, await history_of(resource), cluster, plan.stages if plan else [], appendices | {"Events": events}
    )


def page_of(
    resource: Resource, history: History, cluster: str, stages: Sequence[Stage], appendices: dict[str, str]
) -> str:
    now = datetime.now(UTC)
    page = Element("html", lang="en")
    head = _add(page, "head")
    body = _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    _add(head, "title", headline(resource))
    _add(head, "style", _STYLE)
    _add(body, "h1", headline(resource))
    if lines := explanation(resource.summary):
        _add(body, "pre", "\n".join(lines))
    _definitions(body, _facts(resource, history, cluster, now))
    by_node = _in_order_of_work(history.steps, {stage.name for stage in stages if stage.non_disruptive})
    _failures(body, history.steps, by_node)
    _unfinished(body, history, stages, has_ended=resource.summary.finished)
    _decisions(body, history.decisions)
    _timeline(body, history, by_node, now)
    if history.evicted:
        _add(body, "h2", "Evicted pods")
        _definitions(body, {node: ", ".join(history.evicted.get(node, [])) for node in by_node})
    for heading, text in appendices.items():
        if text:
            _add(body, "h2", heading)
            _add(body, "pre", text)
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _definitions(body: Element, values: dict[str, str]) -> None:
    terms = _add(body, "dl")
    for name, value in values.items():
        if value:
            _add(terms, "dt", name)
            _add(terms, "dd", value)


def _facts(resource: Resource, history: History, cluster: str, now: datetime) -> dict[str, str]:
    steps = history.steps
    work = f"{count(len(steps), 'step')} on {count(len({step.node for step in steps}), 'node')}"
    counts = [count(sum(step.result == result for step in steps), f"{result} step") for result in ("failed", "skipped")]
    counts.append(count(sum(map(len, history.evicted.values())), "evicted pod"))
    return {
        "Cluster": cluster,
        "Namespace": resource.ref.namespace,
        "Workflow": resource.summary.workflow_id,
        "Created": clock(datetime.fromisoformat(resource.obj["metadata"]["creationTimestamp"])),
        "Work": f"{work} in {roughly(_span(steps, now))}; {', '.join(counts)}" if steps else "",
        "Reported": clock(now),
    }


def _in_order_of_work(steps: Sequence[HistoryEntry], checks: Collection[str]) -> dict[str, list[HistoryEntry]]:
    """Each node's steps. Stages that only check run on all nodes at once, so they do not decide the order."""
    worked_first = sorted(steps, key=lambda step: step.stage in checks)
    by_node: dict[str, list[HistoryEntry]] = {step.node: [] for step in worked_first}
    for step in steps:
        by_node[step.node].append(step)
    return by_node


def _failures(body: Element, steps: Sequence[HistoryEntry], by_node: dict[str, list[HistoryEntry]]) -> None:
    if failures := [step for step in steps if step.result == "failed"]:
        _add(body, "h2", "Failures")
    for step in failures:
        own = by_node[step.node]
        later = [each for each in own[own.index(step) + 1 :] if (each.stage, each.title) == (step.stage, step.title)]
        sequel = f"Afterwards: {later[0].verdict}." if later else "Not retried."
        section = _add(body, "section")
        _add(section, "h3", f"{step.node}: {step.title} {step.verdict}", class_="trouble")
        _add(section, "small", f"{clock(step.end or step.start)}, in the stage {step.stage}. {sequel}")
        if step.detail:
            _add(section, "pre", step.detail)


def _unfinished(body: Element, history: History, stages: Sequence[Stage], *, has_ended: bool) -> None:
    if history.cancelled:
        _add(body, "h2", "Cancelled midway")
        _definitions(body, history.cancelled)
    left = {stage.name: [node for node in stage.nodes if (stage.name, node) not in history.reached] for stage in stages}
    if any(left.values()):
        _add(body, "h2", "Never reached" if has_ended else "Not reached yet")
        _definitions(body, {stage: ", ".join(nodes) for stage, nodes in left.items()})


def _decisions(body: Element, decisions: Sequence[LoggedDecision]) -> None:
    if not decisions:
        return
    _add(body, "h2", "Decisions")
    rows = _add(body, "ol")
    for decision in decisions:
        row = _add(rows, "li")
        _add(row, "time", clock(decision.at))
        _add(_add(row, "span", f"{decision.text} "), "small", f"by {decision.by}" if decision.by else "")
    _add(body, "small", "A name is the one that the client gave Kubernetes. The API server's audit log has the proof.")


def _span(steps: Sequence[HistoryEntry], now: datetime) -> timedelta:
    return max(max(step.end or now for step in steps) - steps[0].start, timedelta(milliseconds=1))


def _timeline(body: Element, history: History, by_node: dict[str, list[HistoryEntry]], now: datetime) -> None:
    if not (steps := history.steps):
        return
    start = steps[0].start
    span = _span(steps, now)
    _add(body, "h2", "Nodes, in the order of work")
    legend = _add(body, "p")
    for result in dict.fromkeys(step.result for step in steps):
        _add(legend, "b", result, class_=result)
    _add(legend, "small", "Open a node for its steps and their output.", class_="hint")
    axis = _add(_add(body, "div", class_="axis"), "div")
    for moment in (start, start + span):
        _add(axis, "span", clock(moment))
    for node, own in by_node.items():
        failures = sum(step.result == "failed" for step in own)
        remarks = [count(failures, "failure")] * bool(failures) + ["cancelled"] * (node in history.cancelled)
        details = _add(body, "details", **({"open": ""} if remarks else {}))
        line = _add(details, "summary")
        name = f"{node} ({', '.join(remarks)})" if remarks else node
        _add(line, "span", name, class_="trouble" if remarks else "")
        track = _add(line, "span", class_="track")
        _add(line, "small", roughly(sum(((step.end or now) - step.start for step in own), timedelta())))
        rows = _add(details, "ol")
        for step in own:
            place = f"left:{(step.start - start) / span:.2%};width:{((step.end or now) - step.start) / span:.2%}"
            _add(track, "i", class_=step.result, style=place, title=f"{step.title}: {step.verdict}")
            _step(_add(rows, "li"), step)


def _step(row: Element, step: HistoryEntry) -> None:
    """A failed step's output is left out here, since the section Failures has it."""
    failed = step.result == "failed"
    _add(row, "time", clock(step.start))
    _add(_add(row, "span", f"{step.title} "), "small", f"in {step.stage}")
    _add(row, "span", step.verdict, class_="trouble" if failed else "")
    if step.detail and not failed:
        _add(row, "pre", step.detail)
