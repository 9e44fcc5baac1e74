"""What a data plane, a Role and a Node say of themselves: upstream's conditions, and Slipway's summary."""

from collections.abc import Sequence
from datetime import datetime

from slipway_operator.activities.dataplane.models import PLANE, ROLE
from slipway_operator.activities.dataplane.plan import plane_named_by
from slipway_operator.activities.dataplane.playbooks import CEPH_CLIENT, PlaybookReport
from slipway_operator.activities.dataplane.runs import OWN_FLAG, Run, is_wanted, run_of
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, name_of, with_conditions
from slipway_operator.core.status import Phase, Question, Summary, fingerprint, is_settled, summary_of
from slipway_operator.core.text import count, some

READY = "Ready"
SETUP = "SetupReady"
DEPLOYMENT = "DeploymentReady"
INPUT = "InputReady"
BAREMETAL = "RoleBaremetalProvisionReady"
IP_RESERVATION = "RoleIPReservationReady"
DNS = "RoleDNSDataReady"
NOVA = "NovaComputeReady"
_HOW_TO_DEPLOY = "To deploy, set spec.deployStrategy.deploy to true."
_HOW_TO_REARM = (
    "It was set before Slipway took over, and asks for nothing. To deploy, set it to false and then to true."
)
_LONGEST_MESSAGE = 30_000
_PHASES = {
    "none": Phase.PENDING,
    "running": Phase.RUNNING,
    "failed": Phase.FAILED,
    "cancelled": Phase.CANCELLED,
    "succeeded": Phase.SUCCEEDED,
    "skipped": Phase.SUCCEEDED,
}


def unknown(type_: str) -> Json:
    return {"type": type_, "status": "Unknown", "reason": "Init", "message": "Init"}


def met(type_: str, message: str = "") -> Json:
    return {"type": type_, "status": "True", "reason": "Ready", "message": message or f"{type_} ready"}


def unmet(type_: str, message: str = "", reason: str = "Requested") -> Json:
    severity = "Error" if reason == "Error" else "Info"
    message = message or f"{type_} not yet ready"
    return {"type": type_, "status": "False", "reason": reason, "severity": severity, "message": message}


def failed(type_: str, kind: Kind, cause: str) -> Json:
    return unmet(type_, f"{kind.name.removeprefix('OpenStack')} error occurred {cause}", "Error")


SETUP_STARTED = unmet(SETUP, "Setup started")
SETUP_COMPLETE = met(SETUP, "Setup complete")


def deployment_condition(kind: Kind, obj: Json, run: Run) -> Json:
    if run.state == "running" and run.failure:  # One of a data plane's roles has failed, and others go on.
        return failed(DEPLOYMENT, kind, run.failure)
    if run.state == "running" or is_wanted(obj):
        return unmet(DEPLOYMENT, "Deployment in progress")
    if run.state == "failed":
        return failed(DEPLOYMENT, kind, run.failure)
    if run.state == "cancelled":
        return unmet(DEPLOYMENT, "Deployment cancelled", "NotRequested")
    if run.is_complete:
        return met(DEPLOYMENT, "Deployment completed")
    return unmet(DEPLOYMENT, "Deployment not started", "NotRequested")


def service_conditions(obj: Json, run: Run, listed: list[str]) -> list[Json]:
    """For the services of an open run, or else for those that the role lists now."""
    result = []
    done = run.services[: len(run.results)]
    for service in run.services if run.is_open else listed:
        label = service if service == CEPH_CLIENT else f"{service} service"
        type_ = f"{service}Ready" if service == CEPH_CLIENT else f"{label} ready"
        if run.state == "failed" and service == run.service:
            subject = service if service == CEPH_CLIENT else "Service"
            result.append(unmet(type_, f"{subject} error occurred {run.failure}", "Error"))
        elif run.state == "running" and service == run.service:
            result.append(unmet(type_, f"{label} not yet ready"))
        elif service in done or (run.state == "skipped" and run.was_complete):
            result.append(met(type_, f"{label} ready"))
        else:
            result.append((run.state == "none" and condition_of(obj, type_)) or unknown(type_))
    return result


