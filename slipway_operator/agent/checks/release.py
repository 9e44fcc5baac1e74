"""What the coming releases refuse on this node. Where it can, this asks the new kubeadm and kubelet themselves."""

import re
from collections.abc import Iterator, Mapping

from slipway_operator.activities.kubeadm import removals
from slipway_operator.activities.kubeadm import removals as settings
from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.removals import KUBELET, Setting
from slipway_operator.activities.kubeadm.rules import Defect, Trait, has, rules_of, suffers
from slipway_operator.agent import kubelet
from slipway_operator.agent.actions.kubeadm import write_files
from slipway_operator.agent.edits import patched_kubelet_fields
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import Work
from slipway_operator.core.text import last_lines, some
from slipway_operator.core.versions import Version

_ERROR = re.compile(r"\[ERROR ([^\]]+)\]: (.{1,400})")
_WARNING = re.compile(r"\[WARNING ([^\]]+)\]: (.{1,600})")
_LOGGED_WARNING = re.compile(r"^W\d{4} \S+ +\d+ (\w+)\.go:\d+\] (.{1,600})", re.MULTILINE)


def check_settings(action: Preflight, host: Host, flags: Mapping[str, list[str]]) -> list[Finding]:
    """`flags` are the kubelet's, by file. The patches may come from a folder that only this node can see."""
    hops = list(map(Version.parse, action.versions))
    patched = [
        each for each in settings.in_patches(action.patches) if action.control_plane or each.component == KUBELET
    ]
    found = removals.check_settings(patched, hops, action.images)
    return found + removals.check_settings(_of_kubelet(action.node, host, flags), hops, action.images, node=action.node)


def _of_kubelet(node: str, host: Host, flags: Mapping[str, list[str]]) -> Iterator[Setting]:
    for file, words in flags.items():
        yield from settings.in_words(KUBELET, f"{file} on {node}", words)
    given = settings.flags_in(word for words in flags.values() for word in words)
    # kubeadm writes its own file anew, from the ConfigMap and the patches, before the new kubelet starts.
    files = [file for file in given.get("--config", [])[-1:] if host.path(file) != host.path(kubelet.CONFIG)]
    for folder in filter(None, given.get("--config-dir", [])[-1:]):
        root = host.path(folder)
        files += [f"{folder.rstrip('/')}/{each.relative_to(root)}" for each in sorted(root.rglob("*.conf"))]
    for file in files:
        yield from settings.in_file(KUBELET, f"{file} on {node}", kubelet.read_optional(host, file))


def check_cgroups(action: Preflight, host: Host) -> list[Finding]:
    refusing = [each for each in action.versions if has(Version.parse(each), Trait.REFUSES_CGROUP_V1)]
    is_v1 = host.path("/sys/fs/cgroup/memory").is_dir() and not host.path("/sys/fs/cgroup/cgroup.controllers").exists()
    settings = action.kubelet_config | patched_kubelet_fields(action.patches)
    if not refusing or not is_v1 or settings.get("failCgroupV1") is False:
        return []
    text = (
        f"{action.node} uses cgroup v1, on which the kubelet {refusing[0]} does not start. Boot it with cgroup v2. "
        "Or set failCgroupV1: false in the ConfigMap kube-system/kubelet-config, and add SystemVerification to "
        "slipway.dev/ignore-preflight-errors."
    )
    return [Finding(check="cgroups", subject=action.node, text=text)]


async def check_flags(action: Preflight, host: Host, new_kubelet: str, version: str) -> list[Finding]:
    """Asks the new kubelet itself, which parses every flag before it acts on --version, but looks at no gate."""
    flags = kubelet.flags_by_file(host)
    release = Version.parse(version)
    found = check_settings(action, host, flags) if version == action.versions[0] else []
    holds_a_flag = any(map(str.strip, kubelet.variables_in(host, kubelet.KUBEADM_FLAGS).values()))
    if suffers(release, Defect.NEEDS_A_KUBELET_FLAG) and not holds_a_flag:
        text = (
            f"kubeadm {version} fails halfway when {kubelet.KUBEADM_FLAGS} holds no flag, as on {action.node}. "
            "Use a later patch, or put a harmless flag there, such as --v=0."
        )
        found.append(Finding(check="release", subject=f"{version}/{action.node}", text=text))
    passed = [each for each in map(Version.parse, action.versions) if each <= release]
    cleaned = {flag for each in passed for flag in rules_of(each.minor).cleaned_flags}
    for file, words in flags.items():
        kept = [word for word in words if file != kubelet.KUBEADM_FLAGS or word.partition("=")[0] not in cleaned]
        for what in await _rejected(host, new_kubelet, kept):
            text = f"The kubelet {version} rejects {what} in {file} on {action.node}. Correct that file."
            found.append(Finding(check="kubelet-flags", subject=action.node, text=text))
    return found


async def _rejected(host: Host, new_kubelet: str, words: list[str]) -> list[str]:
    """Only names are taken from the kubelet's answer, because it quotes values, which may be secret."""
    found = []
    while words:
        code, output = await host.execute([new_kubelet, "--version", *words, "--version"])
        if not code and Version.find(output):
            break
        named = re.search(r'(?:unknown flag: |" for \\?"(?:-\w, )?)(--[\w.-]+)', output)
        what = named[1] if named else "the flags"
        found.append(what)
        rest = [word for word in words if word.partition("=")[0] != what]
        # Only a flag that holds its own value can be dropped to look for the next.
        words = rest if rest != words and what not in words else []
    return found


async def ask_kubeadm(action: Preflight, work: Work, kubeadm: str) -> list[Finding]:
    """Runs kubeadm's own checks for the next minor only, since it refuses a cluster that is further behind."""
    config_file, _ = write_files(action, work.host, work.note_file("kubeadm"))
    found: dict[str, Finding] = {}
    for argv in action.kubeadm_checks(kubeadm, config_file):
        work.tell("kubeadm's own checks")
        code, output = await work.host.execute(argv)
        found |= {each.text: each for each in _warnings(action, output)}
        if code:
            return [_refusal(action, output), *found.values()]
    return list(found.values())


def _refusal(action: Preflight, output: str) -> Finding:
    errors = dict(_ERROR.findall(output))
    said = "; ".join(f"{name}: {text}" for name, text in errors.items()) or " ".join(last_lines(output, 4, 600).split())
    way = f", or add {some(errors)} to slipway.dev/ignore-preflight-errors" if errors else ""
    text = f"kubeadm {action.next_version} would refuse to upgrade {action.node} ({said}). Mend that{way}."
    return Finding(check="kubeadm", subject=action.node, text=text)


def _warnings(action: Preflight, output: str) -> list[Finding]:
    """kubeadm also warns of each error that it was told to ignore."""
    ignored = {name.lower() for name in action.ignored_errors}
    return [
        Finding(
            check="kubeadm",
            subject=f"{action.node}/{name}",
            text=f"kubeadm {action.next_version} warns: {text.strip()}",
            blocking=False,
        )
        for name, text in (*_WARNING.findall(output), *_LOGGED_WARNING.findall(output))
        if not {"all", name.lower()} & ignored
    ]
