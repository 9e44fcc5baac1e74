"""How a rollout is paced and steered: `slipway.dev/*` annotations named after these fields, and its time windows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.model import Json, Model, advice_for
from slipway_operator.core.selectors import SelectorText
from slipway_operator.core.status import PREFIX, user_annotations
from slipway_operator.core.text import Duration, Names, split_list

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WINDOW = re.compile(r"(?:([a-z,\s-]+?)\s+)?(\d{1,2}):([0-5]\d)\s*-\s*(\d{1,2}):([0-5]\d)")
_DAY = 24 * 60
# Two weeks, because a window that falls in the hour that daylight saving skips does not open that week.
_HORIZON = 15 * _DAY
WIDEST = 100
"""The most nodes that one rollout works on at once."""


class Window(NamedTuple):
    days: frozenset[int]
    """The days on which it opens. It may close on the next."""
    opens: int
    closes: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _WINDOW.fullmatch(text.strip().lower().replace("\N{EN DASH}", "-"))
        if match:
            opens, closes = (int(match[i]) * 60 + int(match[i + 1]) for i in (2, 4))
            if opens < _DAY and closes <= _DAY and opens != closes:
                return cls(_parse_days(match[1] or "mon-sun"), opens, closes)
        raise ValueError(f"{text!r} is not a window. Write it as Mon-Fri 22:00-04:00, and separate several with ;")

    def contains(self, local: datetime) -> bool:
        minute = local.hour * 60 + local.minute
        day = local.weekday()
        if self.opens < self.closes:
            return day in self.days and self.opens <= minute < self.closes
        return (day in self.days and minute >= self.opens) or ((day - 1) % 7 in self.days and minute < self.closes)


def _parse_days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        start = _day(first)
        end = _day(last or first)
        days.update((start + offset) % 7 for offset in range((end - start) % 7 + 1))
    return frozenset(days)


def _day(word: str) -> int:
    word = word.strip()
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(f"{word!r} is not a day. Use Mon, Tue, Wed, Thu, Fri, Sat or Sun")


def window_state(texts: Sequence[str], zone: str, now: datetime) -> tuple[bool, datetime | None]:
    """Whether a window is open now, and when that next changes. No windows means always open."""
    if not texts:
        return True, None
    windows = [Window.parse(text) for text in texts]
    timezone = ZoneInfo(zone)

    def is_open(moment: datetime) -> bool:
        local = moment.astimezone(timezone)
        return any(window.contains(local) for window in windows)

    start = now.astimezone(UTC).replace(second=0, microsecond=0)
    open_now = is_open(start)
    moments = (start + timedelta(minutes=step) for step in range(1, _HORIZON))
    return open_now, next((moment for moment in moments if is_open(moment) != open_now), None)


def _amount(value: object) -> int | str:
    match = re.fullmatch(r"(\d{1,6})\s*(%?)", str(value).strip())
    if not match or (match[2] and int(match[1]) > 100):
        raise ValueError(f"{value!r} is not a count or a percentage, such as 3 or 10%")
    return f"{int(match[1])}%" if match[2] else int(match[1])


def _positive(value: int | str) -> int | str:
    if value in (0, "0%"):
        raise ValueError("zero would let no node start. Use at least 1, or pause instead")
    return value


def _window(text: str) -> str:
    Window.parse(text)
    return text


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone. Use an IANA name, such as Europe/Berlin") from None
    return name


def _url(text: str) -> str:
    if text and not re.fullmatch(r"https?://[^\s@]+", text):
        raise ValueError("should start with http:// or https:// and hold no password")
    return text.rstrip("/")


def _overrides(names: list[str]) -> list[str]:
    for name in names:
        check, _, node = name.partition("/")
        if check not in get_args(Check) or not node:
            raise ValueError(f"{name!r} is not CHECK/NODE, where CHECK is one of {', '.join(get_args(Check))}")
    return names


NO_LIMIT = timedelta(days=365)
"""What a timeout of zero becomes, so that nothing which reads one can take it for "at once"."""

Check = Literal["control-plane", "agent", "command", "volumes", "hook", "health", "node", "resource", "cluster"]
"""The safety checks that a person may override for one node. A HealthCheck is health/NAME/NODE, or health/NAME."""
Timeout = Annotated[Duration, AfterValidator(lambda limit: limit or NO_LIMIT)]
Amount = Annotated[int | str, BeforeValidator(_amount)]
Url = Annotated[str, AfterValidator(_url)]
Gate = Literal["start", "canary", "zone", "stage", "node"]


def share(amount: int | str, of: int) -> int:
    """A percentage rounds down."""
    return amount if isinstance(amount, int) else int(amount.rstrip("%")) * of // 100


class Topic(StrEnum):
    """The headings under which `--help` lists flags, in their order."""

    NODES = "Which nodes"
    VISIT = "Packages and reboots"
    PACE = "Order and pace"
    WAY_BACK = "Trials and backups"
    DRAIN = "Drains"
    CHECKS = "Safety checks"
    TIMEOUTS = "Timeouts"
    RELEASES = "Releases and mirrors"
    KUBEADM = "kubeadm"
    AGENTS = "Agents"
    TEMPORAL = "Temporal"
    CLUSTER = "Which cluster"


@dataclass(frozen=True)
class Flag:
    """For `Annotated`: the option is also a flag of the `slipway` command. CRDs show nothing of this."""

    topic: Topic
    help: str
    value: str | None = None
    """What stands for its value in `--help`. A switch has none."""
    short: str = ""


class Policy(Model):
    """Which nodes go when, how many at once, and how long each wait may last."""

    PLANNED: ClassVar[frozenset[str]] = frozenset(
        {"canary", "canary_nodes", "exclude", "exclude_selector", "one_zone_at_a_time", "zone_label", "soft_taint"}
    )
    """Frozen with the plan. Every other field may change while the rollout runs."""

    canary: Annotated[Amount, Flag(Topic.PACE, "Do this many workers first, one at a time.", "N|N%")] = 0
    canary_nodes: Annotated[Names, Flag(Topic.PACE, "Use these nodes as the canaries.", "NODE,...")] = []
    exclude: Annotated[Names, Flag(Topic.NODES, "Leave these nodes out.", "NODE,...")] = []
    exclude_selector: Annotated[
        SelectorText, Flag(Topic.NODES, "Leave out the nodes with these labels.", "SELECTOR")
    ] = ""
    one_zone_at_a_time: Annotated[bool, Flag(Topic.PACE, "Finish each zone before the next begins.")] = False
    zone_label: Annotated[str, Flag(Topic.PACE, "The label that names a node's zone.", "LABEL")] = (
        "topology.kubernetes.io/zone"
    )
    soft_taint: Annotated[
        bool, Flag(Topic.DRAIN, "Steer evicted pods away from the nodes still to come. Default: on.")
    ] = True

    max_unavailable: Annotated[
        Annotated[Amount, AfterValidator(_positive)] | None,
        Flag(Topic.PACE, "How many nodes may be down at once. Default: work on one.", "N|N%"),
    ] = None
    failure_budget: Annotated[Amount, Flag(Topic.PACE, "How many workers may fail before it stops.", "N|N%")] = 0
    soak: Annotated[Duration, Flag(Topic.PACE, "How long the canaries must stay healthy, such as 10m.", "DURATION")] = (
        timedelta()
    )
    gates: Annotated[
        list[Gate],
        BeforeValidator(lambda value: split_list(value)),
        Flag(Topic.PACE, "Wait for approval at: start, canary, zone, stage, node.", "GATE,..."),
    ] = []
    window: Annotated[
        list[Annotated[str, AfterValidator(_window)]],
        BeforeValidator(lambda value: split_list(value, ";")),
        Flag(Topic.PACE, "Start nodes only then, such as 'Mon-Fri 22:00-04:00'. Repeatable.", "WINDOW"),
    ] = []
    time_zone: Annotated[
        str, AfterValidator(_time_zone), Flag(Topic.PACE, "The windows' time zone, such as Europe/Berlin.", "ZONE")
    ] = "UTC"

    drain_force: Annotated[bool, Flag(Topic.DRAIN, "Also evict pods that no controller manages.")] = False
    drain_delete_emptydir_data: Annotated[bool, Flag(Topic.DRAIN, "Also evict pods with emptyDir volumes.")] = False
    drain_grace_period: Annotated[
        Duration | None, Flag(Topic.DRAIN, "Replaces each pod's own grace period.", "DURATION")
    ] = None
    ignore_do_not_evict: Annotated[
        bool, Flag(Topic.DRAIN, "Also evict pods that are annotated against an autoscaler's evictions.")
    ] = False
    wait_for_pods: Annotated[
        SelectorText, Flag(Topic.DRAIN, "Let these pods finish rather than evict them.", "SELECTOR")
    ] = ""
    prometheus_url: Annotated[Url, Flag(Topic.CHECKS, "Where to send --prometheus-query.", "URL")] = ""
    prometheus_query: Annotated[
        str, Field(max_length=4000), Flag(Topic.CHECKS, "A node is healthy only when this returns something.", "QUERY")
    ] = ""

    lock_timeout: Annotated[Timeout, Flag(Topic.TIMEOUTS, "How long to wait for a node's turn.", "DURATION")] = (
        timedelta(hours=2)
    )
    agent_timeout: Annotated[Timeout, Flag(Topic.TIMEOUTS, "How long to wait for a node's agent.", "DURATION")] = (
        timedelta(minutes=15)
    )
    command_timeout: Annotated[
        Timeout, Flag(Topic.TIMEOUTS, "How long to wait for a command on a node.", "DURATION")
    ] = timedelta(hours=1)
    drain_timeout: Annotated[Timeout, Flag(Topic.TIMEOUTS, "How long a drain may take.", "DURATION")] = timedelta(
        minutes=15
    )
    ready_timeout: Annotated[
        Timeout, Flag(Topic.TIMEOUTS, "How long a node may take to become healthy.", "DURATION")
    ] = timedelta(minutes=15)
    detach_timeout: Annotated[
        Timeout, Flag(Topic.TIMEOUTS, "How long a reboot waits for the drained node's volumes to detach.", "DURATION")
    ] = timedelta(minutes=5)

    override: Annotated[
        Names,
        AfterValidator(_overrides),
        Flag(
            Topic.CHECKS,
            "Go on despite a safety check: control-plane, agent, command, volumes or node. "
            "Or hook/NAME, health/NAME, resource/NAME or cluster/NAME.",
            "CHECK/NODE,...",
        ),
    ] = []

    def gives_up_on(self, control_plane: str) -> bool:
        """A person has said that it is dead, so nothing waits for it."""
        return f"control-plane/{control_plane}" in self.override

    @model_validator(mode="after")
    def _query_is_usable(self) -> Self:
        if self.prometheus_query and not self.prometheus_url:
            raise ValueError("prometheus-query needs prometheus-url")
        if re.search(r"[<>=]\s*bool\b", self.prometheus_query):
            raise ValueError("prometheus-query passes when it returns anything, so `bool` would always pass. Drop it")
        return self

    def limit(self, nodes: int) -> int | None:
        """How many nodes of the cluster may be down, given the number in the stage. None: nobody is counting."""
        return None if self.max_unavailable is None else max(1, share(self.max_unavailable, nodes))


class ControlAnnotations(Model):
    """What people write to steer a rollout. The lists hold the tokens of the questions that they answer."""

    paused: bool = False
    cancel: bool = False
    approve: Names = []
    retry: Names = []
    skip: Names = []
    skip_node: Names = []
    confirmed_plan: str = ""
    """The id of the plan that a person reviewed. No other is frozen."""

    @classmethod
    def names(cls) -> set[str]:
        """As annotations spell them, without the prefix."""
        return {name.replace("_", "-") for name in cls.model_fields}

    def tokens(self, verb: str) -> list[str]:
        """Those that are answered with the verb. Only a fleet's controls know skip-cluster."""
        return list(getattr(self, verb.replace("-", "_"), ()))


