"""A policy as it was understood: its spec, the options that it hands to its rollouts, and the nodes that it claims."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from slipway_operator.activities.kubeadm.options import KubeadmOptions
from slipway_operator.activities.maintenance.models import PolicySpec, spec_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, labels_of, name_of
from slipway_operator.core.policy import ControlAnnotations, Policy
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import PREFIX, user_annotations

ROLLOUT_OPTIONS = frozenset(name.replace("_", "-") for name in Policy.model_fields)
_OF_ONE_OPERATION = ("purpose", "taking-snapshot", "restored", "selector", "control-plane-only")


@dataclass(frozen=True)
class Intent:
    spec: PolicySpec
    given: dict[str, str]
    """The options that were set, as annotations spell them, without the prefix."""
    options: KubeadmOptions

    @classmethod
    def of(cls, policy: Json, defaults: Mapping[str, str], *, exact: bool = False) -> Self:
        """The worker's defaults count, since a window or an exclusion among them binds the policy's rollouts."""
        spec, annotated = spec_of(policy, exact=exact), user_annotations(policy)
        for name in annotated.keys() & _OF_ONE_OPERATION:
            raise BadInput(f"{PREFIX}{name}: this belongs to a single Operation. Remove it.")
        typed = spec.policy.model_dump(mode="json", by_alias=False, exclude_unset=True, exclude_none=True)
        given = {name: value for name, value in defaults.items() if name in ROLLOUT_OPTIONS}
        given |= {name.replace("_", "-"): _as_annotation(name, value) for name, value in typed.items()}
        given |= {name: value for name, value in annotated.items() if value.strip()}
        options = KubeadmOptions.of(annotate({PREFIX + name: value for name, value in given.items()}))
        return cls(spec, {name: given[name] for name in given.keys() - ControlAnnotations.names()}, options)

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
