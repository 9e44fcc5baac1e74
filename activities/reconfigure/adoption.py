"""Adopts hand edits: every node is surveyed, what all share goes into the ConfigMaps, and each keeps the rest."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence

from slipway_operator.activities.kubeadm import addon_edits
from slipway_operator.activities.kubeadm.addons import COREDNS, WORKLOADS, Addon
from slipway_operator.activities.kubeadm.adopted import ADOPTED_FOLDER, edit_name
from slipway_operator.activities.kubeadm.discovery import (
    correctable_options,
    ignored_findings,
    read_addons,
    read_kubeadm_files,
)
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.plan import refuse_nodes_without_agents
from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.reconfigure import config_maps
from slipway_operator.activities.reconfigure.actions import Configuration
from slipway_operator.activities.reconfigure.edits import (
    IMAGE_NOT_SHARED,
    Adopted,
    AdoptEdits,
    FindEdits,
    Offer,
    OnEdits,
    Survey,
    shared_by,
    with_offers,
)
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBELET, Intent, ReconfigurationOptions
from slipway_operator.activities.reconfigure.models import ReconfigurationSpec as Spec
from slipway_operator.activities.reconfigure.rivals import rival_of
from slipway_operator.activities.rollout.node.records import Record, progress_of_all
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.activities.rollout.node.tasks import run_on_node
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials, is_control_plane
from slipway_operator.core.objects import dig, digest, is_true, name_of
from slipway_operator.core.plan import Blueprint, Plan, PlannedNode, Stage, Wave, without_excluded
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import ApiStep, OnNode
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube

COREDNS_DEPLOYMENT = Ref(kind=WORKLOADS[COREDNS], namespace="kube-system", name=COREDNS)
_FIND = ApiStep(name=FindEdits.name, title=FindEdits().describe(), asks_agent=True)
_SHARE = ApiStep(name="share-edits", title="write the edits that all nodes have into the ConfigMaps")
_ADOPT = ApiStep(name=AdoptEdits.name, title=AdoptEdits().describe(), asks_agent=True)
_MOST_NAMED = 30
_MOST_LINES = 20
_HOW_TO_ACCEPT = "To leave that as it is and adopt the rest, add the finding's name to --ignore-findings."


async def plan(kube: Kube, spec: Spec, options: ReconfigurationOptions) -> Blueprint:
    nodes = without_excluded(sorted([essentials(node) async for node in kube.each(NODE)], key=name_of), options)
    if not nodes:
        raise BadInput("exclude: that leaves no node. Include some.")
    refuse_nodes_without_agents([Stage(name="", steps=[OnNode.doing(FindEdits())], waves=_waves(nodes))], nodes)
    first = min(nodes, key=lambda node: not (is_control_plane(node) and is_true(node, "Ready")))
    procedure = [(_FIND, nodes), *([] if spec.check_only else [(_SHARE, [first]), (_ADOPT, nodes)])]
    intent = Intent(spec=spec.but(policy=Policy()), binaries=options.binaries, before={}, after={}, components=[])
    return Blueprint(
        goal="Look for hand edits" if spec.check_only else "Adopt the hand edits",
        nodes={name_of(node): PlannedNode.of(node) for node in nodes},
        stages=[Stage(name=step.name, steps=[step], waves=_waves(on), non_disruptive=True) for step, on in procedure],
        warnings=[str(each) for addon in await _addons(kube) for each in addon.refuse_adoption()],
        detail={"intent": intent.wire()},
    )


def _waves(nodes: Sequence[Json]) -> list[Wave]:
    return [Wave(name="nodes", nodes=list(map(name_of, nodes)))]


async def _configuration(kube: Kube) -> Configuration:
    cluster, kubelet = [(await config_maps.read(kube, part)).content for part in (CLUSTER, KUBELET)]
    return Configuration(cluster=cluster, kubelet=kubelet)


async def _ask(run: NodeRun, action: OnEdits) -> Outcome:
    _, patches = await read_kubeadm_files(run.engine.context, correctable_options(run.owner_object or {}))
    action = action.but(
        **Intent.of(run.plan).binaries,
        node=run.node,
        control_plane=run.plan.nodes[run.node].control_plane,
        configuration=(await _configuration(run.cluster.kube)).but(patches=patches),
    )
    return await run_on_node(run, OnNode.doing(action), purpose=action.name)


def _refusal(run: NodeRun, findings: Iterable[Finding]) -> Outcome | None:
    blocking = [str(each) for each in findings if each.blocks(ignored_findings(run.owner_object))]
    return Outcome.failure("\n".join([*blocking[:_MOST_LINES], _HOW_TO_ACCEPT])) if blocking else None


async def _find(run: NodeRun) -> Outcome:
    if not is_true(await run.read_node() or {}, "Ready"):
        return Outcome(result="needless", message="it is not Ready")
    outcome = await _ask(run, FindEdits())
    if outcome.result != "done":
        return outcome
    survey = Survey.model_validate(outcome.data)
    refusal = None if Intent.of(run.plan).spec.check_only else _refusal(run, survey.findings)
    output = "\n".join([*survey.edits, *map(str, survey.findings)]) or "There is no new edit."
    return refusal or Outcome(output=output, data={_FIND.name: survey.wire()})


async def _results(kube: Kube, plan: Plan, step: ApiStep) -> dict[str, Json]:
    """By node. One that was passed over has none."""
    records = progress_of_all(kube, RECORD, plan.owner)
    return {each.node: each.data[step.name] async for _, each in records if step.name in each.data}


async def _surveys(kube: Kube, plan: Plan) -> dict[str, Survey]:
    return {node: Survey.model_validate(each) for node, each in (await _results(kube, plan, _FIND)).items()}


async def _shared(kube: Kube, surveys: Mapping[str, Survey]) -> list[Offer]:
    """A node that was not surveyed may lack any edit, and the ConfigMaps reach it too."""
    nodes = {name_of(node): is_control_plane(node) async for node in kube.each(NODE, metadata_only=True)}
    found = []
    for of_kubelet in (False, True):
        concerned = [name for name, control_plane in nodes.items() if of_kubelet or control_plane]
        offers = [surveys[name].offers if name in surveys else [] for name in concerned]
        common = shared_by(offers, await _own_words(kube, concerned[0]) if len(concerned) == 1 else [])
        found += [each for each in common if (each.component == KUBELET.stage) == of_kubelet]
    return found


async def _own_words(kube: Kube, name: str) -> list[str]:
    return [name, *(each["address"] for each in dig(await kube.get(NODE, name), "status", "addresses", default=[]))]


def _images_left(surveys: Mapping[str, Survey], shared: Sequence[Offer]) -> Iterator[Finding]:
    for node, survey in surveys.items():
        for each in survey.offers:
            is_edit = edit_name(each.component, each.name) in survey.edits
            if is_edit and each.field.endswith("imageRepository") and each not in shared:
                text = f"{each.component} on {node}: {each.name}. {IMAGE_NOT_SHARED}"
                yield Finding(check="hand-edits", subject=f"{node}/{each.component}", text=text)


async def _obstacles(kube: Kube, surveys: Mapping[str, Survey], shared: Sequence[Offer]) -> list[Finding]:
    return [
        *_images_left(surveys, shared),
        *(each for addon in await _addons(kube) for each in addon.refuse_adoption()),
    ]


async def _addons(kube: Kube) -> list[Addon]:
    return await read_addons(kube, (await _configuration(kube)).cluster, "")


async def _share(run: NodeRun) -> Outcome:
    kube = run.cluster.kube
    if rival := await rival_of(kube, run.owner_object or {}):
        return Outcome.failure(rival)
    surveys = await _surveys(kube, run.plan)
    shared = await _shared(kube, surveys)
    if refusal := _refusal(run, await _obstacles(kube, surveys, shared)):
        return refusal
    await _write(kube, shared)
    if edits := [each for addon in await _addons(kube) for each in addon.adoptable]:
        await kube.edit(COREDNS_DEPLOYMENT, lambda _: addon_edits.adopting(edits))
    lines = list(_sharing(shared, "In"))
    return Outcome(output="\n".join(lines), data={_SHARE.name: {"lines": lines}})


async def _write(kube: Kube, offers: Sequence[Offer]) -> None:
    """The offers go into the configurations as they are now, so that no other edit of those is undone."""
    old = await _configuration(kube)
    new = with_offers(old, offers)
    await config_maps.write(kube, CLUSTER, new.cluster, expected=digest(old.cluster))
    await config_maps.write(kube, KUBELET, new.kubelet, expected=digest(old.kubelet))


def _sharing(shared: Sequence[Offer], opening: str) -> Iterator[str]:
    for part in (CLUSTER, KUBELET):
        offers = [each for each in shared if (each.component == KUBELET.stage) == (part == KUBELET)]
        if offers:
            yield f"{opening} {part}: {some((edit_name(each.component, each.name) for each in offers), _MOST_NAMED)}."


async def _adopt(run: NodeRun) -> Outcome:
    found = await Record(run.engine.driver(run.plan.owner), run.plan, run.plan.stages[0], run.node).progress()
    survey = Survey.model_validate(found.data.get(_FIND.name, {}) if found else {})
    if not survey.edits and not survey.adopted:
        return Outcome(result="needless", message="it has nothing to adopt")
    if rival := await rival_of(run.cluster.kube, run.owner_object or {}):
        return Outcome.failure(rival)
    outcome = await _ask(run, AdoptEdits())
    if outcome.result != "done":
        return outcome
    result = Adopted.model_validate(outcome.data)
    output = "\n".join([*result.edits, *map(str, result.findings)]) or "It needs no patch."
    return _refusal(run, result.findings) or Outcome(output=output, data={_ADOPT.name: result.wire()})


PERFORMERS: dict[str, Callable[[NodeRun], Awaitable[Outcome]]] = {
    _FIND.name: _find,
    _SHARE.name: _share,
    _ADOPT.name: _adopt,
}


async def report(kube: Kube, plan: Plan, *, is_complete: bool = True) -> list[str]:
    """By name, what was adopted, or else what would be."""
    surveys = await _surveys(kube, plan)
    addons = await _addons(kube)
    findings = [each for survey in surveys.values() for each in survey.findings]
    if Intent.of(plan).spec.check_only:
        shared = await _shared(kube, surveys)
        names = {edit_name(each.component, each.name) for each in shared}
        lines = [*_sharing(shared, "To go into")]
        lines += _by_nodes("To become patches on", {n: sorted({*each.edits} - names) for n, each in surveys.items()})
        lines += _by_nodes(f"In {ADOPTED_FOLDER} on", {node: each.adopted for node, each in surveys.items()})
        for addon in addons:
            if fresh := [str(each) for each in addon.adoptable if each not in addon.adopted]:
                lines.append(f"To be kept in {addon.name}: {some(fresh, _MOST_NAMED)}.")
        findings += await _obstacles(kube, surveys, shared)
    else:
        results = {node: Adopted.model_validate(each) for node, each in (await _results(kube, plan, _ADOPT)).items()}
        lines = [line for each in (await _results(kube, plan, _SHARE)).values() for line in each["lines"]]
        lines += _by_nodes(f"In {ADOPTED_FOLDER} on", {node: each.edits for node, each in results.items()})
        findings += [each for result in results.values() for each in result.findings]
        findings += [each for addon in addons for each in addon.refuse_adoption()]
        if passed := [node for node, survey in surveys.items() if survey.edits and node not in results]:
            lines.append(f"The other edits on {some(passed)} are not adopted.")
    lines += [f"Kept in {each.name}: {some(map(str, each.adopted), _MOST_NAMED)}." for each in addons if each.adopted]
    lines += [
        f"{'Not adopted' if each.blocking else 'Warning'}: {each}" for each in [*dict.fromkeys(findings)][:_MOST_LINES]
    ]
    if unseen := plan.nodes.keys() - surveys.keys():
        lines.append(f"Not looked at: {some(unseen)}.")
    return lines or (["There is no hand edit to adopt."] if is_complete else [])


def _by_nodes(opening: str, names: Mapping[str, list[str]]) -> list[str]:
    alike: dict[str, list[str]] = {}
    for node in filter(names.get, sorted(names)):
        alike.setdefault(some(names[node], _MOST_NAMED), []).append(node)
    lines = [f"{opening} {some(nodes)}: {text}." for text, nodes in alike.items()]
    return lines[:_MOST_LINES] + (["The nodes' records have the rest."] if len(lines) > _MOST_LINES else [])
