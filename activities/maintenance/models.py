"""MaintenancePolicy: what people ask for, how that is understood, and what the policy remembers in its status."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import dig, digest, labels_of, name_of
from slipway_operator.core.packages import Wanted
from slipway_operator.core.policy import ControlAnnotations, Policy
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import PREFIX, ObservedStatus, user_annotations, with_options
from slipway_operator.core.text import Duration, count, format_duration
from slipway_operator.core.versions import VersionOrMinor, suffix_of

MAINTENANCE_POLICY = Kind(
    api_version="slipway.dev/v1alpha1", name="MaintenancePolicy", plural="maintenancepolicies", namespaced=False
)
_SHORTEST_INTERVAL = timedelta(seconds=5)
ROLLOUT_OPTIONS = frozenset(name.replace("_", "-") for name in Policy.model_fields)
_FOR_CHECKS = frozenset({"exclude-selector", "agent-timeout", "command-timeout"})
_OF_ONE_OPERATION = ("purpose", "taking-snapshot", "restored", "selector", "control-plane-only", "package-pins")
_FIELDS = {"packages": "spec.packages", "reboot": "spec.reboot: IfRequired"}
MOST_LISTED = 200


def _interval(interval: timedelta) -> timedelta:
    if interval < _SHORTEST_INTERVAL:
        raise ValueError("is too short. The least is 5s, and 1h suits most clusters")
    return interval


def _margin(margin: timedelta) -> timedelta:
    if not margin:
        raise ValueError("zero would let the certificates expire first. Give a margin, such as 30d")
    return margin


def _release(version: str) -> str:
    if suffix := suffix_of(version):
        raise ValueError(f"releases cannot be ordered by a suffix such as {suffix}. Leave it out")
    return version


class PolicySpec(Model):
    """What to keep true of which nodes."""

    kubernetes_version: Annotated[VersionOrMinor, AfterValidator(_release)] | None = Field(
        default=None, description="Such as v1.34.3, or v1.34 to follow its patches."
    )
    packages: Wanted = Field(
        default=[], description="The system's packages to keep up to date: all, security, NAME or NAME=VERSION."
    )
    reboot: Literal["Never", "IfRequired"] = Field(default="Never", description="Whether to reboot the nodes that ask.")
    renew_certificates_within: Annotated[Duration, AfterValidator(_margin)] | None = Field(
        default=None, description="Renew the control planes' certificates this long before they expire, such as 30d."
    )
    check_interval: Annotated[Duration, AfterValidator(_interval)] = Field(
        default=timedelta(hours=1), description="How often to ask the mirror and the nodes. The least is 5s."
    )
    node_selector: LabelSelector = LabelSelector()
    suspend: bool = Field(default=False, description="Start nothing, and pause the rollout in hand.")
    history_limit: int = Field(default=3, ge=0, le=100, description="How many finished rollouts to keep.")
    policy: Policy = Policy()

    @property
    def kept(self) -> str:
        margin = self.renew_certificates_within
        duties = {
            f"Kubernetes at {self.kubernetes_version}": self.kubernetes_version,
            f"packages up to date ({', '.join(self.packages)})": self.packages,
            "nodes rebooted when they ask": self.reboot != "Never",
            f"certificates good for {format_duration(margin or timedelta())}": margin,
        }
        return "; ".join(duty for duty, is_asked in duties.items() if is_asked)


class Work(StrEnum):
    UPGRADE = "upgrade"
    RENEW = "renew"
    PACKAGES = "packages"
    REBOOT = "reboot"
    CHECK_CERTIFICATES = "check-certs"
    CHECK_PACKAGES = "check-packages"
    CHECK_REBOOTS = "check-reboots"

    @property
    def is_check(self) -> bool:
        return self in (Work.CHECK_CERTIFICATES, Work.CHECK_PACKAGES, Work.CHECK_REBOOTS)


EXTRAS = (Work.PACKAGES, Work.REBOOT)
"""The work that a rollout takes along, and does in the drains that it makes anyway."""


class Occasion(Model):
    """When something was last done, and for which generation of the policy."""

    time: datetime
    generation: int


class LastUpgrade(Occasion):
    version: str
    start_time: datetime


class NodeCheck(Occasion):
    """Which nodes need some work, by the last check and the rollouts since."""

    required: list[str] = Field(default=[], description=f"The first {MOST_LISTED} nodes that need it, by name.")
    more: int = Field(default=0, description="How many further nodes need it, at most.")
    tried: bool = Field(default=False, description="A rollout has left some out since.")
    doubts: list[str] = Field(default=[], description="Which nodes could not tell, and why.")

    def may_require(self, node: str) -> bool:
        """A node that comes after the last one listed finds out in the rollout, which spares it if it can."""
        return node in self.required or bool(self.more and self.required and node > self.required[-1])

    def listing(self, nodes: Collection[str]) -> Self:
        return self.but(required=sorted(nodes)[:MOST_LISTED], more=max(0, len(nodes) - MOST_LISTED))

    @property
    def names(self) -> str:
        others = len(self.required[5:]) + self.more
        return ", ".join(self.required[:5]) + (f" and {count(others, 'other node')}" if others else "")


class PackageCheck(NodeCheck):
    updates: str = Field(default="", description="Some of the packages that have updates.")
    kept_back: str = Field(default="", description="Some whose updates are left out, as when they are held.")

    @property
    def in_words(self) -> str:
        return f"Package updates are pending on {self.names}: {self.updates}."


class CertificateCheck(Occasion):
    expiry: datetime | None = Field(default=None, description="The earliest, among authorities too.")
    renewable_expiry: datetime | None = Field(default=None, description="The earliest that kubeadm can renew.")
    renewable: list[str] = Field(default=[], description="Set when an external CA signs the others.")


class Halt(Model):
    """Stops every kind of work. It is taken in as a trouble of each."""

    reason: str
    message: str
    generation: int
    token: str


class Trouble(Model):
    """What holds back one kind of work, on some nodes or on all."""

    work: Work
    reason: str
    message: str
    nodes: list[str] = Field(default=[], description="Empty for all nodes.")
    tries: int = Field(default=0, description="How often it has failed after the node was taken in hand.")
    time: datetime | None = Field(default=None, description="Set if it is tried again, one check interval later.")
    number: int = Field(default=0, description="Of the rollout or check that failed.")
    request: str = Field(default="", description="A digest of what the work goes by. An edit to that ends the trouble.")
    token: str = ""
    is_extra: bool = Field(default=False, description="The work was only taken along by a rollout that was stopped.")


class Visit(Model):
    """Some of the nodes that one rollout changed."""

    work: Work
    time: datetime
    version: str = Field(default="", description="Of Kubernetes, or a digest of the packages' versions.")
    nodes: list[str] = []


class SeenRollback(Model):
    operation: str
    version: str = Field(default="", description="What the policy named when it happened.")
    released: bool = Field(default=False, description="A person has retried the policy since.")


class Memory(Model):
    """All that a policy knows beyond the cluster itself, so that any run of its workflow can go on from it."""

    started: int = Field(default=0, description="The number of the last rollout or check that was started.")
    started_work: Work | None = None
    started_extras: list[Work] = []
    concluded: int = Field(default=0, description="The number of the last one whose result was taken in.")
    last_upgrade: LastUpgrade | None = None
    packages: PackageCheck | None = None
    reboots: NodeCheck | None = None
    certificates: CertificateCheck | None = None
    just_renewed: bool = False
    halt: Halt | None = None
    troubles: list[Trouble] = []
    obstacles: list[Trouble] = Field(default=[], description="Those that the last look at the cluster found.")
    apart: list[Work] = Field(default=[], description="It has got in a rollout's way, so the next goes without it.")
    visits: list[Visit] = Field(default=[], description="By these it tells that work keeps coming back.")
    rollbacks: list[SeenRollback] = []
    named_version: str = Field(default="", description="spec.kubernetesVersion, as it was last seen.")

    def check_for(self, work: Work) -> NodeCheck | None:
        return self.packages if work == Work.PACKAGES else self.reboots

    def revising(self, work: Work, **changes: object) -> Self:
        """With changes to what the last check found of packages or of reboots, if there has been one."""
        check = self.check_for(work)
        return self.but(**{"packages" if work == Work.PACKAGES else "reboots": check and check.but(**changes)})


class PolicyStatus(ObservedStatus, Memory):
    phase: str = ""
    active: str = Field(default="", description="The rollout or check in hand.")
    target_version: str = ""
    last_check_time: str = ""
    next_check_time: str = ""


def spec_of(policy: Json, *, exact: bool = False) -> PolicySpec:
    spec = parse(PolicySpec, policy.get("spec", {}), at="spec", exact=exact)
    if not (spec.kubernetes_version or spec.packages or spec.renew_certificates_within) and spec.reboot == "Never":
        raise BadInput(
            "spec: there is nothing to keep up. Set kubernetesVersion, packages, reboot or renewCertificatesWithin."
        )
    return spec


def memory_of(policy: Json) -> Memory:
    return Memory.model_validate(dig(policy, "status", default={}))


def facts_of(policy: Json) -> dict[str, str]:
    """For `slipway status` and the Temporal UI."""
    try:
        kept = spec_of(policy).kept
    except BadInput:
        kept = ""
    times = [dig(policy, "status", f"{which}CheckTime", default="").replace("T", " ") for which in ("last", "next")]
    is_busy = dig(policy, "status", "active")
    return {
        "Keeps": kept,
        "Last check": times[0] or "none yet",
        "Next check": "after the work in hand" if is_busy else times[1],
    }


def certificate_expiry(policy: Json) -> float | None:
    expiry = dig(policy, "status", "certificates", "expiry")
    return datetime.fromisoformat(expiry).timestamp() if expiry else None


def crd() -> Json:
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        Column("Version", ".status.targetVersion"),
        Column("Ready", f"{ready}.status"),
        Column("Reason", f"{ready}.reason"),
        Column("Active", ".status.active"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(MAINTENANCE_POLICY, PolicySpec, PolicyStatus, columns=columns, names={"shortNames": ["mpol"]})


@dataclass(frozen=True)
class Intent:
    spec: PolicySpec
    given: dict[str, str]
    """The options that were set, as annotations spell them, without the prefix."""
    options: KubeadmOptions
    own: dict[str, str] = field(default_factory=dict)
    """Those of `given` that the policy sets itself."""

    @classmethod
    def of(cls, policy: Json, defaults: Mapping[str, str], *, exact: bool = False) -> Self:
        """The worker's defaults count, since a window or an exclusion among them binds the policy's rollouts."""
        annotated = user_annotations(policy)
        for name in sorted(annotated.keys() & _FIELDS):
            raise BadInput(f"{PREFIX}{name}: a policy has a field for this. Remove it, and set {_FIELDS[name]}.")
        spec = spec_of(policy, exact=exact)
        for name in annotated.keys() & _OF_ONE_OPERATION:
            raise BadInput(f"{PREFIX}{name}: this belongs to a single Operation. Remove it.")
        typed = spec.policy.model_dump(mode="json", by_alias=False, exclude_unset=True, exclude_none=True)
        own = {name.replace("_", "-"): _as_annotation(name, value) for name, value in typed.items()}
        own |= {name: value for name, value in annotated.items() if value.strip()}
        given = {name: value for name, value in defaults.items() if name in ROLLOUT_OPTIONS} | own
        options = KubeadmOptions.of(with_options(given))
        return cls(spec, {name: given[name] for name in given.keys() - ControlAnnotations.names()}, options, own)

    def goal(self, work: Work) -> str:
        """The field of the spec that asks for the work. Empty if it is switched off."""
        if work == Work.UPGRADE:
            return self.spec.kubernetes_version or ""
        if work in (Work.PACKAGES, Work.CHECK_PACKAGES):
            return ",".join(self.spec.packages)
        if work in (Work.REBOOT, Work.CHECK_REBOOTS):
            return "" if self.spec.reboot == "Never" else self.spec.reboot
        return str(self.spec.renew_certificates_within or "")

    def options_for(self, work: Work) -> dict[str, str]:
        """Each work gets only what it uses, so that a mistake in an upgrade's option stops no other."""
        usable = ROLLOUT_OPTIONS | {"binary-dir"} if work == Work.RENEW else ROLLOUT_OPTIONS
        taken = _FOR_CHECKS if work.is_check else self.given.keys() if work == Work.UPGRADE else usable
        return {name: value for name, value in self.given.items() if name in taken}

    def request(self, work: Work) -> str:
        """Changes when a person edits anything that the work goes by."""
        options = {name: self.own[name] for name in self.own.keys() & {*self.options_for(work), "exclude"}}
        return digest([self.goal(work), self.spec.node_selector.wire(), options], 8)

    @cached_property
    def _excluded(self) -> LabelSelector | None:
        return LabelSelector.parse(self.options.exclude_selector) if self.options.exclude_selector else None

    def claims(self, node: Json) -> bool:
        labels = labels_of(node)
        excluded = name_of(node) in self.options.exclude or (self._excluded and self._excluded.matches(labels))
        return self.spec.node_selector.matches(labels) and not excluded


def _as_annotation(name: str, value: object) -> str:
    if isinstance(value, list):
        return (";" if name == "window" else ",").join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
