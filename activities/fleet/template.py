"""From a FleetRollout's template to the resource in a member, and what is passed on to that while it runs."""

import json
import re

from slipway_operator.activities.fleet.members import Member
from slipway_operator.activities.fleet.models import FleetSpec, Template
from slipway_operator.activities.kubeadm import models as kubeadm
from slipway_operator.activities.kubeadm.options import KubeadmOptions
from slipway_operator.activities.node_rollout import models as node_rollout
from slipway_operator.core import controls
from slipway_operator.core.controls import hand_down
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.objects import annotate, dig, digest, fit
from slipway_operator.core.policy import ControlAnnotations
from slipway_operator.core.status import PREFIX, ROUTINE

KINDS = {kind.name: kind for kind in (kubeadm.OPERATION, node_rollout.NODE_ROLLOUT)}
FLEET_LABEL, FLEET_UID_LABEL = "fleet.slipway.dev/rollout", "fleet.slipway.dev/rollout-uid"
_HANDED = "fleet.slipway.dev/options"
_NOT_OPTIONS = ControlAnnotations.names() | {"taking-snapshot", "restored", "status", "progress"}
_OWN_WINDOW = "each member keeps its own window. Remove this, and run: slipway fleet add NAME --window WINDOW"


def spec_of(fleet: Json, *, exact: bool = False) -> FleetSpec:
    spec = parse(FleetSpec, fleet.get("spec", {}), at="spec", exact=exact)
    names = [stage.name for stage in spec.stages]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise BadInput(f"spec.stages[{index}].name: an earlier stage is called {name} too. Rename one.")
    _check(spec.template)
    return spec


def _check(template: Template) -> None:
    """Always exactly: the hub's CRD cannot know the template's fields, and a member would drop a mistyped one."""
    for name in sorted(template.options.keys() & _NOT_OPTIONS):
        raise BadInput(f"spec.template.options.{name}: this is not an option. Steer the FleetRollout itself.")
    for name in sorted(template.options.keys() & {"window", "time-zone"}):
        raise BadInput(f"spec.template.options.{name}: {_OWN_WINDOW}")
    if dig(template.spec, "policy", "window"):
        raise BadInput(f"spec.template.spec.policy.window: {_OWN_WINDOW}")
    if template.spec.get("paused"):
        raise BadInput("spec.template.spec.paused: remove this, and pause the FleetRollout itself.")
    resource = _as_resource(template)
    try:
        if template.kind == kubeadm.OPERATION.name:
            kubeadm.spec_of(resource, exact=True)
            KubeadmOptions.of(resource)
        else:
            node_rollout.spec_of(resource, exact=True)
            node_rollout.options_of(resource)
    except BadInput as error:
        placed = re.sub(r"(?m)^spec\b", "spec.template.spec", str(error))
        raise BadInput(placed.replace(PREFIX, "spec.template.options.", 1)) from None


def kind_of(fleet: Json) -> Kind:
    return KINDS[fleet["spec"]["template"]["kind"]]


def options_of(template: Template) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in template.options.items()}


def options_for(template: Template, member: Member, *, check: bool) -> dict[str, str]:
    """A check is the same rollout behind a gate that nobody opens, so it plans, runs preflight and stops."""
    return options_of(template) | member.options | ({"gates": "stage"} if check else {})


def resource_name(fleet: Ref, attempt: int, *, check: bool) -> str:
    """The digest keeps it clear of what another FleetRollout of the same name has left."""
    parts = [fit(fleet.name, 30), digest(fleet.uid, 5), "check" * check, str(attempt) * (attempt > 1)]
    return "-".join(filter(None, parts))


def manifest(fleet: Ref, name: str, template: Template, options: dict[str, str], *, check: bool) -> Json:
    labels = {FLEET_LABEL: fit(fleet.name, 63), FLEET_UID_LABEL: fleet.uid} | ({ROUTINE: "true"} if check else {})
    annotations = {PREFIX + key: value for key, value in options.items()} | {_HANDED: _spelt(options)}
    return KINDS[template.kind].new(name, labels=labels, annotations=annotations) | {"spec": template.spec}


def handing_on(resource: Json, options: dict[str, str] | None, *, paused: bool) -> dict[str, str | None]:
    return hand_down(resource, _HANDED, options, paused=paused)


def _spelt(options: dict[str, str]) -> str:
    return json.dumps(options, sort_keys=True)


def overrides_of(template: Template) -> list[str]:
    return controls.overrides_of(_as_resource(template))


def _as_resource(template: Template) -> Json:
    return annotate({PREFIX + name: value for name, value in options_of(template).items()}) | {"spec": template.spec}
