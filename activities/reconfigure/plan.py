"""Plans a Reconfiguration: check every node, then the control plane, the kubelets and kube-proxy.

A node's ConfigMap is written after the nodes, so that it never holds a value that no node has come back with.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.plan import refuse_nodes_without_agents
from slipway_operator.activities.kubeadm.steps import AwaitNewContainers, NoteContainers
from slipway_operator.activities.kubeadm.upgrade import control_planes
from slipway_operator.activities.reconfigure import rules
from slipway_operator.activities.reconfigure.actions import ApplyConfiguration, CheckConfiguration
from slipway_operator.activities.reconfigure.merge import Merger, differences, settings, unknown_fields
from slipway_operator.activities.reconfigure.models import (
    CLUSTER,
    KUBE_PROXY,
    KUBELET,
    Intent,
    Part,
    ReconfigurationOptions,
    ReconfigurationSpec,
)
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_control_plane
from slipway_operator.core.objects import dig, digest, is_true, name_of
from slipway_operator.core.plan import DIFFERENCES, Blueprint, PlannedNode, Stage, Wave, arrange, without_excluded
from slipway_operator.core.policy import Policy
from slipway_operator.core.steps import ApiStep, Drain, HealthGate, OnNode, Step, Uncordon
from slipway_operator.core.text import count, some
from slipway_operator.core.versions import Version

CHECK_STAGE = "check"
CHECK = ApiStep(name=CheckConfiguration.name, title=CheckConfiguration().describe(), asks_agent=True)
RECHECK = ApiStep(name="recheck-configuration", title="look for a difference")
APPLY = "apply the new configuration"
"""The title by which a record's log shows what came of that step."""
SAVE = "save-configuration"
ROLL_PROXY = ApiStep(name="roll-kube-proxy", title=f"write {KUBE_PROXY}, and replace kube-proxy's pods")
_MOST_REFUSALS = 10


class Stored(NamedTuple):
    """A configuration as its ConfigMap holds it."""

    content: Json
    is_edited: bool = False
    """Its last writer was neither kubeadm nor Slipway."""


@dataclass(frozen=True)
class Situation:
    stored: Mapping[Part, Stored]
    """Those that the request is about, and always the ClusterConfiguration."""
    nodes: Sequence[Json]
    control_plane: ControlPlane
    proxy_is_stale: bool = False
    """A pod of kube-proxy is older than its configuration."""


def merged_into(own: Json, part: Part, given: Json) -> tuple[Json, list[str]]:
    """The new configuration, and what was to be removed but is not there."""
    given = dict(given)
    if Version.find(f"v{given.get('kubernetesVersion')}") == Version.find(str(own.get("kubernetesVersion"))):
        given.pop("kubernetesVersion", None)
    if dig(given, "apiServer", "timeoutForControlPlane") and own.get("apiVersion") == CLUSTER.api_versions[0]:
        # v1beta4 has no such field, and kubeadm reads it only while it builds a node.
        given["apiServer"] = {key: each for key, each in given["apiServer"].items() if key != "timeoutForControlPlane"}
    merger = Merger(own)
    return merger.merge(given, part.shape, part.field), merger.absent


