"""Adopting a node's hand edits. Only values that are fit for a ConfigMap ever leave the node."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from slipway_operator.activities.kubeadm.adopted import edit_name
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.activities.reconfigure.actions import CERTIFICATES
from slipway_operator.activities.reconfigure.edits import (
    IMAGE_NOT_SHARED,
    Adopted,
    AdoptEdits,
    FindEdits,
    Offer,
    OnEdits,
    Survey,
    with_offers,
)
from slipway_operator.agent import adopted, edits
from slipway_operator.agent.checks.hand_edits import check_folder, tell_edits
from slipway_operator.agent.edit_patches import Written, documents_for, refitted, unpatched, why_not_adoptable
from slipway_operator.agent.edits import IMAGE, Edit, field_of, pod_settings
from slipway_operator.agent.reconfiguration import names
from slipway_operator.agent.releases import located
from slipway_operator.agent.rendering import Renderer
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.secrecy import may_be_secret
from slipway_operator.core.text import some
from slipway_operator.core.trial import COMPONENTS

_NO_PATCH = "No patch makes kubeadm write that as it runs. Put it back, or give a patch of your own."


@dataclass(frozen=True)
class _Node:
    """What runs here, and what kubeadm writes it from."""

    renderer: Renderer
    shared: Json
    """The KubeletConfiguration in the ConfigMap."""
    pods: Mapping[str, Json]
    kubelet: Json

    @classmethod
    async def read(cls, action: OnEdits, work: Work) -> Self:
        action = await located(action, work.host)
        given = action.configuration
        patches = given.patches | adopted.read(work.host)
        renderer = Renderer(work, action.binary("kubeadm"), action.node, given.cluster, patches)
        pods = edits.running_pods(work.host) if action.control_plane else {}
        if dig(given.cluster, "etcd", "external"):
            pods.pop("etcd", None)
        if pods:
            pods = dict(await edits.as_kubeadm_spells(renderer, pods))
        return cls(renderer, given.kubelet, pods, edits.running_kubelet(work.host))

    async def edits(self) -> list[Edit]:
        of_kubelet = edits.kubelet_edits(self.kubelet, self.shared, self.renderer.patches)
        return await edits.manifest_edits(self.renderer, self.pods) + of_kubelet

    def kept(self) -> set[tuple[str, str]]:
        documents = adopted.documents_in(self.renderer.patches)
        return {(each.component, each.setting) for each in documents if each.component in (KUBELET, *self.pods)}

    def against(self, written: Written, component: str, name: str) -> Edit:
        values = self.kubelet if component == KUBELET else pod_settings(component, self.pods[component])
        return Edit(component, name, values.get(name), written[component].get(name))

    async def unmatched(self, settings: set[tuple[str, str]]) -> set[tuple[str, str]]:
        """Those of the settings that the real kubeadm does not write as they run."""
        components = {component for component, _ in settings}
        rendered = await edits.render(self.renderer, self.pods if components - {KUBELET} else {})
        written = {name: pod_settings(name, rendered[name]) for name in rendered.keys() & self.pods.keys()}
        if KUBELET in components:
            written[KUBELET] = await self.renderer.kubelet_config(self.shared)
        return {each for each in settings if _differs(self.against(written, *each))}


def _differs(edit: Edit) -> bool:
    if edit.component == KUBELET:
        return bool(edits.kubelet_patch({edit.name: edit.want}, {edit.name: edit.have}))
    return bool(edit.have != edit.want)


async def find_edits(action: FindEdits, work: Work) -> Json:
    node = await _Node.read(action, work)
    found = await node.edits()
    settings = {(each.component, each.name) for each in found if action.to_undo or not each.pending}
    # An edit that is in a patch moves to the ConfigMap once all nodes have it.
    settings = settings - node.kept() if action.to_undo else settings | node.kept()
    written = await unpatched(node.renderer, node.pods, node.shared) if settings else {}
    changed = [edit for each in sorted(settings) if _differs(edit := node.against(written, *each))]
    offers = await _proven(action, node, _with_images_together(node, list(_offers(changed))))
    offered = {(each.component, each.name) for each in offers}
    stuck = [
        each
        for each in found
        if why_not_adoptable(each) or (each.name == IMAGE and (each.component, IMAGE) not in offered)
    ]
    named = [] if action.to_undo else await names.added_by_hand(node.renderer, node.pods)
    offers += [_offer_of_name(each) for each in named]
    new = [(each.component, each.name) for each in found if not each.pending and each not in stuck]
    new += [
        (CERTIFICATES, each) for each in named if each not in adopted.settings_in(node.renderer.patches, CERTIFICATES)
    ]
    findings = check_folder(action.node, work.host) if action.control_plane else []
    return Survey(
        edits=[edit_name(*each) for each in new],
        adopted=adopted.names_in(node.renderer.patches),
        offers=offers,
        findings=findings + _refusals(action.node, stuck),
    ).wire()


def _offers(changed: list[Edit]) -> Iterator[Offer]:
    for edit in changed:
        if edit.component == KUBELET:
            value = edits.kubelet_patch({edit.name: edit.want}, {edit.name: edit.have})[edit.name]
            if not may_be_secret(edit.name, value) and edit.name != "providerID":
                yield Offer(component=KUBELET, name=edit.name, value=value)
            continue
        field = field_of(edit.component, edit.name)
        value = _as_configured(edit, field)
        if value is not None and not may_be_secret(edit.name, value) and not why_not_adoptable(edit):
            yield Offer(component=edit.component, name=edit.name, field=field, value=value)
        elif field and edit.have is None:
            yield Offer(component=edit.component, name=edit.name, field=field)


def _offer_of_name(setting: str) -> Offer:
    certificate, _, name = setting.partition(" ")
    return Offer(component=CERTIFICATES, name=setting, field=".".join(names.SANS[certificate]), value=name)


def _as_configured(edit: Edit, field: str) -> Any:
    """None if the configuration cannot say it. A variable's value is always taken to be secret."""
    match field.rpartition(".")[2], edit.have:
        case "extraArgs", list(words) if all(word.startswith(f"{edit.name}=") for word in words):
            return [word.partition("=")[2] for word in words]
        case "extraVolumes", [{"hostPath": path} as volume, mount]:
            optional = {"readOnly": mount.get("readOnly"), "pathType": path.get("type")}
            given = {"name": volume["name"], "hostPath": path["path"], "mountPath": mount["mountPath"]}
            return given | {key: value for key, value in optional.items() if value}
        case "imageRepository", str(image):
            return image.rpartition("/")[0] or None
    return None


