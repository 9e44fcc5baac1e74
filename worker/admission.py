"""What the API server enforces beyond RBAC: who may choose what runs on a node, and whose tasks an agent takes."""

from collections.abc import Sequence

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, MEMBER_LABEL
from slipway_operator.activities.fleet.plan import KINDS
from slipway_operator.activities.kubeadm.models import OPERATION, KubeadmOptions
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.reconfigure.models import RECONFIGURATION, ReconfigurationSpec
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.activities.rollout.visit.models import PACKAGES_OPTION, PINS_OPTION
from slipway_operator.core.agent_pods import AGENT_ACCOUNT
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import SECRET, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK
from slipway_operator.core.packages import ALL, SECURITY
from slipway_operator.core.rbac import (
    ADMISSION_BINDING,
    ADMISSION_POLICY,
    CHOOSES_PROGRAMS,
    COMMANDS_POLICY,
    COMMANDS_ROLE,
    FLEET_POLICY,
    RUN_COMMANDS,
)
from slipway_operator.core.status import PREFIX

_NODE_OF_TOKEN = "authentication.kubernetes.io/node-name"


def policies(namespace: str) -> list[Json]:
    return [*_commands(), *_agent_confinement(namespace), *_health_check_targets(), *_fleet_rollouts()]


def _commands() -> list[Json]:
    """Only writes that set or change such a field are checked, so anyone may still pause, retry or cancel."""
    right = RUN_COMMANDS.kind
    verb = RUN_COMMANDS.verbs[0]
    allowed = _may(verb, right)
    has_steps = "object.?spec.?steps.orValue([]).size() > 0"
    guarded = [
        (
            NODE_ROLLOUT,
            "spec.steps",
            f"{has_steps} && ({_changed('?spec.?steps')} || {_changed('?spec.?nodeSelector')})",
        ),
        (NODE_HOOK, "spec", _changed("?spec")),
    ]
    # A flag or a volume of a static pod is as good as a command. So is the right to apply an edited ConfigMap.
    asked = [field.alias for name, field in ReconfigurationSpec.model_fields.items() if name != "policy"]
    guarded.append((RECONFIGURATION, "spec", " || ".join(_changed(f"?spec.?{field}") for field in asked)))
    guarded += [(RECONFIGURATION, PREFIX + option, _sets(option)) for option in ("binary-dir", "kubeadm-patches")]
    for option in CHOOSES_PROGRAMS:
        guarded += [(kind, PREFIX + option, _sets(option)) for kind in (OPERATION, MAINTENANCE_POLICY)]
    names = _names_packages("object.?spec.?packages.orValue([])")
    when = f"{names} && ({_changed('?spec.?packages')} || {_changed('?spec.?nodeSelector')})"
    guarded += [(kind, "A name in spec.packages", when) for kind in (NODE_ROLLOUT, MAINTENANCE_POLICY)]
    path = _annotation(PACKAGES_OPTION)
    names = _names_packages(f"object.{path}.orValue('').split(',')")
    when = f"{names} && ({_changed(path)} || {_changed(_annotation('selector'))})"
    guarded += [(kind, f"A name in {PREFIX}{PACKAGES_OPTION}", when) for kind in (OPERATION, MAINTENANCE_POLICY)]
    guarded += [
        (kind, PREFIX + PINS_OPTION, _sets(PINS_OPTION)) for kind in (OPERATION, NODE_ROLLOUT, MAINTENANCE_POLICY)
    ]
    checks = {
        f"request.kind.kind != '{kind.name}' || !({when}) || {allowed}": (
            f"{field} chooses what root does on nodes, which takes the verb {verb} on {right.qualified}. "
            f"Ask to be bound to the ClusterRole {COMMANDS_ROLE}."
        )
        for kind, field, when in guarded
    }
    kinds = dict.fromkeys(kind for kind, _, _ in guarded)
    return _enforced(COMMANDS_POLICY, [_rule(kind, ["CREATE", "UPDATE"]) for kind in kinds], checks)


def _annotation(option: str) -> str:
    return f"metadata.?annotations[?'{PREFIX}{option}']"


def _sets(option: str) -> str:
    return f"object.{_annotation(option)}.hasValue() && {_changed(_annotation(option))}"


def _names_packages(words: str) -> str:
    return f"{words}.exists(word, !(word.trim() in ['', '{ALL}', '{SECURITY}']))"


def _changed(path: str) -> str:
    return f"(oldObject == null || object.{path} != oldObject.{path})"


def _agent_confinement(namespace: str) -> list[Json]:
    """A token that is bound to a pod names that pod's node."""
    node = f"request.userInfo.?extra[?'{_NODE_OF_TOKEN}'].orValue([])"
    own = " && ".join(f"({each} == null || {each}.spec.nodeName in {node})" for each in ("object", "oldObject"))
    checks = {own: "an agent may write only the tasks of the node that its pod runs on"}
    agent = f"request.userInfo.username == 'system:serviceaccount:{namespace}:{AGENT_ACCOUNT}'"
    rule = _rule(NODE_TASK, ["CREATE", "UPDATE", "DELETE"], "status")
    name = f"{AGENT_ACCOUNT}-own-node.{namespace}"
    return _enforced(name, [rule], checks, matchConditions=[{"name": "is-agent", "expression": agent}])