class Planner:
    def __init__(self, spec: ReconfigurationSpec, options: ReconfigurationOptions, situation: Situation) -> None:
        self._spec = spec
        self._options = options
        self._situation = situation
        self._everyone = sorted(situation.nodes, key=name_of)
        self._chosen = without_excluded(self._everyone, options)
        named = {node for node, _ in spec.dropped_from}
        if unknown := named - {"", *map(name_of, self._chosen)}:
            raise BadInput(f"spec.dropEdits: there is no node {some(unknown)}, or it is excluded.")
        if named and "" not in named and not spec.parts:
            self._chosen = [node for node in self._chosen if name_of(node) in named]
        self._old = {part: stored.content for part, stored in situation.stored.items()}
        self._new = dict(self._old)
        self._warnings: list[str] = []
        for part, given in spec.parts.items():
            self._new[part], absent = merged_into(self._old[part], part, given)
            self._warnings += [f"{name} is not in {part}, so there is nothing to remove." for name in absent]
        self._changes = {part: differences(self._old[part], self._new[part], part.shape) for part in self._old}

    def plan(self) -> Blueprint:
        self._refuse_the_unsafe()
        intent = self._intent()
        changing = list(self._changing_stages(intent))
        involved = {node for stage in changing for node in stage.nodes}
        nodes = [node for node in self._everyone if name_of(node) in involved]
        refuse_nodes_without_agents(changing, nodes)
        waves = [Wave(name="nodes", nodes=list(map(name_of, nodes)))]
        # The digests make the plan's id, and so its confirmation, depend on what the ConfigMaps say.
        check = Stage(name=CHECK_STAGE, steps=[CHECK], waves=waves, non_disruptive=True, detail=intent.before)
        return Blueprint(
            goal=self._goal(),
            nodes={name_of(node): PlannedNode.of(node) for node in nodes},
            stages=[check, *([] if self._spec.check_only else changing)] if changing else [],
            warnings=[*self._warnings, *self._cautions(intent)],
            detail={"intent": intent.wire(), DIFFERENCES: self._notes(changing)},
        )

    def _refuse_the_unsafe(self) -> None:
        plane = self._situation.control_plane
        running = set(plane.versions())
        if running and running != {plane.configured}:
            raise BadInput(
                f"kubernetesVersion is {plane.configured} in {CLUSTER}, but the control plane runs "
                f"{some(map(str, running))}.\nIf an upgrade is half done, finish it first, with: "
                f"slipway upgrade --to {max(running)}\nIf somebody edited that field, put it back."
            )
        is_external = bool(dig(self._old[CLUSTER], "etcd", "external"))
        if running and is_external == bool(plane.etcd):
            said, found = ("external", "run") if is_external else ("local", "do not run")
            raise BadInput(f"etcd is {said} in {CLUSTER}, but the control planes {found} it. Put that back.")
        refused = [
            line
            for part, changes in self._changes.items()
            for line in rules.refusals(part, self._old[part], self._new[part], changes)
        ]
        subnet = dig(self._old[CLUSTER], "networking", "podSubnet")
        applies_proxy_edit = self._situation.proxy_is_stale and not self._spec.parts
        if applies_proxy_edit and subnet and self._old[KUBE_PROXY].get("clusterCIDR", "") not in ("", subnet):
            raise BadInput(
                f"clusterCIDR in {KUBE_PROXY} is not podSubnet in {CLUSTER}. Put back the one that was edited."
            )
        if refused:
            raise BadInput("\n".join([*refused[:_MOST_REFUSALS], "Leave that out. Nothing was changed."]))

    def _intent(self) -> Intent:
        """A file reaches the components that it names, so that running it again brings along a node that is behind."""
        components = {component for _, component in self._spec.dropped_from}
        if self._spec.is_bare:
            components = {*rules.CONTROL_PLANE, *(part.stage for part in self._old)}
        stated = set()
        edited = [part for part, stored in self._situation.stored.items() if stored.is_edited and self._spec.is_bare]
        for part, stored in self._situation.stored.items():
            given = [path for path, _ in settings(self._spec.parts.get(part), part.shape)]
            paths = [*given, *(each.path for each in self._changes[part])]
            components |= rules.components_of(part, paths)
            # A node reports a kubelet's field as a whole, and its other keys may be the node's own.
            stated |= {"/".join(rules.on_a_node(part, path)) for path in paths if part == CLUSTER or len(path) == 1}
            stated |= rules.stated_in(part, stored.content) if part in edited else set()
        restarts_proxy = KUBE_PROXY in self._old and bool(self._changes[KUBE_PROXY] or self._situation.proxy_is_stale)
        return Intent(
            spec=self._spec.but(policy=Policy()),
            binaries=self._options.binaries,
            before={part.config_map: digest(content) for part, content in self._old.items()},
            after={part.config_map: digest(content) for part, content in self._new.items()},
            components=sorted(
                components - {KUBE_PROXY.stage} - (set() if self._situation.control_plane.etcd else {"etcd"})
            ),
            stated=sorted(stated),
            edited=[part.config_map for part in edited],
            drains=KUBELET in self._old
            and (bool(self._drained_for()) if self._spec.drain is None else self._spec.drain),
            restarts_proxy=restarts_proxy,
        )

    def _changing_stages(self, intent: Intent) -> Iterator[Stage]:
        components = intent.components_of(CLUSTER)
        masters = [node for node in self._chosen if is_control_plane(node)]
        if (components or intent.rewrites(CLUSTER)) and (masters or self._spec.parts):
            note, wait = (ApiStep(name=each.name, title=each.title) for each in (NoteContainers, AwaitNewContainers))
            steps: list[Step] = [note, self._apply(components), wait, HealthGate()]
            yield from self._on_nodes(CLUSTER, intent, control_planes(masters), steps)
        if KUBELET.stage in intent.components and self._chosen:
            restart: list[Step] = [self._apply([KUBELET.stage]), HealthGate()]
            steps = [Drain(), *restart, Uncordon()] if intent.drains else restart
            yield from self._on_nodes(KUBELET, intent, self._chosen, steps)
        if intent.restarts_proxy:
            yield Stage(name=KUBE_PROXY.stage, steps=[ROLL_PROXY], waves=self._once(), cluster_wide=True)

    def _on_nodes(self, part: Part, intent: Intent, nodes: Sequence[Json], steps: Sequence[Step]) -> Iterator[Stage]:
        yield Stage(name=part.stage, steps=[RECHECK, *steps], waves=arrange(nodes, self._options), preparing=1)
        if intent.rewrites(part):
            save = ApiStep(name=SAVE, title=f"write {part}", arguments={"configMap": part.config_map})
            yield Stage(name=f"save-{part.config_map}", steps=[save], waves=self._once(), non_disruptive=True)

    def _apply(self, components: list[str]) -> OnNode:
        return OnNode.doing(ApplyConfiguration(components=components)).but(title=APPLY)

    def _once(self) -> list[Wave]:
        """For a stage that changes no node. Its record needs one all the same."""
        first = min(
            self._chosen or self._everyone, key=lambda node: not (is_control_plane(node) and is_true(node, "Ready"))
        )
        return [Wave(name="once", nodes=[name_of(first)], serial=True)]

    def _drained_for(self) -> set[str]:
        fields = {each.path[0] for each in self._changes[KUBELET]}
        return {field for node in self._chosen for field in rules.needing_a_drain(fields, self._new[KUBELET], node)}

    def _goal(self) -> str:
        if self._spec.drop_edits and not self._spec.parts:
            return f"{'Check dropping' if self._spec.check_only else 'Drop'} {some(self._spec.drop_edits, 3)}"
        if not self._spec.parts:
            return f"{'Compare the nodes with' if self._spec.check_only else 'Apply'} what the ConfigMaps say"
        names = {CLUSTER: "the control plane", KUBELET: "the kubelets", KUBE_PROXY: "kube-proxy"}
        *others, last = (names[part] for part in self._spec.parts)
        what = f"{', '.join(others)} and {last}" if others else last
        return f"Check a change to {what}" if self._spec.check_only else f"Reconfigure {what}"

    def _notes(self, stages: Sequence[Stage]) -> dict[str, list[str]]:
        reached = {stage.name: stage.nodes for stage in stages}
        notes: dict[str, list[str]] = {}
        for part in self._spec.parts:
            nodes = reached.get(part.stage, [])
            where = "every node" if part == KUBE_PROXY else f"{count(len(nodes), 'node')} ({some(nodes)})"
            for each in self._changes[part]:
                component, _ = rules.on_a_node(part, each.path)
                notes.setdefault(f"{component}, on {where}" if component else "kubeadm", []).append(str(each))
            if not self._changes[part]:
                notes[part.kind] = [f"This is in {part} already. Only a node that differs from it is changed."]
        if KUBELET.stage in reached and self._spec.drain is None and (fields := self._drained_for()):
            notes["Drains"] = [f"Each node that differs is drained, for {some(fields)}."]
        return notes

    def _cautions(self, intent: Intent) -> Iterator[str]:
        for part, changes in self._changes.items():
            yield from rules.cautions(part, self._new[part], changes)
            for name, guess in unknown_fields(self._old[part], part.shape) if self._spec.is_bare else ():
                yield f"Slipway does not know {name}, in {part}.{guess}"
        if CLUSTER.config_map in intent.edited:
            yield "Slipway applies no edit of images, dns, proxy or kubeadm's featureGates. The next upgrade would."
        left_out = {name_of(node) for node in self._everyone} - {name_of(node) for node in self._chosen}
        if left_out and any(map(intent.rewrites, intent.parts)):
            yield f"The ConfigMaps are shared, so the next upgrade brings this change to {some(left_out)} too."
        if intent.restarts_proxy:
            yield "kube-proxy's DaemonSet replaces its pods on every node at its own pace, without canaries or pauses."
            if down := [name_of(node) for node in self._everyone if not is_true(node, "Ready")]:
                yield f"That DaemonSet may not get past {some(down)}, which must be Ready."
