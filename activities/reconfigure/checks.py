"""Has a node judge the new configuration, and decides from its differences whether the change may go on."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from slipway_operator.activities.kubeadm.discovery import correctable_options, ignored_findings, read_kubeadm_files
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.reconfigure import config_maps, rules
from slipway_operator.activities.reconfigure.actions import (
    CheckConfiguration,
    Configuration,
    Differences,
    OnConfiguration,
)
from slipway_operator.activities.reconfigure.edits import FindEdits, Offer, Survey
from slipway_operator.activities.reconfigure.merge import settings
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET, Intent, Part
from slipway_operator.activities.reconfigure.plan import CHECK_STAGE
from slipway_operator.activities.reconfigure.rivals import rival_of
from slipway_operator.activities.rollout.node.records import Record, progress_of_all
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.activities.rollout.node.tasks import run_on_node
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import is_true
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import Drain, KeepPods, OnNode, Uncordon
from slipway_operator.core.text import count, some
from slipway_operator.kube.client import Kube

A = TypeVar("A", bound=OnConfiguration)
CHANGES = "changes"
"""In a record's data, once its node has passed the check: the lines for each component that would change."""
UNDO = "undo"
_WARNINGS = "warnings"
_ASKED_FOR_AN_UNDO = 3
_MOST_LINES = 30
_MOST_BLOCKS = 10


class Undo(Model):
    """In a record's data: what would make an edited ConfigMap say what this node ran before its turn."""

    offers: list[Offer] = []
    is_whole: bool
    """No value that may be secret leaves a node, so such a setting has no offer."""


async def fitted(run: NodeRun, action: A) -> A:
    """The action with the configurations as they are now, and with the patches that an upgrade would use."""
    intent = Intent.of(run.plan)
    moves = await config_maps.read_moves(run.cluster.kube, intent)
    _, patches = await read_kubeadm_files(run.engine.context, correctable_options(run.owner_object or {}))
    cluster, kubelet, proxy = (moves.get(part, config_maps.Move({}, {})) for part in (CLUSTER, KUBELET, KUBE_PROXY))
    return action.but(
        **intent.binaries,
        drop_edits=intent.spec.drop_edits,
        from_a_file=bool(intent.spec.parts),
        asked=[
            [*rules.on_a_node(part, path), *(path[1:] if part == KUBELET else ())]
            for part, given in intent.spec.parts.items()
            for path, _ in settings(given, part.shape)
        ],
        node=run.node,
        control_plane=run.plan.nodes[run.node].control_plane,
        old=Configuration(cluster=cluster.old, kubelet=kubelet.old, patches=patches),
        new=Configuration(cluster=cluster.new, kubelet=kubelet.new, proxy=proxy.new, patches=patches),
    )


async def check(run: NodeRun) -> Outcome:
    """The first stage's step."""
    if run.node == run.stage.nodes[0] and (rival := await rival_of(run.cluster.kube, run.owner_object or {})):
        return Outcome.failure(rival)
    if not is_true(await run.read_node() or {}, "Ready"):
        warning = "it is not Ready, so it was not checked"
        return Outcome(result="needless", message=warning, data={_WARNINGS: [warning]})
    return await _ask(run, Intent.of(run.plan).components)


async def recheck(run: NodeRun, part: Part) -> Outcome:
    """Opens a stage that changes nodes. Much time may have passed, and a check that was skipped still counts."""
    intent = Intent.of(run.plan)
    components = intent.components_of(part)
    if rival := await skipped_rival(run):
        return Outcome.failure(rival)
    earlier = await _found_earlier(run, run.node)
    if earlier is None or earlier.keys() & components:
        with_undo = part.config_map in intent.edited and run.node in run.stage.nodes[:_ASKED_FOR_AN_UNDO]
        outcome = await _ask(run, components, with_undo=with_undo)
        if outcome.result != "done" or outcome.data[CHANGES]:
            return outcome
    return Outcome(result="needless", message="nothing differs", data={CHANGES: {}})


async def skipped_rival(run: NodeRun) -> str:
    """A rollout that has passed its first check goes on, whoever has come since. The other one stops at its own."""
    passed = await _found_earlier(run, run.plan.stages[0].nodes[0]) is not None
    return "" if passed else await rival_of(run.cluster.kube, run.owner_object or {})


async def _found_earlier(run: NodeRun, node: str) -> dict[str, list[str]] | None:
    progress = await Record(run.engine.driver(run.plan.owner), run.plan, run.plan.stages[0], node).progress()
    return progress.data.get(CHANGES) if progress else None


