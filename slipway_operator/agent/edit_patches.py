"""The patches that keep an edit. Each names only what was changed, so that it also fits what a later kubeadm writes."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.agent import adopted, edits
from slipway_operator.agent.adopted import FLAGS, MERGE, REMOVE, SET, Document
from slipway_operator.agent.edits import IMAGE, KUBEADMS_CHOICE, PROBES, PROGRAM, Edit, pod_settings
from slipway_operator.agent.rendering import Renderer
from slipway_operator.core.model import Json
from slipway_operator.core.objects import changes, dig, merged, patched

_FIRST_CONTAINER = "/spec/containers/0"
_DELETE_WORDS = "$deleteFromPrimitiveList/command"
_NOT_ADOPTABLE = {
    "--service-cluster-ip-range": "A changed service subnet cannot be adopted, since kubeadm also issues certificates "
    "and places the DNS by it. Put it back, or finish the change by hand, with networking.serviceSubnet in the "
    "ConfigMap kube-system/kubeadm-config.",
    PROGRAM: "A command line that starts another program cannot be adopted. Put it back.",
    "name": "A pod cannot be adopted unless kubeadm's container comes first, under its own name. Put it there.",
}

Written = Mapping[str, Json]
"""For each component, what kubeadm writes without the adopted patches, by the settings' names."""


def why_not_adoptable(edit: Edit) -> str:
    return "" if edit.component == KUBELET else _NOT_ADOPTABLE.get(edit.name, "")


async def unpatched(renderer: Renderer, pods: Mapping[str, Json], kubelet_config: Json) -> Written:
    users = adopted.apart_from(renderer.patches)
    rendered = await edits.render(replace(renderer, patches=users), pods)
    given = patched(kubelet_config, edits.patched_kubelet_fields(users))
    return {name: pod_settings(name, rendered[name]) for name in pods} | {KUBELET: given}


def documents_for(edit: Edit, pod: Json) -> list[Document]:
    """`edit.want` is what kubeadm writes without adopted patches, and `pod` is the one that runs."""
    if edit.component == KUBELET:
        patch = edits.kubelet_patch({edit.name: edit.want}, {edit.name: edit.have})
        bodies = [(MERGE, patch)] if patch else []
    elif edit.have == edit.want or edit.name == IMAGE or why_not_adoptable(edit):
        bodies = []  # A patch can give an image only with its tag, which would hold every upgrade back.
    else:
        bodies = list(_of_flag(edit) if edit.name.startswith("-") else _of_pod(edit, pod))
    return [Document(edit.component, part, edit.name, edit.want, body) for part, body in bodies]


def _of_flag(edit: Edit) -> Iterator[tuple[str, Any]]:
    """Words are taken out by value, not by position. Ours go too, so that a user's patch may add the same."""
    gone = list(dict.fromkeys([*(edit.want or ()), *(edit.have or ())]))
    yield REMOVE, _in_container(edit, {_DELETE_WORDS: gone})
    if edit.have:
        # kubeadm quotes a patch that fails, so the test has a document that holds no value.
        yield FLAGS, [{"op": "test", "path": f"{_FIRST_CONTAINER}/name", "value": edit.component}]
        yield FLAGS, [{"op": "add", "path": f"{_FIRST_CONTAINER}/command/-", "value": word} for word in edit.have]