def status_patch(
    kind: Kind, obj: Json, news: Sequence[Json], now: datetime, services: list[str] | None, role_is_ready: bool
) -> Json:
    """The status with a step's conditions, `news`. `services` defaults to the latest run's. `Ready` comes first."""
    run = run_of(obj)
    steps = [] if kind == PLANE else [INPUT, *((BAREMETAL, IP_RESERVATION, DNS) if kind == ROLE else ())]
    kept = {SETUP, *steps, *([] if run.is_playing or run.state == "cancelled" else [NOVA])}
    present = [
        each for each in dig(obj, "status", "conditions", default=[]) if each["type"] in kept or services is None
    ]
    derived = service_conditions(obj, run, run.services if services is None else services)
    conditions = [*map(unknown, steps), SETUP_STARTED, *present, *news, deployment_condition(kind, obj, run), *derived]
    by_type = {each["type"]: each for each in conditions if each["type"] != READY}
    if any(each["status"] == "False" and each["type"] in steps for each in news):
        by_type[SETUP] = SETUP_STARTED
    role_is_ready = role_is_ready and not (run.is_open or is_wanted(obj))
    is_deployed = by_type[DEPLOYMENT]["status"] == "True" or role_is_ready
    problems = [each for each in by_type.values() if each["status"] == "False"]
    # Ready repeats the first problem: errors come before waits, and SETUP and DEPLOYMENT, which sum up, come last.
    problems.sort(key=lambda each: (each["reason"] != "Error", {SETUP: 1, DEPLOYMENT: 2}.get(each["type"], 0)))
    if is_deployed and not any(each["reason"] == "Error" for each in problems):
        ready = met(READY, f"{kind.name.removeprefix('OpenStack')} ready")
    else:
        ready = problems[0] | {"type": READY}
    ordered = [ready, *(by_type[type_] for type_ in sorted(by_type))]
    timed = {each["type"]: each for each in with_conditions(obj, ordered, now)}
    status: Json = {"conditions": [timed[each["type"]] for each in ordered]}
    return {"status": status | ({"deployed": True} if is_deployed else {})}


def setup_summary(owner: Ref, obj: Json, waiting_for: str, notes: list[str]) -> Summary:
    if (run := run_of(obj)).state == "running":
        return run_summary(owner, run).but(waiting_for=waiting_for)
    if run.state == "cancelled" and not is_wanted(obj):
        return run_summary(owner, run).but(waiting_for=waiting_for, settled=False)
    then = "The deploy starts once it is set up." if is_wanted(obj) else "It is not set up yet."
    return Summary(waiting_for=waiting_for, message="\n".join([then, *notes]))


def rest_summary(owner: Ref, run: Run, notes: list[str], *, role_is_ready: bool) -> Summary:
    """For an object that is set up, and has no deploy to run."""
    summary = run_summary(owner, run)
    if run.state == "none" and (role_is_ready or run.is_complete):
        text = "Deployed with its role." if role_is_ready else "Already deployed."
        summary = summary.but(phase=Phase.SUCCEEDED, message=text)
    return summary.but(message="\n".join([summary.message, *notes, *_inherited_flags(run)]))


def _inherited_flags(run: Run) -> list[str]:
    where = some("spec" if name == OWN_FLAG else f"spec.nodes.{name}" for name in run.inherited)
    return [f"deployStrategy.deploy is true in {where}. {_HOW_TO_REARM}"] if where else []


def run_summary(owner: Ref, run: Run, live: PlaybookReport | None = None) -> Summary:
    name = f"Deploy {run.number}"
    advice = []
    questions = []
    if run.state == "running":
        doing = f"runs {run.service}" if run.service else "has run its services"
        headline = f"{name} {doing}" + (f', at task "{live.task}".' if live and live.task else ".")
    elif run.state == "failed":
        headline = (
            f"{name} failed {f'in {run.service}' if run.service else 'after its services'}: {run.failure.rstrip('.')}."
        )
        advice = [f"No later service was started. Fix the cause, then run: slipway retry {owner.argument}"]
        questions = [Question(answer="retry", token=run.retry_token)]
    elif run.state == "none":
        headline = f"Set up, and not deployed. {_HOW_TO_DEPLOY}"
    elif run.state == "cancelled":
        headline = "The deploy was cancelled."
        advice = [_HOW_TO_DEPLOY]
    elif run.state == "skipped":
        headline = f"{name} ran nothing: {run.failure}."
    else:
        headline = f"{name} ran {count(len(run.services), 'service')}."
    lines = [f"  {service}: {result}" for service, result in zip(run.services, run.results, strict=False)]
    if run.service and (live or run.state == "failed" or (run.state == "cancelled" and run.host_lines)):
        kept = f", already done on {count(len(run.finished_hosts), 'host')}" if run.finished_hosts else ""
        lines.append(f"  {run.service}: {run.state}{kept}")
    lines += [f"    {line}" for line in (live.lines() if live else run.host_lines)]
    return Summary(
        phase=_PHASES[run.state],
        message="\n".join([headline, *lines, *advice]),
        done=len(run.results),
        total=len(run.services),
        questions=questions,
        settled=run.state != "running",
    )


