"""Makes the ConfigMaps say what runs, however a Reconfiguration ends, and names the nodes that differ from them.

A node is labelled before it is given a configuration, and until it has come back with it. So no crash or deletion can
hide a failure from the next upgrade.
"""

from dataclasses import dataclass, field
from typing import Self

from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.reconfigure import config_maps
from slipway_operator.activities.reconfigure.actions import Configuration
from slipway_operator.activities.reconfigure.checks import CHANGES, UNDO, Undo
from slipway_operator.activities.reconfigure.edits import with_offers
from slipway_operator.activities.reconfigure.merge import differences
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET, ON_NODES, Intent, Part
from slipway_operator.activities.reconfigure.plan import APPLY, CHECK_STAGE
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.nodes import is_control_plane
from slipway_operator.core.objects import digest, name_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import NodeProgress, Outcome
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube

_MOST_NAMED = 20


def has_it(progress: NodeProgress) -> bool:
    """Whether the node runs the new configuration, by the record of a stage that applies it."""
    return _was_changed(progress) or progress.data.get(CHANGES) == {}


def _was_changed(progress: NodeProgress) -> bool:
    return any(entry.title == APPLY and entry.result == "done" for entry in progress.log)


@dataclass
class Standing:
    """Where the nodes stand with one of the configurations."""

    kube: Kube
    intent: Intent
    part: Part
    planned: set[str]
    marked: set[str]
    """They have the label."""
    changed: set[str] = field(default_factory=set)
    same: set[str] = field(default_factory=set)
    """They had no difference."""
    failed: set[str] = field(default_factory=set)
    unknown: set[str] = field(default_factory=set)
    """Nobody saw their command end."""
    undos: dict[str, Undo] = field(default_factory=dict)

    @classmethod
    async def read(cls, kube: Kube, plan: Plan, part: Part) -> Self:
        intent = Intent.of(plan)
        label = f"{part.failure_label}={intent.after[part.config_map]}"
        marked = {name_of(node) async for node in kube.each(NODE, labels=label, metadata_only=True)}
        planned = next(stage.nodes for stage in plan.stages if stage.name == part.stage)
        self = cls(kube, intent, part, set(planned), marked)
        async for _, progress in progress_of_all(kube, RECORD, plan.owner):
            if progress.node in self.planned and progress.stage in (CHECK_STAGE, part.stage):
                self._see(progress)
        return self

    def _see(self, progress: NodeProgress) -> None:
        node = progress.node
        failures = [entry for entry in progress.log if entry.title == APPLY and entry.result == "failed"]
        is_unseen = bool(failures) and failures[-1].gave_up
        if UNDO in progress.data:
            self.undos[node] = Undo.model_validate(progress.data[UNDO])
        if _was_changed(progress):
            self.changed.add(node)
        elif CHANGES in progress.data and not progress.data[CHANGES].keys() & self.intent.components_of(self.part):
            self.same.add(node)
        elif node in self.marked and (is_unseen or (progress.title == APPLY and (progress.busy or not failures))):
            self.unknown.add(node)
        elif node in self.marked and failures:
            self.failed.add(node)

    @property
    def behind(self) -> set[str]:
        return self.planned - self.changed - self.same

    async def save(self, *, is_complete: bool) -> bool:
        """Until its stage is over, the ConfigMap gets the new configuration only if every node runs that."""
        is_proven = not self.behind or (is_complete and bool(self.changed))
        if is_proven:
            move = await config_maps.read_move(self.kube, self.intent, self.part)
            await config_maps.write(self.kube, self.part, move.new, expected=self.intent.before[self.part.config_map])
        return is_proven

    async def take_back(self) -> tuple[list[str], bool]:
        """Takes out of the ConfigMap an edit that failed. Returns the changes, and whether they undo all of it."""
        undo = self.undos[min(self.undos, key=lambda node: (node not in self.failed, node))]
        edited = (await config_maps.read_move(self.kube, self.intent, self.part)).old
        given = Configuration(cluster=edited) if self.part == CLUSTER else Configuration(kubelet=edited)
        amended = with_offers(given, undo.offers)
        running = amended.cluster or amended.kubelet
        if not undo.is_whole:
            await self.label(self.failed, digest(running))
        await config_maps.write(self.kube, self.part, running, expected=digest(edited))
        return [str(each) for each in differences(edited, running, self.part.shape)], undo.is_whole

    async def label(self, nodes: set[str], value: str | None) -> None:
        refs = [Ref(kind=NODE, name=node) for node in sorted(nodes)]
        await self.kube.overwrite_each(refs, self.part.labelled(value))

    async def is_held(self) -> bool:
        """Whether the ConfigMap holds the new configuration."""
        found = config_maps.content_of(await self.kube.read(self.part.ref), self.part)
        return digest(found) == self.intent.after[self.part.config_map]


async def save(run: NodeRun, part: Part) -> Outcome:
    if await (await Standing.read(run.cluster.kube, run.plan, part)).save(is_complete=True):
        return Outcome()
    return Outcome(result="needless", message=f"no node took the change, so {part} stays as it is")


