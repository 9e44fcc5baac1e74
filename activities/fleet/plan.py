"""From a FleetRollout's spec to the clusters that it takes in, and to the resource that each of them gets."""

import json
import re
from collections.abc import Sequence

from slipway_operator.activities.fleet.models import MOST_CLUSTERS, ClusterStatus, FleetSpec, FleetTemplate, Member
from slipway_operator.activities.kubeadm import models as kubeadm
from slipway_operator.activities.kubeadm.models import KubeadmOptions, refuse_misplaced_options
from slipway_operator.activities.node_rollout import models as node_rollout
from slipway_operator.activities.reconfigure import models as reconfigure
from slipway_operator.activities.rollout.visit.models import PINS_OPTION
from slipway_operator.core import controls
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.objects import dig, digest, fit
from slipway_operator.core.policy import ControlAnnotations
from slipway_operator.core.status import PREFIX, ROUTINE, with_options
from slipway_operator.core.text import some

RECORD_KINDS = {
    kubeadm.OPERATION: kubeadm.TASK,
    node_rollout.NODE_ROLLOUT: node_rollout.RECORD,
    reconfigure.RECONFIGURATION: node_rollout.RECORD,
}
KINDS = {kind.name: kind for kind in RECORD_KINDS}
FLEET_LABEL = "fleet.slipway.dev/rollout"
FLEET_UID_LABEL = "fleet.slipway.dev/rollout-uid"
HUB_LABEL = "fleet.slipway.dev/hub"
"""The hub's account. A member may have two hubs, and each knows only its own FleetRollouts."""
_HANDED = "fleet.slipway.dev/options"
_NOT_OPTIONS = ControlAnnotations.names() | {"taking-snapshot", "restored", "status", "progress", PINS_OPTION}
_OWN_WINDOW = "each member keeps its own window. Remove this, and run: slipway fleet add NAME --window WINDOW"


def spec_of(fleet: Json, *, exact: bool = False) -> FleetSpec:
    spec = parse(FleetSpec, fleet.get("spec", {}), at="spec", exact=exact)
    names = [stage.name for stage in spec.stages]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise BadInput(f"spec.stages[{index}].name: an earlier stage is called {name} too. Rename one.")
    _check(spec.template)
    return spec


def _check(template: FleetTemplate) -> None:
    """Unknown fields are always refused: the hub's CRD cannot check them, and a member would drop a mistyped one."""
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
            refuse_misplaced_options(kubeadm.spec_of(resource, exact=True), KubeadmOptions.of(resource))
        else:
            models = reconfigure if template.kind == reconfigure.RECONFIGURATION.name else node_rollout
            models.spec_of(resource, exact=True)
            models.options_of(resource)
    except BadInput as error:
        placed = re.sub(r"(?m)^spec\b", "spec.template.spec", str(error))
        raise BadInput(placed.replace(PREFIX, "spec.template.options.", 1)) from None


def kind_of(fleet: Json) -> Kind:
    return KINDS[fleet["spec"]["template"]["kind"]]


def options_of(template: FleetTemplate) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in template.options.items()}


def options_for(template: FleetTemplate, member: Member, *, check: bool) -> dict[str, str]:
    """A check is the same rollout behind a gate that nobody opens, so it plans, runs preflight and stops."""
    return options_of(template) | member.options | ({"gates": "stage"} if check else {})


def resource_name(fleet: Ref, attempt: int, *, check: bool) -> str:
    """The name in a member. Its digest tells it from what an earlier FleetRollout of the same name has left."""
    parts = [fit(fleet.name, 30), digest(fleet.uid, 5), "check" * check, str(attempt) * (attempt > 1)]
    return "-".join(filter(None, parts))


def manifest_for(fleet: Ref, name: str, template: FleetTemplate, options: dict[str, str], *, check: bool) -> Json:
    labels = {FLEET_LABEL: fit(fleet.name, 63), FLEET_UID_LABEL: fleet.uid} | ({ROUTINE: "true"} if check else {})
    annotations = handing_on({}, options, paused=False)
    # Adopting edits disturbs no node, so no gate would hold it back.
    held_back = {"checkOnly": True} if check and template.spec.get("adoptEdits") else {}
    return KINDS[template.kind].new(name, labels=labels, annotations=annotations) | {"spec": template.spec | held_back}


def hub_mark(member: Member) -> Json:
    return {"metadata": {"labels": {HUB_LABEL: member.account}}} if member.account else {}


def handing_on(resource: Json, options: dict[str, str] | None, *, paused: bool) -> dict[str, str | None]:
    return controls.hand_down(resource, _HANDED, options, paused=paused)


def overrides_of(template: FleetTemplate) -> list[str]:
    return controls.overrides_of(_as_resource(template))


def packages_of(template: FleetTemplate) -> list[str]:
    resource = _as_resource(template)
    is_rollout = template.kind == node_rollout.NODE_ROLLOUT.name
    return (node_rollout.spec_of(resource) if is_rollout else KubeadmOptions.of(resource)).packages


def _as_resource(template: FleetTemplate) -> Json:
    return with_options(options_of(template)) | {"spec": template.spec}


def choose_clusters(spec: FleetSpec, members: Sequence[Member]) -> list[ClusterStatus]:
    known = {member.name: member for member in sorted(members, key=lambda member: member.name)}
    chosen: dict[str, str] = {}
    for index, stage in enumerate(spec.stages):
        at = f"spec.stages[{index}].clusters"
        names = stage.clusters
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