def _with_images_together(node: _Node, offers: list[Offer]) -> list[Offer]:
    """One field holds the repository of three components. etcd follows it too, unless it is given its own."""
    moved = [each for each in offers if each.field == "imageRepository"]
    if len(moved) < len(COMPONENTS) or len({each.value for each in moved}) > 1:
        return [each for each in offers if each not in moved]
    others = [each for each in offers if (each.component, each.name) != ("etcd", IMAGE)]
    if "etcd" not in node.pods:
        return others
    repository = pod_settings("etcd", node.pods["etcd"])[IMAGE].rpartition("/")[0]
    return [*others, Offer(component="etcd", name=IMAGE, field="etcd.local.imageRepository", value=repository)]


async def _proven(action: FindEdits, node: _Node, offers: list[Offer]) -> list[Offer]:
    """kubeadm reorders some values, overrules some and refuses others, so each offer is tried."""
    kept = []
    for of_kubelet in (False, True):
        tried = [each for each in offers if (each.component == KUBELET) == of_kubelet]
        offered = with_offers(action.configuration, tried)
        renderer = replace(node.renderer, cluster=offered.cluster, patches=offered.patches)
        settings = {(each.component, each.name) for each in tried}
        try:
            failed = await replace(node, renderer=renderer, shared=offered.kubelet).unmatched(settings)
        except ActionFailed:
            failed = settings
        kept += [each for each in tried if (each.component, each.name) not in failed]
    return kept


async def adopt_edits(action: AdoptEdits, work: Work) -> Json:
    """The patches are made anew from what runs, so any attempt may follow any other."""
    node = await _Node.read(action, work)
    found = await node.edits()
    fresh = {(each.component, each.name) for each in found if not each.pending}
    written = await unpatched(node.renderer, node.pods, node.shared) if fresh or node.kept() else {}
    needed = {each for each in node.kept() - fresh if _differs(node.against(written, *each))}
    earlier = adopted.documents_in(node.renderer.patches)
    documents = refitted([each for each in earlier if (each.component, each.setting) in needed], written)
    for component, name in sorted(fresh):
        documents += documents_for(node.against(written, component, name), node.pods.get(component, {}))

    def with_patches() -> _Node:
        patches = action.configuration.patches | adopted.files_of(documents)
        return replace(node, renderer=replace(node.renderer, patches=patches))

    if failed := await with_patches().unmatched(fresh):
        documents = [each for each in documents if (each.component, each.setting) not in failed]
    left = await with_patches().edits() if documents or earlier else found
    left += [node.against(written, *each) for each in failed - {(edit.component, edit.name) for edit in left}]
    documents += map(names.document_for, await names.added_by_hand(node.renderer, node.pods))
    # A manifest may have been moved away for a while, and its patches are still wanted.
    seen = {KUBELET, *node.pods, *([CERTIFICATES] if node.pods else [])}
    documents += [each for each in earlier if each.component not in seen]
    adopted.write(work.host, adopted.files_of(documents))
    pending = tell_edits(action.node, [each for each in left if each.pending])
    refusals = _refusals(action.node, [each for each in left if not each.pending])
    return Adopted(edits=adopted.names_in(adopted.read(work.host)), findings=[*refusals, *pending]).wire()


def _refusals(node: str, stuck: list[Edit]) -> list[Finding]:
    reasons: dict[tuple[str, str], list[str]] = {}
    for edit in stuck:
        otherwise = IMAGE_NOT_SHARED if edit.name == IMAGE else _NO_PATCH
        reasons.setdefault((edit.component, why_not_adoptable(edit) or otherwise), []).append(edit.name)
    return [
        Finding(check="hand-edits", subject=f"{node}/{component}", text=f"{component} on {node}: {some(each)}. {why}")
        for (component, why), each in reasons.items()
    ]