def _of_pod(edit: Edit, pod: Json) -> Iterator[tuple[str, Any]]:
    """An item of a list is removed and then added, since a strategic patch would merge the two."""
    have = edit.have
    want = edit.want
    containers = pod["spec"]["containers"]
    removal: Json
    addition: Json
    match edit.name.split(" ", 2):
        case ["the", "label" | "annotation" as kind, key]:
            yield SET, {"metadata": {f"{kind}s": {key: have}}}
            return
        case ["the", "variable", name]:
            removal = _in_container(edit, {"env": [_without("name", name)]})
            # A variable may refer to those before it.
            addition = _in_container(edit, _in_order("env", containers[0].get("env") or [], have))
        case ["the", "volume", name]:
            mounts = [_without("mountPath", each["mountPath"]) for each in (want or [])[1:]]
            removal = _with_volume(edit, _without("name", name), *mounts)
            addition = _with_volume(edit, *have) if have else {}
        case ["the", "container", name]:
            removal = {"spec": {"containers": [_without("name", name)]}}
            addition = {"spec": _in_order("containers", containers, have)}
        case _:
            key = edit.name.removeprefix("spec.")
            # Later releases probe a port by the name that they give it.
            numbers = {probe: dig(containers[0], probe, "httpGet", "port") for probe in PROBES if key == "ports"}
            pinned = {probe: {"httpGet": {"port": number}} for probe, number in numbers.items() if number}
            if isinstance(have, dict) and isinstance(want, dict):
                have = _difference(want, have)
                want = None
            removal, addition = (
                _in_container(edit, fields) if key == edit.name else {"spec": fields}
                for fields in ({key: None}, {key: have} | pinned)
            )
    if want is not None:
        yield REMOVE, removal
    if have is not None:
        yield SET, addition


def _in_container(edit: Edit, fields: Json) -> Json:
    return {"spec": {"containers": [{"name": edit.component, **fields}]}}


def _with_volume(edit: Edit, volume: Json, *mounts: Json) -> Json:
    return merged({"spec": {"volumes": [volume]}}, _in_container(edit, {"volumeMounts": mounts}) if mounts else {})


def _without(key: str, value: str) -> Json:
    return {key: value, "$patch": "delete"}


def _in_order(key: str, items: list[Json], item: Json) -> Json:
    return {key: [item], f"$setElementOrder/{key}": [{"name": name} for name in {each["name"]: 0 for each in items}]}


def _difference(old: Json, new: Json) -> Json:
    """The least merge patch that turns one into the other."""
    changed = {key: value for key, value in new.items() if value != old.get(key)}
    inner = {key for key, value in changed.items() if isinstance(value, dict) and isinstance(old.get(key), dict)}
    return dict.fromkeys(old.keys() - new.keys()) | changed | {key: _difference(old[key], new[key]) for key in inner}


def refitted(documents: list[Document], written: Written) -> list[Document]:
    """The same edits, on top of what kubeadm writes now. They still fit what it wrote before."""
    found = []
    for each in documents:
        want = written[each.component].get(each.setting)
        body = deepcopy(each.body)
        if each.part == REMOVE and each.setting.startswith("-"):
            gone = body["spec"]["containers"][0][_DELETE_WORDS]
            gone += [word for word in want or () if word not in gone]
        found.append(each._replace(replaces=want, body=body))
    return found


async def overridden(
    renderer: Renderer, pods: Mapping[str, Json], kubelet_config: Json, asked: Sequence[Sequence[str]] = ()
) -> list[tuple[str, str]]:
    """The components and settings whose adopted patches hold back a value that is new since adoption, or `asked` for.

    Each of `asked` is a component, a setting, and any keys within that.
    """
    documents = [each for each in adopted.documents_in(renderer.patches) if each.setting not in KUBEADMS_CHOICE]
    pods = pods if any(each.component in pods for each in documents) else {}
    written = await unpatched(renderer, pods, kubelet_config)
    final = {name: pod_settings(name, pod) for name, pod in (await edits.render(renderer, pods)).items()}
    final[KUBELET] = edits.with_adopted(written[KUBELET], renderer.patches)
    found = set()
    for component, _, name, before, _ in (each for each in documents if each.component in written):
        compare = edits.kubelet_patch if component == KUBELET else _difference
        value = {name: written[component].get(name)}
        paths = [
            keys for of, setting, *keys in asked if (of, setting) == (component, name.removeprefix("the variable "))
        ]
        is_denied = any(dig(value, name, *keys) != dig(final[component], name, *keys) for keys in paths)
        if is_denied or changes(final[component], compare({name: before}, value)):
            found.add((component, name))
    return sorted(found)