async def conclude(kube: Kube, plan: Plan, *, succeeded: bool) -> list[str]:
    """Returns the closing remarks."""
    intent = Intent.of(plan)
    stages = {stage.name for stage in plan.stages}
    remarks: list[str] = []
    differing: set[str] = set()
    for part in (CLUSTER, KUBELET):
        if part.stage in stages:
            differing |= await _conclude(await Standing.read(kube, plan, part), remarks, succeeded=succeeded)
    if KUBE_PROXY.stage in stages and intent.rewrites(KUBE_PROXY):
        found = digest(config_maps.content_of(await kube.read(KUBE_PROXY.ref), KUBE_PROXY))
        verb = "was" if found == intent.after[KUBE_PROXY.config_map] else "was not"
        remarks.append(f"kube-proxy {verb} reconfigured.")
    if differing:
        findings = [f"hand-edits/{node}" for node in sorted(differing)]
        accepted = ",".join(findings) if len(findings) <= _MOST_NAMED else "hand-edits"
        flags = f"{'--drain ' * intent.drains}--ignore-findings {accepted}"
        remarks.append(f"To make them run what the ConfigMaps say, run: slipway reconfigure {flags}")
    return remarks


async def conclude_without_a_plan(kube: Kube, owner: Ref) -> list[str]:
    """The records still show which nodes it reached. A node keeps its label only if the ConfigMap holds that value."""
    reached: dict[Part, set[str]] = {}
    async for _, progress in progress_of_all(kube, RECORD, owner):
        if part := ON_NODES.get(progress.stage):
            reached.setdefault(part, set()).add(progress.node)
    for part, nodes in reached.items():
        held = digest(config_maps.content_of(await kube.read(part.ref), part))
        marked = kube.each(NODE, labels=f"{part.failure_label},{part.failure_label}!={held}", metadata_only=True)
        refs = [Ref(kind=NODE, name=name_of(node)) async for node in marked if name_of(node) in nodes]
        await kube.overwrite_each(refs, part.labelled(None))
    remarks = [
        f"Its plan is lost, and {some(nodes, _MOST_NAMED)} may differ from {part}." for part, nodes in reached.items()
    ]
    return [*remarks, "To see the differences, run: slipway reconfigure --check"] if remarks else []


async def _conclude(standing: Standing, remarks: list[str], *, succeeded: bool) -> set[str]:
    """Settles one ConfigMap and adds to the remarks. Returns the nodes that differ from it."""
    part = standing.part
    what = f"The {part.stage.replace('-', ' ')}"
    rewrites = standing.intent.rewrites(part)
    if standing.changed:
        remarks.append(f"{what} was reconfigured on {some(standing.changed)}.")
    elif succeeded and not standing.behind:
        remarks.append(f"{what} needed no restart.")
    if standing.failed:
        remarks.append(f"{what}'s change failed on {some(standing.failed)}.")
    is_settled = True
    try:
        if rewrites and (succeeded or standing.changed):  # The end may have come just ahead of the stage that saves.
            await standing.save(is_complete=succeeded)
        elif standing.failed and standing.undos and not (standing.same or (succeeded and standing.changed)):
            undone, is_settled = await standing.take_back()
            remarks += [f"The edit was taken out of {part}:", *(f"  {line}" for line in undone)] if undone else []
    except config_maps.Edited:
        remarks.append(f"Somebody has edited {part} meanwhile, and Slipway has left it so.")
        await standing.label(standing.marked, None)
        return standing.changed | standing.unknown
    if await standing.is_held():
        await standing.label(standing.marked - standing.behind, None)
        return await _lacking(standing, remarks)
    await standing.label(standing.marked - (set() if is_settled else standing.failed), None)
    # An earlier run that was stopped may have left it on a node.
    has = standing.changed | (standing.same if rewrites and standing.intent.components_of(part) else set())
    for nodes, verb in ((has, "is"), (standing.unknown, "may be")):
        remarks += [f"The change is not in {part}, but it {verb} on {some(nodes, _MOST_NAMED)}."] if nodes else []
    if not is_settled:
        remarks.append(f"Correct the rest of {part} yourself. To see it, run: slipway reconfigure --check")
    elif (standing.failed or succeeded) and not (has or standing.unknown):
        remarks.append(f"The change is not in {part}, and no node has it.")
    return has | standing.unknown


async def _lacking(standing: Standing, remarks: list[str]) -> set[str]:
    """A change is also lacking on a node that was excluded, or that joined before the ConfigMap was written."""
    rewrites = standing.intent.rewrites(standing.part)
    nodes = standing.kube.each(NODE, metadata_only=True)
    present = {name_of(node) async for node in nodes if standing.part == KUBELET or is_control_plane(node)}
    lacking = present - standing.changed - standing.same if rewrites else present & standing.behind
    if not (lacking and (rewrites or standing.changed or standing.failed or standing.unknown)):
        return set()
    remarks.append(f"The change is in {standing.part}, but not on {some(lacking, _MOST_NAMED)}.")
    return lacking
