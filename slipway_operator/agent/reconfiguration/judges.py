"""Asking the node's real binaries about new files, before any file is replaced."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from slipway_operator.activities.kubeadm.cluster import flags_of, mapping_in, yaml_of
from slipway_operator.activities.kubeadm.removals import flags_in
from slipway_operator.activities.reconfigure.actions import Change
from slipway_operator.agent import containers, kubelet
from slipway_operator.agent.host import USUAL_PATH, Host
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import last_lines

_NO_KUBELET = (
    *("--exit-on-lock-contention", "--lock-file=", "--tls-cert-file=/dev/null", "--tls-private-key-file=/dev/null"),
    *("--root-dir=/dev/null/none", "--cert-dir=/dev/null/none", "--kubeconfig=/dev/null/none"),
)
"""The first two end a kubelet just after it has validated everything. The others keep it off the node in any case."""
_VALIDATED = "cannot exit on lock file contention"
_COMPLAINT = re.compile(
    r'^(?:Error|panic): (.+)|"command failed" err="(.+)"|"msg":"command failed".*"err":"(.+)"'
    r"|^((?:flag provided but not defined|invalid .*value|flag needs an argument).+)",
    re.MULTILINE,
)
_UNKNOWN_FIELD = re.compile(r'(?:unknown|duplicate) field \\?"([^"\\]+)')
_READS_A_FILE = re.compile(r"--(?!log-file$).*(file|config|-key|-certificate|-authority)$")
_MUST_EXIST = {"File": Path.is_file, "Directory": Path.is_dir, "Socket": Path.is_socket}


def _complaint(output: str) -> str:
    found = _COMPLAINT.search(output)
    text = "".join(found.groups("")) if found else last_lines(output, 1)
    # The kubelet ends with all of its configuration.
    return text.replace('\\"', '"').partition(", path: &")[0][:500]


async def kubelet_refusal(work: Work, binary: str, config: Json, flags: list[str]) -> str:
    """Empty if that kubelet accepts the configuration. Left to itself, it would only warn of an unknown field."""
    file = work.note_file("kubelet-on-trial.yaml")
    work.host.write(file, yaml_of(config).encode())
    try:
        argv = ["env", "-i", f"PATH={USUAL_PATH}", binary, *flags, f"--config={file}", *_NO_KUBELET]
        _, output = await work.host.execute(argv)
    finally:
        work.host.path(file).unlink()
    if unknown := _UNKNOWN_FIELD.search(output):
        return f"it has no field {unknown[1]}"
    return "" if _VALIDATED in output else _complaint(output).replace(file, kubelet.CONFIG) or "it gave no answer"


async def judge_kubelet(work: Work, binary: str, config: Json, changes: list[Change]) -> list[str]:
    """Returns warnings."""
    by_file = kubelet.flags_by_file(work.host)
    words = [word for each in by_file.values() for word in each]
    file = flags_in(words).get("--config", [kubelet.CONFIG])[-1]
    if work.host.path(file) != work.host.path(kubelet.CONFIG):
        raise ActionFailed(f"the kubelet reads {file}, and kubeadm's configuration reaches only {kubelet.CONFIG}")
    if refusal := await kubelet_refusal(work, binary, config, words):
        raise ActionFailed(f"the kubelet refuses its new configuration: {refusal}")
    return list(_overruled(work.host, by_file, {each.setting for each in changes}))


def _overruled(host: Host, flags: dict[str, list[str]], fields: set[str]) -> Iterator[str]:
    """Most of the kubelet's flags are named after their fields. Its gates are merged, and not replaced."""
    by_flag = {name.lower(): name for name in fields - {"featureGates"}}
    for file, words in flags.items():
        given = flags_in(words)
        for flag in given:
            if name := by_flag.get(flag.replace("-", "")):
                yield f"The kubelet's flag {flag} in {file} overrules {name}."
        for folder in filter(None, given.get("--config-dir", [])[-1:]):
            for drop_in in sorted(host.path(folder).rglob("*.conf")):
                for name in sorted(fields & mapping_in(drop_in.read_text(errors="replace")).keys()):
                    yield f"The kubelet's drop-in {drop_in.name} in {folder} overrules {name}."


async def judge_pod(host: Host, node: str, component: str, pod: Json, changes: list[Change]) -> list[str]:
    """Returns warnings. A component reads its flags and feature gates before it acts on --version."""
    if lacks := list(_missing_files(host, pod, {each.setting for each in changes})):
        raise ActionFailed(f"{component} could not start: {'; '.join(lacks)}")
    container = pod["spec"]["containers"][0]
    program, *words = map(str, (*container.get("command", [""]), *container.get("args", ())))
    run = await entrance(host, node, component) if PurePosixPath(program).name == component else []
    if not run or (await host.execute([*run, program, "--version"])).exit_code:
        return [f"The flags of {component} were not checked, since crictl cannot run it in its container."]
    # Only the kubelet can fill in a $(VARIABLE).
    words = [word for word in words if "$(" not in word]
    code, output = await host.execute([*run, program, "--version", *words, "--version"])
    if code:
        raise ActionFailed(f"{component} refuses its new flags: {_complaint(output)}")
    return []


async def entrance(host: Host, node: str, component: str) -> list[str]:
    """A command that follows these words runs in the component's container. Empty if there is no way in."""
    if not (container := containers.newest(host, component, node)):
        return []
    labels = (f"io.kubernetes.pod.uid={container.pod_uid}", f"io.kubernetes.container.name={component}")
    _, listing = await host.execute(["crictl", "ps", "--quiet", *(f"--label={each}" for each in labels)])
    found = re.search(r"^[0-9a-f]{64}$", listing, re.MULTILINE)
    return ["crictl", "exec", found[0]] if found else []


def _missing_files(host: Host, pod: Json, changed: set[str]) -> Iterator[str]:
    volumes = {each["name"]: each.get("hostPath") for each in pod["spec"].get("volumes") or ()}
    for name, source in volumes.items():
        exists = _MUST_EXIST.get(dig(source, "type"))
        if exists and not exists(host.path(source["path"])):
            yield f"the volume {name} needs the {source['type'].lower()} {source['path']}, which this node lacks"
    mounts = sorted(pod["spec"]["containers"][0].get("volumeMounts") or (), key=lambda each: -len(each["mountPath"]))
    for flag, values in flags_of(pod).items():
        files = [PurePosixPath(each) for each in values if each.startswith("/") and "$(" not in each]
        for file in files if _READS_A_FILE.match(flag) else ():
            mount = next((each for each in mounts if file.is_relative_to(each["mountPath"])), None)
            if mount is None:
                # A custom image may hold the file, so only a new flag or a lost volume is suspect.
                if flag in changed or (host.path(str(file)).exists() and any("volume" in each for each in changed)):
                    yield f"{flag} names {file}, which no volume brings into the pod. Add it to extraVolumes"
            elif source := volumes.get(mount["name"]):
                on_node = PurePosixPath(source["path"], mount.get("subPath", ""), file.relative_to(mount["mountPath"]))
                if not host.path(str(on_node)).is_file():
                    yield f"{flag} needs the file {on_node}, which this node lacks"
