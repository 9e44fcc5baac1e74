"""The kubelet's command line, read from systemd's files as it will be after the upgrade's daemon-reload."""

import re
import shlex
from pathlib import PurePosixPath

from slipway_operator.agent.host import Host

_UNIT_FOLDERS = tuple(f"{root}/systemd/system" for root in ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc"))
"""A file in a later one hides its namesake in an earlier one."""
_USUAL_FILES = ("/var/lib/kubelet/kubeadm-flags.env", "/etc/default/kubelet", "/etc/sysconfig/kubelet")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(\w+)=[ \t]*(?:"((?:\\.|[^"\\])*)"|'([^']*)'|((?:\\.|[^\n\\])*))""", re.MULTILINE | re.DOTALL
)

_Sourced = tuple[str, str]
"""A file, and a text that is in it."""


def read(host: Host, file: str) -> str:
    """Empty for a file that is absent, as systemd and the kubelet's unit allow."""
    try:
        return host.path(file).read_text(errors="replace")
    except (OSError, ValueError):
        return ""


def variables_in(host: Host, file: str) -> dict[str, str]:
    """Those of an EnvironmentFile."""
    assignments = _ASSIGNMENT.findall(_without_comments(read(host, file)))
    return {name: "".join(value).replace("\\\n", "").replace('\\"', '"') for name, *value in assignments}


def flags_by_file(host: Host) -> dict[str, list[str]]:
    """The words that systemd passes to the kubelet, under the file in which each flag is written."""
    unit = _read_unit(host)
    variables: dict[str, _Sourced] = {}
    for file, text in unit["Environment"]:
        variables |= {name: (file, value) for name, _, value in (word.partition("=") for word in _split(text))}
    files = [text.removeprefix("-") for _, text in unit["EnvironmentFile"]]
    arguments = _arguments(unit["ExecStart"])
    for file in files if arguments is not None else (*_USUAL_FILES, *files):
        variables |= {name: (file, value) for name, value in variables_in(host, file).items()}
    if arguments is None:  # A script starts the kubelet, and presumably passes the usual variables on.
        arguments = [("", f"${name}") for name in variables if re.fullmatch(r"KUBELET_\w*ARGS", name)]
    found: dict[str, list[str]] = {}
    flag_file = ""
    for argument in arguments:
        file, words = _expand(argument, variables)
        for word in words:
            flag_file = file if word.startswith("-") or not flag_file else flag_file  # A value stays with its flag.
            found.setdefault(flag_file, []).append(word)
    return found


def _read_unit(host: Host) -> dict[str, list[_Sourced]]:
    units = [file for folder in _UNIT_FOLDERS if host.path(file := f"{folder}/kubelet.service").is_file()]
    drop_ins = {
        each.name: f"{folder}/kubelet.service.d/{each.name}"
        for folder in _UNIT_FOLDERS
        for each in host.path(f"{folder}/kubelet.service.d").glob("*.conf")
    }
    found: dict[str, list[_Sourced]] = {"Environment": [], "EnvironmentFile": [], "ExecStart": []}
    for file in (*units[-1:], *(drop_ins[name] for name in sorted(drop_ins))):
        for line in _without_comments(read(host, file)).replace("\\\n", " ").splitlines():
            key, _, text = map(str.strip, line.partition("="))
            if key in found:
                found[key] = [*found[key], (file, text)] if text else []  # An empty one clears the list.
    return found


def _arguments(commands: list[_Sourced]) -> list[_Sourced] | None:
    """What follows the kubelet in ExecStart. None when that does not name it."""
    for file, command in commands[-1:]:
        words = _split(command)
        for position, word in enumerate(words):
            if word.startswith("--"):
                break
            if PurePosixPath(word).name == "kubelet":
                return [(file, each) for each in words[position + 1 :]]
    return None


def _expand(argument: _Sourced, variables: dict[str, _Sourced]) -> tuple[str, list[str]]:
    """systemd splits a $NAME that stands alone into words, and puts a ${NAME} in as it is."""
    file, word = argument
    if re.fullmatch(r"\$\w+", word):
        file, text = variables.get(word[1:], ("", ""))
        return file, _split(text)
    return file, [re.sub(r"\$\{(\w+)\}", lambda match: variables.get(match[1], ("", ""))[1], word)]


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # systemd puts up with a quote that is never closed.
        return text.split()
