"""Finds the drains that would spend a budget on pods whose replacements have nowhere to run."""

from collections import Counter, OrderedDict

from activities.rollout.live_pods import LIVE_PODS, live_pods_on, volumes_of
from kube.client import Kube
from kube.errors import KubeError
from resources.kinds import NODE, POD
from resources.model import Json
from resources.nodes import essentials
from resources.objects import dig, is_deleting, name_of
from resources.rollout.forecast import Forecaster
from resources.rollout.occupancy import Term
from resources.rollout.replacements import Replacements, terms_of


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
