"""FleetRollout, whose status is also the record that a new workflow goes on from, and the hub's members."""

import base64
import json
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Literal, Self

from pydantic import Field, model_validator

from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import SECRET, Kind
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotations_of, labels_of, name_of
from slipway_operator.core.policy import Amount
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import ObservedStatus, Question
from slipway_operator.core.text import Duration

FLEET_ROLLOUT = Kind(api_version="slipway.dev/v1alpha1", name="FleetRollout", plural="fleetrollouts", namespaced=False)
FINALIZER = "slipway.dev/fleet"
NAME_PATTERN = "^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$"
MOST_CLUSTERS = 200
"""They share one status, which must fit in etcd."""
MEMBER_LABEL = "fleet.slipway.dev/member"
KUBECONFIG = "kubeconfig"
_SECRET_PREFIX = "slipway-member-"
_ANNOTATIONS = {
    field: f"fleet.slipway.dev/{field.replace('_', '-')}"
    for field in (
        *("cluster", "account", "own_worker", "window", "time_zone", "server", "agent_api_server"),
        *("token_renews", "token_expires"),
    )
}


class FleetTemplate(Model):
    """The resource that each cluster gets."""

    kind: Literal["Operation", "NodeRollout", "Reconfiguration"]
    spec: Json
    options: dict[str, str | int | bool] = Field(
        default={}, description="Its slipway.dev/ annotations, without that prefix."
    )


class FleetStage(Model):
    name: str = Field(pattern=NAME_PATTERN)
    clusters: list[str] = Field(default=[], description="Members by name, in the order in which they start.")
    cluster_selector: LabelSelector | None = Field(default=None, description="Members by their labels.")
    max_concurrent: Amount = Field(default=1, description="How many clusters change at once: a count or a percentage.")
    failure_budget: Amount = Field(default=0, description="How many may have failed while others still start.")
    soak: Duration = Field(default=timedelta(), description="How long the clusters must stay healthy afterwards.")
    approval: bool = Field(default=False, description="Wait for a person before the stage begins.")

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if bool(self.clusters) == (self.cluster_selector is not None):
            raise ValueError("give either clusters or a clusterSelector")
        if self.max_concurrent in (0, "0%"):
            raise ValueError("a maxConcurrent of zero would let no cluster start. Use at least 1, or pause instead")
        return self


class FleetSpec(Model):
    """What to do, and to which clusters in which order. It runs once."""

    template: FleetTemplate
    stages: list[FleetStage] = Field(min_length=1)


class ClusterState(StrEnum):
    """How far a cluster has come. A failure or an outage leaves this as it is."""

    PENDING = "Pending"
    CHECKING = "Checking"
    CHECKED = "Checked"
    RUNNING = "Running"
    APPLIED = "Applied"
    SOAKING = "Soaking"
    SUCCEEDED = "Succeeded"
    SKIPPED = "Skipped"
    CANCELLED = "Cancelled"


class Outage(Model):
    cause: str
    since: datetime
    lasting: bool = Field(default=False, description="It is no brief restart, so a person may skip the cluster.")


class ClusterStatus(Model):
    name: str
    stage: str
    state: ClusterState = ClusterState.PENDING
    cluster: str = Field(default="", description="The start of its kube-system's uid, since a name can be used again.")
    attempt: int = 1
    plan: str = Field(default="", description="What its check found to do.")
    releases: list[str] = Field(default=[], description="Those on its way, for an upgrade.")
    warnings: list[str] = []
    resource: str = Field(default="", description="The name of its rollout in the cluster.")
    uid: str = ""
    done: int = 0
    total: int = 0
    waiting_for: str = ""
    message: str = ""
    failed: bool = False
    questions: list[Question] = []
    relayed: bool = Field(default=False, description="The questions are its resource's, and answers are passed on.")
    outage: Outage | None = None
    window_closed: bool = False
    leaving: bool = Field(default=False, description="It was skipped, and its resource is being stopped.")
    abandoned: bool = Field(default=False, description="It was out of reach when its resource was to be stopped.")
    as_found: bool = Field(default=False, description="What was changed is gone, so a retry soaks what is there.")
    old_software: list[str] = Field(default=[], description="A changed node that reports one was rolled back.")
    problems_before: list[str] = Field(default=[], description="The soak does not hold these against the change.")
    soak_from: str = Field(default="", description="The cluster's latest change to a node when the soak began.")
    soaked_seconds: int = Field(default=0, description="For how long it has been seen to be healthy.")


class FleetStatus(ObservedStatus):
    phase: str = ""
    progress: str = ""
    waiting_for: str = ""
    releases: list[str] = Field(default=[], description="For an upgrade, the patch of each minor. Chosen once.")
    begun_stages: list[str] = []
    stopped: bool = Field(default=False, description="A cancellation has been seen, and cannot be taken back.")
    clusters: list[ClusterStatus] = Field(default=[], description="In the order of their stages. Chosen once.")


def crd() -> Json:
    columns = [
        Column("Phase", ".status.phase"),
        Column("Done", ".status.progress"),
        Column("Waiting for", ".status.waitingFor"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(FLEET_ROLLOUT, FleetSpec, FleetStatus, columns=columns, names={"shortNames": ["fro"]})


class Member(Model):
    """A member as its Secret describes it, without the kubeconfig that the Secret also holds."""

    name: str
    labels: dict[str, str] = {}
    cluster: str = ""
    """The start of its kube-system's uid."""
    account: str = ""
    own_worker: bool = False
    window: str = ""
    time_zone: str = ""
    server: str = ""
    """Set when the hub reaches it at another address than the person who added it."""
    agent_api_server: str = ""
    token_renews: str = ""
    token_expires: str = ""
    """Both are times, and are empty for the permanent token that an earlier release stored."""

    @classmethod
    def of(cls, secret: Json) -> Self:
        marks = annotations_of(secret)
        labels = labels_of(secret)
        labels.pop(MEMBER_LABEL, None)
        given: Json = {field: marks.get(key, "") for field, key in _ANNOTATIONS.items()}
        given["own_worker"] = given["own_worker"] == "true"
        return cls(name=name_of(secret).removeprefix(_SECRET_PREFIX), labels=labels, **given)

    def secret(self, namespace: str, kubeconfig: Json) -> Json:
        values = dict(self) | {"own_worker": "true" if self.own_worker else ""}
        head = SECRET.new(
            secret_name(self.name),
            namespace,
            labels=self.labels | {MEMBER_LABEL: "true"},
            annotations={key: values[field] for field, key in _ANNOTATIONS.items() if values[field]},
        )
        return head | {"data": {KUBECONFIG: base64.b64encode(json.dumps(kubeconfig).encode()).decode()}}

    @staticmethod
    def cleared() -> dict[str, None]:
        """For a merge patch that drops every setting which it does not give."""
        return dict.fromkeys(_ANNOTATIONS.values())

    @property
    def options(self) -> dict[str, str]:
        return {name: value for name, value in (("window", self.window), ("time-zone", self.time_zone)) if value}


def secret_name(member: str) -> str:
    return _SECRET_PREFIX + member


def is_member(secret: Json) -> bool:
    return MEMBER_LABEL in labels_of(secret) and name_of(secret).startswith(_SECRET_PREFIX)
