"""What people changed in the files that `kubeadm upgrade` rewrites. Values may be secret, so only names are told."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.adopted import ADOPT, edit_name
from slipway_operator.activities.kubeadm.certificates import LEAVES, MANIFESTS
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.removals import FLAG, KUBELET, Setting, in_configuration, in_words, is_refused
from slipway_operator.agent import adopted, edits, kubelet, static_pods
from slipway_operator.agent.actions import certificates
from slipway_operator.agent.edit_patches import overridden, why_not_adoptable
from slipway_operator.agent.edits import Edit
from slipway_operator.agent.host import Host
from slipway_operator.agent.rendering import Renderer
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.text import last_lines, some
from slipway_operator.core.trial import COMPONENTS
from slipway_operator.core.versions import Version

_MOST_NAMED = 20

IsRefused = Callable[[Setting], bool]
"""Whether a release on the way refuses the setting. Nobody can keep such a setting, so its loss only warns."""


async def check_hand_edits(action: Preflight, work: Work) -> list[Finding]:
    """The action's patches include the node's adopted ones."""
    renderer = Renderer(work, action.binary("kubeadm"), action.node, action.cluster_config, action.patches)
    found = edits.kubelet_edits(edits.running_kubelet(work.host), action.kubelet_config, action.patches)
    pods = edits.running_pods(work.host) if action.control_plane and action.cluster_config else {}
    if "etcd" in action.images.unused:
        pods.pop("etcd", None)
    try:
        found += await edits.manifest_edits(renderer, pods)
        held_back = await overridden(renderer, pods, action.kubelet_config)
        warnings = [each.but(blocking=False) for each in tell_overridden(action.node, held_back)]
    except ActionFailed as error:
        why = last_lines(error.output, 2, 300) or str(error)
        text = f"Cannot look for hand edits on {action.node} ({why}). Compare with `kubeadm upgrade diff` yourself."
        warnings = [Finding(check="hand-edits", subject=action.node, text=text, blocking=False)]
    refusal = partial(is_refused, [*map(Version.parse, action.versions)], action.images)
    command = f"{ADOPT}, with the same --kubeadm-patches" if adopted.apart_from(action.patches) else ADOPT
    return [*tell_edits(action.node, found, refusal, command), *warnings]


def tell_edits(
    node: str, found: Sequence[Edit], is_refused: IsRefused = lambda _: False, command: str = ADOPT
) -> Iterator[Finding]:
    for component in dict.fromkeys(each.component for each in found):
        finding = partial(Finding, check="hand-edits", subject=f"{node}/{component}")
        where = f"{kubelet.CONFIG if component == KUBELET else f'{component}.yaml'} on {node}"
        own = [each for each in found if each.component == component]
        refused = [each for each in own if _loses_only(is_refused, each)]
        if refused:
            text = f"kubeadm will take out of {where} what the new release refuses, in {_names(refused)}."
            yield finding(text=text, blocking=False)
        if lost := [each for each in own if not each.pending and each not in refused]:
            reasons = sorted(set(filter(None, map(why_not_adoptable, lost))))
            fixes = [*reasons, f"To keep {'the others' if reasons else 'them'}, run: {command}"]
            fixes = reasons if all(map(why_not_adoptable, lost)) else fixes
            yield finding(text=f"kubeadm will discard the edits to {_names(lost)} in {where}. {' '.join(fixes)}")
        if added := [each for each in own if each.pending]:
            yield finding(text=f"kubeadm will set {_names(added)} in {where}, as it is configured to.", blocking=False)


def tell_overridden(node: str, found: Iterable[tuple[str, str]]) -> Iterator[Finding]:
    for component, name in found:
        subject = f"{node}/{edit_name(component, name)}"
        text = (
            f"The new value of {name} does not reach {component} on {node}, which has an adopted patch for it. "
            f"To let it, run slipway reconfigure with --drop-edits {subject}."
        )
        yield Finding(check="adopted-edits", subject=subject, text=text)


def _names(found: Iterable[Edit]) -> str:
    return some((each.name for each in found), _MOST_NAMED)


def _loses_only(is_refused: IsRefused, edit: Edit) -> bool:
    def settings(value: object) -> set[Setting]:
        if edit.component == KUBELET:
            return {*in_configuration(KUBELET, "", {edit.name: value})}
        return {*in_words(edit.component, "", value)} if edit.name[0] == "-" and isinstance(value, list) else set()

    before = settings(edit.have)
    after = settings(edit.want)
    # A flag that holds a list, as --feature-gates does, goes with the last of its items.
    gone = {each for each in before - after if each.kind != FLAG} or before - after
    return bool(gone) and all(map(is_refused, gone))


def check_folder(node: str, host: Host) -> list[Finding]:
    """kubeadm knows a component only by its file's name, and the kubelet only by what is in the file."""
    ours = {name: static_pods.manifest_of(name) for name in (*COMPONENTS, "etcd")}
    rivals = static_pods.rivals(host, [*ours.values(), *certificates.other_readers(host, LEAVES).values()])
    texts = [f"On {node}, {each}. Move the copy out of {MANIFESTS}." for each in rivals]
    elsewhere = {pod["metadata"]["name"]: file for file, pod in static_pods.read_all(host).items()}
    for name, file in ours.items():
        if not static_pods.read(host, file) and (name in COMPONENTS or name in elsewhere):
            fix = f"Rename {elsewhere[name]}" if name in elsewhere else "Put it back"
            texts.append(f"kubeadm cannot upgrade {node} without a pod in {file}. {fix}.")
    return [Finding(check="manifests", subject=node, text=text) for text in texts]
