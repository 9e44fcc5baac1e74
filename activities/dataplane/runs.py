"""One deploy of a Role or a Node: how it is asked for, and how far it has come. Both live in annotations."""

import re
from typing import Literal, Self, TypeVar

from pydantic import ValidationError

from slipway_operator.activities.dataplane.models import Selection
from slipway_operator.activities.dataplane.playbooks import PlaybookReport
from slipway_operator.core.controls import Controls
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, annotations_of, dig, digest, is_deleting, is_true
from slipway_operator.core.status import PREFIX, summary_of
from slipway_operator.core.text import count

_RUN = "dataplane.slipway.dev/run"
"""The annotation that holds a Run. It is outside `slipway.dev/`, so that progress is not taken for a new request."""
ORDER = PREFIX + "order"
CANCEL = PREFIX + "cancel"
RETRY = PREFIX + "retry"
HELD = PREFIX + "paused-by-data-plane"
DEPROVISION = PREFIX + "deprovision"
OWN_FLAG = "."
WITHDRAWN = "-withdrawn"
"""An order that withdraws another has the other's id with this suffix."""


class Order(Model):
    """A data plane's request to one of its children. It counts once, however often it is written."""

    id: str = ""
    uid: str = ""
    """The child's uid, so that a copy of the child inherits no order. Orders that 0.1.0 stored have none."""
    selection: Selection = Selection()
    shares_limit: bool = False
    withdrawn: bool = False
    """Cancel whatever is open or asked for, instead of deploying."""

    def patch(self) -> Json:
        return annotate({ORDER: self.model_dump_json(exclude_defaults=True)})


class Run(Model):
    """The record of an object's latest deploy. A data plane's lists no services."""

    uid: str = ""
    """The object's uid, so that a copy of the object does not take the run for its own."""
    id: str = ""
    number: int = 0
    state: Literal["none", "running", "failed", "cancelled", "succeeded", "skipped"] = "none"
    order: str = ""
    """The last order that was taken up."""
    selection: Selection = Selection()
    shares_limit: bool = False
    """The limit is the data plane's, so it may well match no host of this role."""
    withdrawn: bool = False
    """A data plane has told its roles to stop."""
    was_complete: bool = False
    """Whether the object counted as deployed before, as it still does if this run is skipped."""
    inherited: list[str] = []
    """The `deploy` flags that another controller left set, which ask for nothing. See `flags_of`."""
    services: list[str] = []
    definitions: dict[str, str] = {}
    """Each service's digest from when the deploy began or was last retried. Runs that 0.2.0 stored have none."""
    results: list[str] = []
    """One for each service that is done."""
    attempt: int = 1
    finished_hosts: list[str] = []
    """The hosts on which the current service is done."""
    host_lines: list[str] = []
    failure: str = ""
    question: str = ""
    """The retry token, made with the failure so that no retry can come first. Runs that 0.1.0 stored have none."""
    roles: dict[str, str] = {}
    """The uid of each Role that a data plane has ordered, by name."""

    @property
    def service(self) -> str:
        """The first service that is not done."""
        return next(iter(self.services[len(self.results) :]), "")

    @property
    def token(self) -> str:
        """Names one attempt at one service."""
        return f"{self.id}.{len(self.results)}.{self.attempt}"

    @property
    def retry_token(self) -> str:
        return self.question or self.token

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "failed")

    @property
    def is_playing(self) -> bool:
        """A playbook runs, or is due."""
        return self.state == "running" and bool(self.service)

    @property
    def is_complete(self) -> bool:
        return self.state == "succeeded" or (self.state in ("none", "skipped") and self.was_complete)

    @property
    def limit(self) -> list[str]:
        """The terms of the user's pattern, less the hosts that are done. Colons separate only if no comma does."""
        pattern = self.selection.ansible_limit
        terms = pattern.split(",") if "," in pattern else re.findall(r"(?:\[[^]]*]|[^\s:])+", pattern)
        return [*(term.strip() for term in terms if term.strip()), *(f"!{host}" for host in self.finished_hosts)]

    def successor(self, obj: Json, selection: Selection, definitions: dict[str, str]) -> "Run":
        uid = obj["metadata"]["uid"]
        number = self.number + 1
        identity = digest([uid, obj["metadata"]["resourceVersion"]], 10)
        return Run(
            uid=uid,
            id=identity,
            number=number,
            state="running",
            order=self.order,
            inherited=self.inherited,
            was_complete=self.is_complete,
            selection=selection,
            services=list(definitions),
            definitions=definitions,
        )

    def after(self, report: PlaybookReport) -> Self:
        """The run once its current playbook has ended."""
        finished = sorted({*self.finished_hosts, *(name for name, host in report.hosts.items() if host.finished)})
        run = self.but(finished_hosts=finished, host_lines=report.lines())
        if report.state == "stopped":
            return run.but(state="cancelled")
        if report.state == "failed":
            return run.but(state="failed", failure=report.cause)
        if report.state == "no-hosts" and not finished:
            failure = f"ansibleLimit {self.selection.ansible_limit!r} matches no host"
            return run.but(state="skipped" if self.shares_limit else "failed", failure=failure)
        worked = {name for name, host in report.hosts.items() if host.ok} | set(self.finished_hosts)
        changed = sum(bool(host.changed) for host in report.hosts.values())
        result = f"done on {count(len(worked), 'host')}, {changed} changed" if worked else "no task matched any host"
        return run.but(results=[*self.results, result], attempt=1, finished_hosts=[])

    def patch(self) -> Json:
        return annotate({_RUN: self.model_dump_json(exclude_defaults=True)})


