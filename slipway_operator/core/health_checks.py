"""HealthCheck: a CEL expression over other resources, which must hold before a node starts and after it returns."""

from datetime import timedelta
from typing import Self

from pydantic import Field, model_validator

from slipway_operator.core.commands import NODE_NAME
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET, Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import name_of
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.text import Duration, format_duration

HEALTH_CHECK = Kind(api_version="slipway.dev/v1alpha1", name="HealthCheck", plural="healthchecks", namespaced=False)
READER_ROLE = "slipway-health-checks"
READER_LABEL = "slipway.dev/aggregate-to-health-checks"
"""The worker gets the rules of every ClusterRole on which this is "true"."""
LONGEST_EXPRESSION = 4096
MOST_CHECKS = 20
MOST_OBJECTS = 5000

_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_NAME_PART = r"[A-Za-z0-9]|\$\(NODE_NAME\)"


class Target(Model):
    """The objects to judge: one by name, or all that the selector matches."""

    api_version: str = Field(pattern=rf"^({_LABEL}(\.{_LABEL})*/)?v[a-z0-9]+$", description="Such as ceph.rook.io/v1.")
    resource: str = Field(pattern=f"^{_LABEL}$", description="The plural that RBAC uses, such as cephclusters.")
    namespace: str = Field(default="", pattern=f"^({_LABEL})?$", description="Without it, every namespace.")
    name: str = Field(
        default="",
        pattern=f"^(({_NAME_PART})({_NAME_PART}|[._:-])*)?$",
        description="$(NODE_NAME) stands for the node's name, here and in the selector's values.",
    )
    selector: LabelSelector = LabelSelector()

    @model_validator(mode="after")
    def _is_allowed(self) -> Self:
        if self.kind.qualified == SECRET.qualified:
            raise ValueError("a HealthCheck may not read Secrets. Judge the resource that uses them")
        if self.name and str(self.selector):
            raise ValueError("give a name or a selector, not both")
        return self

    @property
    def kind(self) -> Kind:
        """Good for requests. Only discovery knows its real name and scope."""
        return Kind(api_version=self.api_version, name=self.resource, plural=self.resource)

    def name_for(self, node: str) -> str:
        return self.name.replace(NODE_NAME, node)

    def labels_for(self, node: str) -> str:
        return str(self.selector).replace(NODE_NAME, node)

    def describe(self, node: str = NODE_NAME) -> str:
        labels = self.labels_for(node)
        which = self.name_for(node) or (labels and f"with {labels}")
        return " ".join(filter(None, (self.kind.qualified, which, self.namespace and f"in {self.namespace}")))


class HealthCheckSpec(Model):
    """What must hold before a rollout starts on a selected node, after it has returned it, and through a soak."""

    node_selector: LabelSelector = LabelSelector()
    target: Target
    expression: str = Field(
        min_length=1,
        max_length=LONGEST_EXPRESSION,
        description="CEL that must be true of every target. Its variables are object, nodeName and now.",
    )
    stable_for: Duration = Field(
        default=timedelta(), description="How long it must hold without a break after a node has returned."
    )

    @property
    def names_the_node(self) -> bool:
        return "nodeName" in self.expression or NODE_NAME in self.target.describe()


class PlannedCheck(Model):
    name: str
    spec: HealthCheckSpec
    only_on: list[str] | None = None
    """None: every node of the plan."""

    def guards(self, node: str) -> bool:
        return self.only_on is None or node in self.only_on

    def is_overridden(self, node: str, overrides: list[str]) -> bool:
        return f"health/{self.name}" in overrides or f"health/{self.name}/{node}" in overrides

    def describe(self) -> str:
        spec = self.spec
        nodes = "" if self.only_on is None else f", for nodes with {spec.node_selector}"
        stable = f", stable for {format_duration(spec.stable_for)}" if spec.stable_for else ""
        return f"{self.name}: {spec.target.describe()}{nodes}{stable}\n  {' '.join(spec.expression.split())}"


def checks_for(objects: list[Json], labels: dict[str, dict[str, str]]) -> list[PlannedCheck]:
    """Those that select any of the nodes whose `labels` are given. One that cannot be understood stops the planning."""
    checks = []
    for obj in sorted(objects, key=name_of):
        try:
            spec = parse(HealthCheckSpec, obj.get("spec", {}), at="spec")
        except BadInput as error:
            raise BadInput(f"healthcheck/{name_of(obj)}: {error}") from None
        if nodes := sorted(node for node in labels if spec.node_selector.matches(labels[node])):
            only_on = None if len(nodes) == len(labels) else nodes
            checks.append(PlannedCheck(name=name_of(obj), spec=spec, only_on=only_on))
    if len(checks) > MOST_CHECKS:
        raise BadInput(f"{len(checks)} HealthChecks select these nodes, and the limit is {MOST_CHECKS}. Merge some.")
    return checks


def crd() -> Json:
    columns = [
        Column("Resource", ".spec.target.resource"),
        Column("Target", ".spec.target.name"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(HEALTH_CHECK, HealthCheckSpec, None, columns=columns)
