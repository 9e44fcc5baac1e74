"""The hub's members. Each is one Secret, which holds its kubeconfig and carries its labels."""

import base64
import json
from collections.abc import Sequence
from typing import Self

from slipway_operator.activities.fleet.models import MOST_CLUSTERS, ClusterStatus, FleetSpec
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import SECRET, ClusterRef
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotations_of, labels_of, name_of
from slipway_operator.core.text import some

MEMBER_LABEL = "fleet.slipway.dev/member"
KUBECONFIG = "kubeconfig"
_SECRET_PREFIX = "slipway-member-"
_ANNOTATIONS = {
    field: f"fleet.slipway.dev/{field.replace('_', '-')}"
    for field in ("cluster", "account", "own_worker", "window", "time_zone", "server", "agent_api_server")
}


class Member(Model):
    """It holds no credentials."""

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

    @classmethod
    def of(cls, secret: Json) -> Self:
        marks, labels = annotations_of(secret), labels_of(secret)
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


def access_to(member: str, namespace: str) -> ClusterRef:
    return ClusterRef(namespace=namespace, secrets=(secret_name(member),), key=KUBECONFIG)


def queue_suffix(member: str) -> str:
    """After the hub's own task queue, it names the member's."""
    return f".member.{member}"


def choose_clusters(spec: FleetSpec, members: Sequence[Member]) -> list[ClusterStatus]:
    known = {member.name: member for member in sorted(members, key=lambda member: member.name)}
    chosen: dict[str, str] = {}
    for index, stage in enumerate(spec.stages):
        at, names = f"spec.stages[{index}].clusters", stage.clusters
        if (selector := stage.cluster_selector) is not None:
            at = f"spec.stages[{index}].clusterSelector"
            names = [name for name, member in known.items() if selector.matches(member.labels)]
            if not names:
                raise BadInput(f"{at}: no member matches {selector}. To see their labels, run: slipway fleet list")
        for name in names:
            if name not in known:
                advice = did_you_mean(name, known) or f" To add it, run: slipway fleet add {name} --context CONTEXT"
                raise BadInput(f"{at}: {name} is not a member of this fleet.{advice}")
            if name in chosen:
                raise BadInput(f"{at}: {name} is already in the stage {chosen[name]}. A cluster goes in one stage.")
            chosen[name] = stage.name
    if len(chosen) > MOST_CLUSTERS:
        raise BadInput(f"spec.stages: there are {len(chosen)} clusters, and the limit is {MOST_CLUSTERS}. Split it.")
    for cluster in {known[name].cluster for name in chosen} - {""}:
        if len(twins := [name for name in chosen if known[name].cluster == cluster]) > 1:
            raise BadInput(f"spec.stages: the members {some(twins)} are one cluster. Remove all but one.")
    return [ClusterStatus(name=name, stage=stage) for name, stage in chosen.items()]