_M = TypeVar("_M", Order, Run)


def _read(model: type[_M], obj: Json, annotation: str) -> _M:
    try:
        return model.model_validate_json(annotations_of(obj).get(annotation, "{}"))
    except ValidationError:
        return model()


def run_of(obj: Json) -> Run:
    run = _read(Run, obj, _RUN)
    if run.uid == obj["metadata"]["uid"]:
        return run
    # Upstream's controller may have deployed the object. It leaves the `deploy` flags set, and goes by the conditions.
    is_taken_over = dig(obj, "status", "conditions") and not summary_of(obj).observed
    return Run(
        uid=obj["metadata"]["uid"],
        order=run.order,
        was_complete=is_true(obj, "DeploymentReady"),
        inherited=_set_flags(obj) if is_taken_over else [],
    )


def adopting(obj: Json) -> Json:
    """The patch that records the run before any status is written. An inherited flag counts again once it is unset."""
    run = run_of(obj)
    return run.but(inherited=sorted(set(run.inherited) & set(_set_flags(obj)))).patch()


def _set_flags(obj: Json) -> list[str]:
    holders = {OWN_FLAG: obj.get("spec"), **dig(obj, "spec", "nodes", default={})}
    return sorted(name for name, spec in holders.items() if dig(spec, "deployStrategy", "deploy"))


def flags_of(obj: Json) -> set[str]:
    """Whose `deploy` flags ask for a deploy: the object's own, and those of a data plane's nodes, by name."""
    return set(_set_flags(obj)) - set(run_of(obj).inherited)


def order_of(obj: Json) -> Order:
    order = _read(Order, obj, ORDER)
    return order if order.uid in ("", obj["metadata"]["uid"]) else Order()


def is_paused(obj: Json) -> bool:
    return Controls.of(obj).paused or HELD in annotations_of(obj)


def is_flagged(obj: Json) -> bool:
    return OWN_FLAG in flags_of(obj)


def is_ordered(obj: Json) -> bool:
    order = order_of(obj)
    return order.id not in ("", run_of(obj).order) and not order.withdrawn


def is_retried(obj: Json, run: Run) -> bool:
    """Whether `obj` answers the run's failure. A data plane may answer for its Roles."""
    return run.state == "failed" and run.retry_token in Controls.of(obj).retry


def is_wanted(obj: Json) -> bool:
    """Whether someone asks for a deploy that has not begun, or for a failed one to go on."""
    return is_flagged(obj) or is_ordered(obj) or is_retried(obj, run_of(obj))


def is_busy(obj: Json) -> bool:
    return run_of(obj).state == "running" or is_ordered(obj)


def is_due(obj: Json, token: str) -> bool:
    """Whether the playbook with this token is the one that the object should be running."""
    run = run_of(obj)
    return run.state == "running" and run.token == token and not is_deleting(obj)


def is_cancelled(obj: Json) -> bool:
    order = order_of(obj)
    run = run_of(obj)
    return Controls.of(obj).cancel or (order.withdrawn and order.id != run.order)


def must_stop(obj: Json, token: str) -> bool:
    return not is_due(obj, token) or is_cancelled(obj)


def taking(obj: Json, run: Run) -> Json:
    """Records the run and clears the requests that it answers. It is one write, so each request counts exactly once."""
    patch = run.patch()
    patch["metadata"]["annotations"][CANCEL] = None
    return patch | ({"spec": {"deployStrategy": {"deploy": False}}} if is_flagged(obj) else {})


def cancelling(obj: Json) -> Json:
    run = run_of(obj)
    order = order_of(obj)
    was_ordered = order.withdrawn and run.order not in (order.id, order.id.removesuffix(WITHDRAWN))
    state = "cancelled" if run.is_open or is_wanted(obj) or was_ordered else run.state
    return taking(obj, run.but(state=state, order=order.id))


def beginning(obj: Json, selection: Selection, definitions: dict[str, str]) -> Json:
    """The patch that takes up what `is_wanted` has found. `definitions` has the services in their order."""
    run = run_of(obj)
    order = order_of(obj)
    if is_ordered(obj):
        run = run.successor(obj, order.selection.over(selection), definitions)
        return taking(obj, run.but(order=order.id, shares_limit=order.shares_limit))
    if is_flagged(obj):
        return taking(obj, run.successor(obj, selection.over(Selection()), definitions))
    # The list may have been edited to mend the failure. What is done stays done.
    done = run.services[: len(run.results)]
    remaining = [service for service in definitions if service not in done]
    finished = run.finished_hosts if remaining[:1] == [run.service] else []
    again = run.but(state="running", attempt=run.attempt + 1, failure="", question="", host_lines=[])
    return again.but(services=done + remaining, definitions=definitions, finished_hosts=finished).patch()


def ending(obj: Json, token: str, report: PlaybookReport, *, stopped: bool) -> Json:
    """The patch that records a playbook's end, unless that is on the record already."""
    run = run_of(obj)
    if run.token != token or run.state != "running":
        return {}
    after = run.after(report)
    if stopped:
        return after.but(state="cancelled").patch()
    return failing(obj, after, after.failure) if after.state == "failed" else after.patch()


def failing(obj: Json, run: Run, cause: str) -> Json:
    question = f"{run.token}.{digest(obj['metadata']['resourceVersion'], 6)}"
    return run.but(state="failed", failure=cause, question=question).patch()
