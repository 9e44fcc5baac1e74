"""Finds the drains that would spend a budget on pods whose replacements have nowhere to run."""

from collections import Counter, OrderedDict

from slipway_operator.activities.rollout.plan.forecast import Forecaster
from slipway_operator.activities.rollout.plan.placement import Replacements, Term, terms_of
from slipway_operator.core.kinds import NODE, POD, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials
from slipway_operator.core.objects import dig, is_deleting, name_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

CLAIM = Kind(api_version="v1", name="PersistentVolumeClaim", plural="persistentvolumeclaims")
VOLUME = Kind(api_version="v1", name="PersistentVolume", plural="persistentvolumes", namespaced=False)
_LIVE = "status.phase!=Succeeded,status.phase!=Failed"
LIVE_PODS = f"spec.nodeName!=,{_LIVE}"


def live_pods_on(node: str) -> str:
    return f"spec.nodeName={node},{_LIVE}"


async def volumes_of(kube: Kube, pod: Json) -> list[Json]:
    volumes = []
    for mounted in pod["spec"].get("volumes", []):
        if claim := dig(mounted, "persistentVolumeClaim", "claimName"):
            bound = dig(await kube.get(CLAIM, claim, pod["metadata"]["namespace"]), "spec", "volumeName")
            volumes.append(await kube.get(VOLUME, bound) if bound else None)
    return [volume for volume in volumes if volume]


async def find_endless_drains(kube: Kube, forecaster: Forecaster) -> None:
    """Call it when the forecaster has seen every pod. Only the nodes that it suspects have theirs read again."""
    nodes = OrderedDict[str, Json]()
    census: dict[Term, Counter[str]] = {}
    for closed, budgets in forecaster.suspects():
        nodes = nodes or OrderedDict({name_of(node): _with_room(node) async for node in kube.each(NODE)})
        replacements = {budget: Replacements(nodes, closed, forecaster.occupancy) for budget in budgets}
        for node in sorted(closed):
            async for pod in kube.each(POD, fields=live_pods_on(node)):
                if (budget := forecaster.budget_spent_by(pod)) in replacements:
                    census |= {term: await _count(kube, term) for term in terms_of(pod) if term not in census}
                    replacements[budget].place(pod, await _volumes_if_allowed(kube, pod), census)
        for budget, each in replacements.items():
            forecaster.judge(closed, budget, each.stranded, each.reasons)


def _with_room(node: Json) -> Json:
    slim = essentials(node)
    return slim | {"status": slim["status"] | {"allocatable": dig(node, "status", "allocatable")}}


async def _count(kube: Kube, term: Term) -> Counter[str]:
    pods = kube.each(POD, term.namespace, labels=str(term.selector), fields=LIVE_PODS)
    return Counter([pod["spec"]["nodeName"] async for pod in pods if not is_deleting(pod)])


async def _volumes_if_allowed(kube: Kube, pod: Json) -> list[Json]:
    """Whoever only reviews a plan may have fewer rights than the worker."""
    try:
        return await volumes_of(kube, pod)
    except KubeError as error:
        if error.code != 403:
            raise
        return []
