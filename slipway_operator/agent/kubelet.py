"""The kubelet on this node: its command line, whether it is running well, and a kept copy of what ran before."""

import asyncio
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import yaml

from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.agent import pruning, services
from slipway_operator.agent.host import KEPT, Host
from slipway_operator.agent.work import ActionFailed, Tell, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.versions import Version
from slipway_operator.kube.in_pod import UNREACHABLE, exchange, in_thread

CONFIG = "/var/lib/kubelet/config.yaml"
KUBECONFIG = "/etc/kubernetes/kubelet.conf"
KUBEADM_FLAGS = "/var/lib/kubelet/kubeadm-flags.env"
REWRITTEN_BY_KUBEADM = (CONFIG, KUBEADM_FLAGS)
_UNIT_FOLDERS = tuple(f"{root}/systemd/system" for root in ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc"))
"""A file in a later folder hides one of the same name in an earlier folder."""
_USUAL_FILES = (KUBEADM_FLAGS, "/etc/default/kubelet", "/etc/sysconfig/kubelet")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(\w+)=[ \t]*(?:"((?:\\.|[^"\\])*)"|'([^']*)'|((?:\\.|[^\n\\])*))""", re.MULTILINE | re.DOTALL
)

_CHECKPOINTS = {
    "/var/lib/kubelet/cpu_manager_state": (
        *("cpuManagerPolicy", "cpuManagerPolicyOptions", "reservedSystemCPUs"),
        *("kubeReserved.cpu", "systemReserved.cpu"),
    ),
    "/var/lib/kubelet/memory_manager_state": ("memoryManagerPolicy", "reservedMemory"),
}
"""A kubelet does not start on a checkpoint that was written under other values of these. The first is the policy."""

_Sourced = tuple[str, str]
"""A file, and a text that is in it."""


def read_optional(host: Host, file: str) -> str:
    """Empty for a file that is absent, as systemd and the kubelet's unit allow."""
    try:
        return host.path(file).read_text(errors="replace")
    except (OSError, ValueError):
        return ""


def variables_in(host: Host, file: str) -> dict[str, str]:
    """The variables that an EnvironmentFile sets."""
    assignments = _ASSIGNMENT.findall(_without_comments(read_optional(host, file)))
    return {name: "".join(value).replace("\\\n", "").replace('\\"', '"') for name, *value in assignments}


def flags_by_file(host: Host) -> dict[str, list[str]]:
    """The words that systemd will pass to the kubelet after a daemon-reload, by the file that holds each flag."""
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
        for line in _without_comments(read_optional(host, file)).replace("\\\n", " ").splitlines():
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