async def _ask(run: NodeRun, components: list[str], *, with_undo: bool = False) -> Outcome:
    action = await fitted(run, CheckConfiguration(components=components))
    outcome = await run_on_node(run, OnNode.doing(action))
    if outcome.result != "done":
        return outcome
    found = Differences.model_validate(outcome.data)
    changes = {component: [each.text for each in listed][:_MOST_LINES] for component, listed in found.changes.items()}
    changes |= {name: [*changes.get(name, []), *lines[:_MOST_LINES]] for name, lines in found.adopted.items()}
    output = "\n".join([*_lines(changes), *found.warnings]) or "Nothing differs."
    fields = [each.setting for each in found.changes.get(KUBELET.stage, [])]
    needy = rules.needing_a_drain(fields, action.new.kubelet, await run.read_node() or {})
    obstacles = list(_obstacles(run, action, found, needy))[:_MOST_BLOCKS]
    if obstacles and not Intent.of(run.plan).spec.check_only:
        return Outcome(result="failed", message="\n".join(obstacles), output=output)
    warnings = [*(f"{each} This would block." for each in obstacles), *found.warnings[:_MOST_BLOCKS]]
    data: Json = {CHANGES: changes, _WARNINGS: warnings}
    if with_undo and changes:
        if isinstance(undo := await _undo(run, action, found), Outcome):
            return undo
        data[UNDO] = undo.wire()
    drains = [index for index, step in enumerate(run.stage.steps) if isinstance(step, Drain | KeepPods | Uncordon)]
    return Outcome(output=output, data=data, spares=[] if needy or Intent.of(run.plan).spec.drain else drains)


async def _undo(run: NodeRun, check: CheckConfiguration, found: Differences) -> Undo | Outcome:
    """It is asked for before the change, since a node that has failed may not answer."""
    action = FindEdits(**check.model_dump(include=set(FindEdits.model_fields)), configuration=check.new, to_undo=True)
    outcome = await run_on_node(run, OnNode.doing(action), purpose=UNDO)
    if outcome.result != "done":
        return outcome
    differing = {(component, each.setting) for component, changes in found.changes.items() for each in changes}
    offers = [each for each in Survey.model_validate(outcome.data).offers if (each.component, each.name) in differing]
    return Undo(offers=offers, is_whole=len(offers) == len(differing))


def _obstacles(run: NodeRun, action: OnConfiguration, found: Differences, needing_a_drain: list[str]) -> Iterator[str]:
    intent = Intent.of(run.plan)
    ignored = ignored_findings(run.owner_object)
    for component, changes in found.changes.items():
        part = KUBELET if component == KUBELET.stage else CLUSTER
        for each in changes:
            if why := rules.why_refused_on_a_node(component, each.setting, action):
                cure = ", or keep the node's own with `slipway reconfigure --adopt-edits`" if each.hand_edit else ""
                yield f"{each.setting} of {component} cannot be changed: {why}. Make {part} say what runs{cure}."
        if lost := [e.setting for e in changes if e.hand_edit and f"{component}/{e.setting}" not in intent.stated]:
            text = (
                f"The edits to {some(lost, 20)} would be lost. To keep them, cancel this and run "
                "`slipway reconfigure --adopt-edits`. To give them up, add this finding's name to --ignore-findings. "
                "If patches made them, name those with --kubeadm-patches."
            )
            finding = Finding(check="hand-edits", subject=f"{run.node}/{component}", text=text)
            yield from [str(finding)] if finding.blocks(ignored) else []
    for finding in (each for each in found.findings if each.blocks(ignored)):
        yield f"{finding} To keep the node's own, add this finding's name to --ignore-findings."
    if needing_a_drain and not intent.drains and intent.spec.drain is None:
        yield f"A change to {some(needing_a_drain)} needs a drain. Cancel this, and add --drain or --no-drain."


def _lines(changes: Mapping[str, list[str]]) -> list[str]:
    return [f"{component}: {line}" for component, lines in changes.items() for line in lines]


async def report(kube: Kube, plan: Plan) -> list[str]:
    """What the first stage found, with the nodes that are alike together."""
    alike: dict[tuple[str, ...], list[str]] = {}
    async for _, progress in progress_of_all(kube, RECORD, plan.owner, "0.0"):
        if progress.stage == CHECK_STAGE:
            warnings = [f"Warning: {each}" for each in progress.data.get(_WARNINGS, [])]
            checked = (
                _lines(progress.data[CHANGES]) if CHANGES in progress.data else [] if warnings else ["not checked"]
            )
            alike.setdefault((*checked, *warnings), []).append(progress.node)
    same = alike.pop((), [])
    lines = []
    for found, nodes in sorted(alike.items(), key=lambda each: (-len(each[1]), each[1])):
        lines += [f"On {some(nodes)}:", *(f"  {line}" for line in found)]
    if len(lines) > 2 * _MOST_LINES:
        lines[2 * _MOST_LINES :] = [f"For the rest, run: slipway logs {plan.owner.argument}"]
    if Intent.of(plan).restarts_proxy:
        lines.append("On every node, kube-proxy needs a restart.")
    if same and Intent.of(plan).components:
        lines.append(f"Nothing differs on {count(len(same), 'node')}: {some(same)}.")
    return lines


async def finds_work(kube: Kube, plan: Plan) -> bool:
    found = [progress.data.get(CHANGES) async for _, progress in progress_of_all(kube, RECORD, plan.owner, "0.0")]
    return Intent.of(plan).restarts_proxy or any(changes != {} for changes in found)
