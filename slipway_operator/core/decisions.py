"""The log of what people decided about a rollout. It also tells new answers from those that were already judged."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, annotations_of, dig, digest
from slipway_operator.core.policy import ControlAnnotations, Policy
from slipway_operator.core.status import PREFIX, summary_of

DECISIONS = "log.slipway.dev/decisions"
PLAN_TOKEN = "plan/"
"""Begins a token that asks for another try at planning. It needs no open question, since planning harms nothing."""
_KEPT = 200
_LONGEST_SUBJECT = 200
ANSWERS = ("approve", "retry", "skip", "skip-node", "skip-cluster")
_PAST = {
    "approve": "approved",
    "retry": "retried",
    "skip": "skipped a step of",
    "skip-node": "left out",
    "skip-cluster": "left out",
    "pause": "paused",
    "resume": "resumed",
    "cancel": "cancelled",
}


class LoggedDecision(Model):
    at: datetime
    verb: str
    subject: str = ""
    by: str = ""
    """The field manager that made the write. Clients name themselves, so the API server's audit log is the proof."""

    @property
    def text(self) -> str:
        return f"{_PAST.get(self.verb, self.verb)} {self.subject}".strip()


class DecisionLog(Model):
    uid: str
    plan: str = ""
    """The id of the frozen plan, by which a lost one is known again."""
    plan_sha256: str = ""
    """Of the plan's stored text. To choose what runs thus takes more than the right to write ConfigMaps."""
    undo_sha256: list[str] = []
    """Of each hook's `undo`, which is noted apart from the plan and must be trusted without it."""
    paused: bool = False
    cancel: bool = False
    pacing: dict[str, str] = {}
    accepted: list[str] = []
    """Digests of the answers on the resource that were given to an open question."""
    entries: list[LoggedDecision] = []

    def patch(self) -> Json:
        return annotate({DECISIONS: json.dumps(self.wire(), separators=(",", ":"), ensure_ascii=False)})


def log_of(obj: Json) -> DecisionLog | None:
    """One that is damaged, or was copied from another object, counts as none."""
    with suppress(ValidationError):
        log = DecisionLog.model_validate_json(annotations_of(obj).get(DECISIONS, ""))
        return log if log.uid == obj["metadata"].get("uid") else None
    return None


def decisions_of(obj: Json) -> list[LoggedDecision]:
    return log.entries if (log := log_of(obj)) else []


def new_log(obj: Json, plan_id: str, policy: Policy, trusted: ControlAnnotations | None = None) -> DecisionLog:
    """`trusted` holds answers that were given before there was a log."""
    accepted = [_mark(verb, token) for verb, token in _answers(trusted or ControlAnnotations())]
    return DecisionLog(uid=obj["metadata"]["uid"], plan=plan_id, pacing=_pacing(policy), accepted=accepted)


@dataclass(frozen=True)
class Review:
    news: list[LoggedDecision]
    patch: Json
    """It writes the log, and takes refused answers off the resource so that none is kept for a later question."""


def review(
    log: DecisionLog,
    obj: Json,
    asked: ControlAnnotations,
    policy: Policy,
    now: datetime,
    elsewhere: Sequence[LoggedDecision] = (),
) -> Review:
    """Compare the resource with what the log has seen of it. `elsewhere` are answers that were left on records."""

    def entry(verb: str, subject: str, option: str) -> LoggedDecision:
        return decided(obj, verb, subject, now, ("metadata", "annotations", PREFIX + option), *_fields_of(option))

    news = [each for each in elsewhere if (each.verb, each.subject) not in [(e.verb, e.subject) for e in log.entries]]
    open_questions = {(question.answer, question.token) for question in summary_of(obj).questions}
    kept: list[tuple[str, str]] = []
    for verb, token in _answers(asked):
        if _mark(verb, token) in log.accepted or token.startswith(PLAN_TOKEN):
            kept.append((verb, token))
        elif ("approve" if verb == "approve" else "retry", token) in open_questions:
            kept.append((verb, token))
            news.append(entry(verb, subject_of(token), verb))
        else:
            news.append(entry("refused", f"{verb} {token}", verb))
    refused = {verb for verb, token in _answers(asked) if (verb, token) not in kept}
    remaining = {PREFIX + verb: ",".join(token for each, token in kept if each == verb) or None for verb in refused}
    if asked.paused != log.paused:
        news.append(entry("pause" if asked.paused else "resume", "", "paused"))
    if asked.cancel and not log.cancel:
        news.append(entry("cancel", "", "cancel"))
    pacing = _pacing(policy)
    for option in sorted(pacing.keys() | log.pacing.keys()):
        if pacing.get(option) != log.pacing.get(option):
            news.append(entry("set", f"{option}={pacing.get(option, '(default)')}", option))
    log = log.but(
        paused=asked.paused,
        cancel=asked.cancel,
        pacing=pacing,
        accepted=[_mark(verb, token) for verb, token in kept],
        entries=[*log.entries, *news][-_KEPT:],
    )
    return Review(news[-_KEPT:], annotate(log.patch()["metadata"]["annotations"] | remaining))


def decided(obj: Json, verb: str, subject: str, now: datetime, *fields: Sequence[str]) -> LoggedDecision:
    """Who and when come from the manager of the first of `fields` that has one. A removed field has none."""
    managers = dig(obj, "metadata", "managedFields", default=[])
    for field in fields:
        path = [f"f:{name}" for name in field]
        if owners := [each for each in managers if dig(each, "fieldsV1", *path) is not None]:
            last = max(owners, key=lambda each: each.get("time", ""))
            at = datetime.fromisoformat(last["time"]) if last.get("time") else now
            return LoggedDecision(at=at, verb=verb, subject=subject[:_LONGEST_SUBJECT], by=last.get("manager", ""))
    return LoggedDecision(at=now, verb=verb, subject=subject[:_LONGEST_SUBJECT])


def subject_of(token: str) -> str:
    """A token is STAGE/SUBJECT, then a failure's attempt, then what ties it to one question."""
    stage, _, rest = token.rsplit("@", 1)[0].partition("/")
    subject, _, attempt = rest.partition("/")
    return f"{subject} in {stage}" + (f" after attempt {attempt}" if attempt else "")


def _answers(asked: ControlAnnotations) -> Iterator[tuple[str, str]]:
    return ((verb, token) for verb in ANSWERS for token in asked.tokens(verb))


def _mark(verb: str, token: str) -> str:
    return digest([verb, token], 10)


def _pacing(policy: Policy) -> dict[str, str]:
    given = policy.model_dump(mode="json", by_alias=False, exclude=set(Policy.PLANNED), exclude_defaults=True)
    return {
        name.replace("_", "-"): ",".join(value) if isinstance(value, list) else json.dumps(value).strip('"')
        for name, value in given.items()
    }


def _fields_of(option: str) -> list[tuple[str, ...]]:
    """Where a kind that has a field for the option keeps it."""
    name = to_camel(option.replace("-", "_"))
    return [("spec", name), ("spec", "policy", name)]