def paused(summary: Summary, obj: Json) -> Summary:
    """Resuming a Role does not lift the pause of its data plane, so the status then names that."""
    plane = Ref(kind=PLANE, name=plane_named_by(obj), namespace=obj["metadata"]["namespace"])
    which = "" if Controls.of(obj).paused else f" {plane.argument}"
    return summary.but(phase=Phase.PAUSED, waiting_for=f"slipway resume{which}")


def _has_ended(role: Json) -> bool:
    """A cancelled Role counts as ended even if it is not set up, since it may never be."""
    summary = summary_of(role)
    is_idle = summary.phase in (Phase.PENDING, Phase.CANCELLED) and not (is_wanted(role) or run_of(role).is_open)
    return is_settled(role) or (is_idle and summary.observed == fingerprint(role))


def judge(run: Run, roles: list[Json], lost: list[str]) -> Run:
    """A data plane's open run, given the Roles that have its order. It goes on for as long as any of them does."""
    ended = [role for role in roles if _has_ended(role)]
    errors = [f"role.Name: {name} error: it was deleted during the deploy" for name in lost] + [
        f"role.Name: {name_of(role)} error: {condition_of(role, READY).get('message', '')}"
        for role in ended
        if summary_of(role).phase == Phase.FAILED
    ]
    run = run.but(failure=f"DeployDataplane error(s): [{' '.join(errors)[:_LONGEST_MESSAGE]}]" if errors else "")
    states = {run_of(role).state for role in ended}
    if len(ended) < len(roles):
        return run.but(state="running")
    if run.withdrawn:
        return run.but(state="cancelled", failure="")
    if errors:
        return run.but(state="failed")
    if states == {"skipped"}:
        return run.but(state="failed", failure=f"ansibleLimit {run.selection.ansible_limit!r} matches no host")
    return run.but(state="cancelled" if "cancelled" in states else "succeeded")


def plane_summary(owner: Ref, plane: Json, roles: list[Json], notes: list[str]) -> Summary:
    run = run_of(plane)
    summaries = {name_of(role): summary_of(role) for role in roles}
    failed = [name for name, each in summaries.items() if each.phase == Phase.FAILED]
    if run.state == "none":
        nodes = count(len((plane.get("spec") or {}).get("nodes", {})), "node")
        headline = f"{count(len(roles), 'role')} and {nodes}, {'already' if run.is_complete else 'not'} deployed."
        headline += f" {_HOW_TO_DEPLOY}"
    elif run.state == "failed":
        headline = f"Deploy {run.number} failed" + (f" on role {some(failed)}." if failed else f": {run.failure}.")
    else:
        verb = {"running": "is running on", "cancelled": "was cancelled on"}.get(run.state, "succeeded on")
        headline = f"Deploy {run.number} {verb} {count(len(roles), 'role')}."
    lines = [headline]
    questions = []
    waits = []
    for name, each in summaries.items():
        first, *rest = each.message.splitlines() or ["Not set up yet."]
        lines += [f"{name}: {first}", *(line for line in rest if line.startswith(" "))]
        if each.waiting_for:
            lines.append(f"  waiting for {each.waiting_for}")
            waits.append(each.waiting_for)
        if run.is_open:
            questions += [question.but(node=name) for question in each.questions]
    advice = [f"Fix the cause, then run: slipway retry {owner.argument}"] if questions else []
    if len(text := "\n".join(lines)) > _LONGEST_MESSAGE:
        lines = [text[:_LONGEST_MESSAGE].rpartition("\n")[0], "The Roles' own status has the rest."]
    summary = Summary(
        phase=_PHASES[run.state],
        waiting_for=waits[0] if waits and run.state == "running" else "",
        message="\n".join([*lines, *notes, *_inherited_flags(run), *advice]),
        done=sum(each.done for each in summaries.values()),
        total=sum(each.total for each in summaries.values()),
        questions=questions,
        settled=run.state != "running",
    )
    return paused(summary, plane) if run.state == "running" and Controls.of(plane).paused else summary
