"""The kubeadm patches that keep this node's own hand edits. They may hold secrets, so they never leave the node.

Each document in them is about one setting, and begins with a comment that names it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import yaml

from slipway_operator.activities.kubeadm.adopted import ADOPT, ADOPTED, ADOPTED_FOLDER, edit_name
from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.agent.host import Host, sync_folder
from slipway_operator.agent.work import ActionFailed

# The ends of the files' names, in the order in which kubeadm applies them.
REMOVE = "1-remove+strategic.yaml"
SET = "2-set+strategic.yaml"
FLAGS = "3-flags+json.yaml"
MERGE = "fields+merge.yaml"
_KUBELETS_TARGET = "kubeletconfiguration"
_HEADING = re.compile(r"^# (.+?) replaces (.+)$", re.MULTILINE)

Patches = Mapping[str, str]
"""By file name. It may hold a user's patches too."""


class Document(NamedTuple):
    component: str
    part: str
    """The end of its file's name."""
    setting: str
    replaces: Any
    """What kubeadm wrote for the setting, when it was adopted."""
    body: Any


def read(host: Host) -> dict[str, str]:
    files = host.path(ADOPTED_FOLDER).glob(f"[!.]*{ADOPTED}*.yaml")
    return {file.name: file.read_text(encoding="utf-8-sig", errors="replace") for file in files}


def write(host: Host, patches: Patches) -> None:
    """After a crash halfway, the node differs from its patches. Preflight then blocks, as it did before adoption."""
    folder = host.path(ADOPTED_FOLDER)
    present = read(host)
    for name, text in patches.items():
        if present.get(name) != text:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            host.write(f"{ADOPTED_FOLDER}/{name}", text.encode())
    for name in present.keys() - patches.keys():
        (folder / name).unlink()
        sync_folder(folder)


def apart_from(patches: Patches) -> dict[str, str]:
    """The user's own patches."""
    return {name: text for name, text in patches.items() if ADOPTED not in name}


def documents_in(patches: Patches) -> list[Document]:
    found = []
    for name in sorted(patches.keys() - apart_from(patches).keys()):
        target, _, part = name.partition(ADOPTED)
        component = KUBELET if target == _KUBELETS_TARGET else target
        for text in filter(str.strip, re.split(r"(?m)^---\s*$", patches[name])):
            try:
                ((setting, replaces),) = _HEADING.findall(text)
                found.append(Document(component, part, setting, json.loads(replaces), yaml.safe_load(text)))
            except (ValueError, yaml.YAMLError):  # Their messages would quote the text.
                fix = f"Delete that file, and run {ADOPT}"
                raise ActionFailed(f"{ADOPTED_FOLDER}/{name} is not as Slipway wrote it. {fix}") from None
    return [each for each in found if each.body]


def files_of(documents: Iterable[Document]) -> dict[str, str]:
    """The bodies are JSON, since kubeadm and PyYAML disagree on which strings need quotes."""
    files: dict[str, str] = {}
    for each in sorted(documents, key=lambda each: each.setting):
        name = f"{_KUBELETS_TARGET if each.component == KUBELET else each.component}{ADOPTED}{each.part}"
        heading = f"# {each.setting} replaces {json.dumps(each.replaces, sort_keys=True, default=str)}"
        body = json.dumps(each.body, sort_keys=True, ensure_ascii=False, default=str)
        files[name] = f"{files[name]}---\n{heading}\n{body}\n" if name in files else f"{heading}\n{body}\n"
    return files


def settings_in(patches: Patches, component: str) -> set[str]:
    return {each.setting for each in documents_in(patches) if each.component == component}


def names_in(patches: Patches) -> list[str]:
    return sorted({edit_name(each.component, each.setting) for each in documents_in(patches)})
