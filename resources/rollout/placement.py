"""The scheduler's rules on where a pod may run at all. Free capacity and other pods are not considered."""

from collections.abc import Sequence

from resources.model import Json
from resources.objects import dig, labels_of, name_of

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def may_run_on(pod: Json, node: Json, volumes: Sequence[Json]) -> bool:
    return not objection(pod, node, volumes)


def objection(pod: Json, node: Json, volumes: Sequence[Json]) -> str:
    if not tolerates_taints(pod, node):
        return "taints"
    if not is_selected(pod, node):
        return "node selector or affinity"
    if not all(_allows(dig(volume, "spec", "nodeAffinity", "required"), node) for volume in volumes):
        return "a volume's node affinity"
    return ""


def tolerates_taints(pod: Json, node: Json) -> bool:
    taints = [taint for taint in dig(node, "spec", "taints", default=[]) if taint["effect"] != "PreferNoSchedule"]
    return all(any(_tolerates(each, taint) for each in pod["spec"].get("tolerations", [])) for taint in taints)


def is_selected(pod: Json, node: Json) -> bool:
    labelled = pod["spec"].get("nodeSelector", {}).items() <= labels_of(node).items()
    return labelled and _allows(dig(pod, "spec", "affinity", "nodeAffinity", REQUIRED), node)


def _allows(affinity: Json | None, node: Json) -> bool:
    return not affinity or any(_selects(term, node) for term in affinity["nodeSelectorTerms"])


def _selects(term: Json, node: Json) -> bool:
    checks = [(each, labels_of(node).get(each["key"])) for each in term.get("matchExpressions", [])]
    checks += [(each, name_of(node)) for each in term.get("matchFields", [])]
    return bool(checks) and all(_holds(each["operator"], each.get("values", []), value) for each, value in checks)


def _holds(operator: str, values: list[str], value: str | None) -> bool:
    if operator in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except ValueError:
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    found = value in values if operator in ("In", "NotIn") else value is not None
    return found == (operator in ("In", "Exists"))


def _tolerates(toleration: Json, taint: Json) -> bool:
    fits = all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect"))
    return fits and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