def api_server_address(host: Host) -> str:
    """Where the kubelet reaches the API server, which needs no kube-proxy. Empty if kubeadm's file does not say."""
    try:
        server = yaml.safe_load(host.path(KUBECONFIG).read_text())["clusters"][0]["cluster"]["server"]
    except (OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
        return ""
    return server if isinstance(server, str) and server.startswith("https://") else ""


def stale_checkpoints(before: Json, after: Json) -> list[str]:
    """The files that must go when a kubelet moves from one configuration to the other."""
    return [
        file
        for file, fields in _CHECKPOINTS.items()
        if any(str(each.get(fields[0])).lower() == "static" for each in (before, after))
        and any(dig(before, *field.split(".")) != dig(after, *field.split(".")) for field in fields)
    ]


@dataclass(frozen=True)
class Kept:
    """A kubelet's binaries, with the files that `kubeadm upgrade` rewrites for its successor."""

    host: Host
    binary_dir: str
    version: str

    @property
    def folder(self) -> str:
        return f"{KEPT}/{self.version}"

    @property
    def keeper(self) -> str:
        """The uid of the resource that made the copy. It is written last, so an unfinished copy has none."""
        mark = self.host.path(f"{self.folder}/kept-by")
        return mark.read_text() if mark.exists() else ""

    def copy_of(self, file: str) -> str:
        return f"{self.folder}/{PurePosixPath(file).name}"

    def save(self, owner_uid: str) -> None:
        """Only a resource's first call copies, and it passes over what kubeadm has written for a newer kubelet."""
        if self.keeper != owner_uid:
            pruning.mark(self.host, self.folder, owner_uid)
            for file in self._files:
                if not self._is_as_kubeadm_left_it(file):
                    self.host.copy(file, self.copy_of(file))
            self.host.write(f"{self.folder}/kept-by", owner_uid.encode())

    def put_back(self) -> None:
        configs = (mapping_in(read_optional(self.host, file)) for file in (CONFIG, self.copy_of(CONFIG)))
        for checkpoint in stale_checkpoints(*configs):
            self.host.path(checkpoint).unlink(missing_ok=True)
        for file in self._files:
            self.host.copy(self.copy_of(file), file)
        self.forget_rewriting()

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Notes what kubeadm makes of the files. Until it ends, the note is empty, which stands for anything."""
        self.host.write(self._rewritten, b"{}")
        try:
            yield
        except ActionFailed:
            self._note_rewritten()
            raise
        self._note_rewritten()

    def forget_rewriting(self) -> None:
        """The files on the node are this kubelet's own again."""
        self.host.path(self._rewritten).unlink(missing_ok=True)

    def _note_rewritten(self) -> None:
        texts = {file: read_optional(self.host, file) for file in REWRITTEN_BY_KUBEADM}
        self.host.write(self._rewritten, json.dumps(texts).encode())

    def _is_as_kubeadm_left_it(self, file: str) -> bool:
        if file not in REWRITTEN_BY_KUBEADM or not (note := read_optional(self.host, self._rewritten)):
            return False
        return json.loads(note).get(file) in (None, read_optional(self.host, file))

    @property
    def _rewritten(self) -> str:
        return f"{self.folder}/rewritten.json"

    @property
    def _files(self) -> list[str]:
        return [f"{self.binary_dir}/kubelet", f"{self.binary_dir}/kubectl", *REWRITTEN_BY_KUBEADM]


async def installed_version(host: Host, binary_dir: str) -> Version | None:
    code, output = await host.execute([f"{binary_dir}/kubelet", "--version"])
    return None if code else Version.find(output)


async def keep(work: Work, binary_dir: str) -> Kept | None:
    """Keep the installed kubelet. None means that it is too broken to say its version."""
    if (version := await installed_version(work.host, binary_dir)) is None:
        return None
    kept = Kept(work.host, binary_dir, str(version))
    await asyncio.to_thread(kept.save, work.owner_uid)
    return kept


async def restart(work: Work, name: str) -> None:
    await services.restart(work, "kubelet", name)


async def comes_up(host: Host, patience: float, tell: Tell = lambda _: None, *, probation: float = 0) -> bool:
    """Whether the kubelet starts. This asks only systemd and the kubelet, since the API server may be down."""
    url = _health_url(host)
    answers = partial(_answers, url) if url else None
    return await services.comes_up(host, "kubelet", answers, patience, tell, probation)


async def last_log_lines(host: Host) -> str:
    return await services.last_log_lines(host, "kubelet")


def runtime_endpoint(host: Host) -> str:
    """The socket at which the kubelet finds its container runtime."""
    flags = " ".join(word for words in flags_by_file(host).values() for word in words)
    in_file = re.findall(r"""containerRuntimeEndpoint"?:[ \t]*["']?([^\s"',]+)""", read_optional(host, CONFIG))
    given = re.findall(r"--container-runtime-endpoint[= ](\S+)", flags)
    return str(["unix:///run/containerd/containerd.sock", *in_file, *given][-1])


def _health_url(host: Host) -> str:
    """Empty when the endpoint is turned off or cannot be known."""
    try:
        config = yaml.safe_load(host.path(CONFIG).read_text())
    except (FileNotFoundError, yaml.YAMLError):
        return ""
    flags = " ".join(word for words in flags_by_file(host).values() for word in words)
    given = dict(re.findall(r"--healthz-(port|bind-address)[= ](\S+)", flags))
    port = given.get("port") or str(dig(config, "healthzPort", default=10248))
    address = given.get("bind-address") or dig(config, "healthzBindAddress", default="127.0.0.1")
    return "" if port == "0" else f"http://{f'[{address}]' if ':' in address else address}:{port}/healthz"


async def _answers(url: str) -> bool:
    def ask() -> bool:
        with exchange("GET", url, connect_within=10, silence=10) as response:
            return response.status < 400

    try:
        return await in_thread(ask)
    except UNREACHABLE:
        return False