class Options(Policy, ControlAnnotations):
    """An API adds options of its own by subclassing this, and naming those that are frozen in PLANNED."""

    ONCE_PLANNED: ClassVar[frozenset[str]] = frozenset()
    """No longer frozen, but part of the signature of plans that an earlier release stored."""

    @classmethod
    def of(cls, owner: Json, typed: Policy | None = None) -> Self:
        """`typed` holds the values of a kind that has fields for them. Annotations win."""
        known = {name.replace("_", "-"): name for name in cls.model_fields}
        given = user_annotations(owner)
        for key in sorted(given.keys() - known.keys()):
            raise BadInput(f"{PREFIX}{key}: unknown annotation.{did_you_mean(key, known) or ' Remove it.'}")
        annotated = {known[key]: value.strip() for key, value in given.items() if value.strip()}
        fields = {name: getattr(typed, name) for name in typed.model_fields_set} if typed else {}
        try:
            return cls.model_validate(fields | annotated)
        except ValidationError as error:
            problem = error.errors()[0]
            name = re.sub("[A-Z]", r"_\g<0>", str(problem["loc"][0])).lower() if problem["loc"] else ""
            where = f"{PREFIX}{name.replace('_', '-')}: " if name else PREFIX
            raise BadInput(where + advice_for(problem)) from None

    def policy(self) -> Policy:
        return Policy(**{name: getattr(self, name) for name in Policy.model_fields})

    def planned(self, also: frozenset[str] = frozenset()) -> Json:
        """The soft taint counts only where it was asked for, as in signatures from before it was the default."""
        given = self.model_dump(mode="json", include=set(self.PLANNED | also) - {"soft_taint"}, exclude_defaults=True)
        return given | ({"softTaint": True} if self.soft_taint and "soft_taint" in self.model_fields_set else {})