def _health_check_targets() -> list[Json]:
    """Whether a check holds says something about its target, so its author must be able to read that anyway."""
    target = "object.spec.target"
    name = f"{target}.?name.orValue('')"
    allowed = (
        f"authorizer.group({target}.apiVersion.contains('/') ? {target}.apiVersion.split('/')[0] : '')"
        f".resource({target}.resource).namespace({target}.?namespace.orValue(''))"
        f".name({name}.contains('$') ? '' : {name}).check({name} == '' ? 'list' : 'get').allowed()"
    )
    checks = {
        f"!has(object.spec) || !{_changed('?spec')} || {allowed}": (
            "spec.target names objects that you may not read. Ask for the right to get the named one, or to list them."
        )
    }
    return _enforced("slipway-health-check-targets", [_rule(HEALTH_CHECK, ["CREATE", "UPDATE"])], checks)


def _fleet_rollouts() -> list[Json]:
    """The hub acts in its members with its own rights, so the author's are checked here, at each write to the spec."""
    template = "object.spec.template"
    checks = {
        f"{template}.kind != '{kind.name}' || {_may('create', kind)}": (
            f"spec.template makes {kind.name}s, which takes the verb create on {kind.qualified} in this cluster."
        )
        for kind in KINDS.values()
    }
    steps = f"{template}.kind == '{RECONFIGURATION.name}' || {template}.spec.?steps.orValue([]).size() > 0"
    programs = f"{list(CHOOSES_PROGRAMS)}.exists(name, {template}.?options[?name].hasValue())"
    listed = _names_packages(f"{template}.spec.?packages.orValue([])")
    annotated = _names_packages(f"string({template}.?options[?'{PACKAGES_OPTION}'].orValue('')).split(',')")
    checks[
        f"!({steps} || {programs} || {listed} || {annotated}) || {_may(RUN_COMMANDS.verbs[0], RUN_COMMANDS.kind)}"
    ] = (
        f"spec.template chooses what root does on nodes, which takes the verb {RUN_COMMANDS.verbs[0]} on "
        f"{RUN_COMMANDS.kind.qualified}. Ask to be bound to the ClusterRole {COMMANDS_ROLE}."
    )
    checks[f"oldObject == null || !oldObject.?status.?clusters.hasValue() || ({_is_as_planned()})"] = (
        "it has begun, so its template and its stages' clusters are fixed. Only a stage's pacing and the options "
        "that no plan freezes may change. Create another FleetRollout."
    )
    edited = {"name": "sets-spec", "expression": "oldObject == null || object.?spec != oldObject.?spec"}
    return _enforced(FLEET_POLICY, [_rule(FLEET_ROLLOUT, ["CREATE", "UPDATE"])], checks, matchConditions=[edited])


def member_secrets(namespace: str, account: str) -> list[Json]:
    """The hub stores its members' renewed tokens, and RBAC cannot limit that right to Secrets with a label."""
    checks = {f"oldObject.metadata.?labels[?'{MEMBER_LABEL}'].hasValue()": "a hub may change only its members' Secrets"}
    worker = f"request.userInfo.username == 'system:serviceaccount:{namespace}:{account}'"
    name = f"slipway-member-secrets.{namespace}"
    return _enforced(
        name, [_rule(SECRET, ["UPDATE"])], checks, matchConditions=[{"name": "is-hub", "expression": worker}]
    )


def _may(verb: str, kind: Kind) -> str:
    return f"authorizer.group('{kind.group}').resource('{kind.plural}').check('{verb}').allowed()"


def _is_as_planned() -> str:
    def same(path: str) -> str:
        return f"object.spec.{path} == oldObject.spec.{path}"

    fixed = ["template.kind", "template.spec", "stages.map(s, s.name)"]
    fixed += ["stages.map(s, s.?clusters.orValue([]))", "stages.map(s, s.?clusterSelector.orValue({}))"]
    frozen = sorted(name.replace("_", "-") for name in KubeadmOptions.PLANNED)
    return " && ".join([*map(same, fixed), f"{frozen}.all(name, {same('template.?options[?name]')})"])


def _rule(kind: Kind, operations: Sequence[str], *subresources: str) -> Json:
    resources = [kind.plural, *(f"{kind.plural}/{each}" for each in subresources)]
    return {"apiGroups": [kind.group], "apiVersions": ["*"], "operations": list(operations), "resources": resources}


def _enforced(name: str, rules: list[Json], checks: dict[str, str], **more: object) -> list[Json]:
    validations = [{"expression": test, "message": text, "reason": "Forbidden"} for test, text in checks.items()]
    spec = {"failurePolicy": "Fail", "matchConstraints": {"resourceRules": rules}, "validations": validations, **more}
    return [
        ADMISSION_POLICY.new(name) | {"spec": spec},
        ADMISSION_BINDING.new(name) | {"spec": {"policyName": name, "validationActions": ["Deny"]}},
    ]
