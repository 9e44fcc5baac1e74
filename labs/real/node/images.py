"""The runtime's images, and the two ways to ask about them: CRI for kubeadm, and crictl for the agent."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import grpc

from labs.real.layout import CRI_SOCKET, Layout
from slipway_operator.core.agent_pods import PYTHON_IMAGE
from slipway_operator.core.versions import Version
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Exit

_CONTROL_PLANE = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
_FIRST_TAG_OF_NEW_ETCD = Version(3, 5, 26)
# Neither conda-forge nor Debian has etcd 3.6, so its image runs a 3.5, which has older names for two flags.
_AS_ETCD_3_5 = {
    "--feature-gates=InitialCorruptCheck=true": "--experimental-initial-corrupt-check=true",
    "--watch-progress-notify-interval=5s": "--experimental-watch-progress-notify-interval=5s",
}


class Images:
    """The registry has every image but the Kubernetes releases that the lab lacks."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._present: set[str] = set()

    def pull(self, image: str) -> None:
        name, tag = _split(image)
        if name.startswith("kube-") and tag not in self._layout.releases:
            raise Exit(f'failed to pull and unpack image "{image}": not found')
        self._present.add(image)

    def command_line(self, image: str, command: Sequence[str]) -> list[str]:
        """Empty for an image whose program does not run here, such as CoreDNS or kube-proxy."""
        name, tag = _split(image)
        if image == PYTHON_IMAGE:
            return [sys.executable, *command[1:]]
        if name in _CONTROL_PLANE:
            return [str(self._layout.releases[tag] / name), *command[1:]]
        if name == "etcd":
            is_new = Version.parse(tag.partition("-")[0]) >= _FIRST_TAG_OF_NEW_ETCD
            programs = self._layout.new_etcd if is_new else self._layout.old_etcd
            return [str(programs / name), *(_AS_ETCD_3_5.get(flag, flag) for flag in command[1:])]
        return []

    async def crictl(self, args: list[str]) -> str:
        match parse_flags(args, switches=["--quiet"]).words:
            case ["inspecti", image] if image not in self._present:
                raise Exit(f'no such image "{image}" present')
            case ["inspecti" | "pull", image]:
                self.pull(image)
                return ""
        raise Exit("the lab's crictl knows only ps, exec, inspecti and pull")

    async def serve_cri(self) -> grpc.aio.Server:
        """kubeadm reads so few fields that the messages are put together here, by their numbers in CRI's api.proto."""
        conditions = [_field(1, _field(1, kind) + _TRUE_IN_FIELD_2) for kind in (b"RuntimeReady", b"NetworkReady")]
        info = _field(2, _field(1, b"config") + _field(2, b"{}"))  # kubeadm 1.31 needs the key.
        methods: dict[str, dict[str, Callable[[bytes], bytes]]] = {
            "RuntimeService": {
                "Version": lambda _: b"".join(map(_field, (1, 2, 3, 4), (b"0.1.0", b"slipway-lab", b"1.0.0", b"v1"))),
                "Status": lambda _: _field(1, b"".join(conditions)) + info,
                "RuntimeConfig": lambda _: _field(1, b""),
            },
            "ImageService": {"ImageFsInfo": lambda _: b"", "ImageStatus": self._status, "PullImage": self._pull},
        }
        server = grpc.aio.server()
        for service, answers in methods.items():
            handlers = {name: grpc.unary_unary_rpc_method_handler(_rpc(answer)) for name, answer in answers.items()}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(f"runtime.v1.{service}", handlers)])
        Path(CRI_SOCKET).parent.mkdir()
        server.add_insecure_port(f"unix://{CRI_SOCKET}")
        await server.start()
        return server

    def _status(self, request: bytes) -> bytes:
        image = _first_field(_first_field(request))
        size = b"\x20\x01"  # The client refuses an image without an id and a size.
        return _field(1, _field(1, image) + size) if image.decode() in self._present else b""

    def _pull(self, request: bytes) -> bytes:
        image = _first_field(_first_field(request))
        self.pull(image.decode())
        return _field(1, image)


def _split(image: str) -> tuple[str, str]:
    name, _, tag = image.rpartition("/")[2].partition(":")
    return name, tag


def _rpc(answer: Callable[[bytes], bytes]) -> Callable[[bytes, object], Awaitable[bytes]]:
    async def handle(request: bytes, _context: object) -> bytes:
        return answer(request)

    return handle


_TRUE_IN_FIELD_2 = b"\x10\x01"


def _field(number: int, content: bytes) -> bytes:
    """A string or a message of under 128 bytes, whose length therefore takes one."""
    return bytes([number << 3 | 2, len(content)]) + content


def _first_field(message: bytes) -> bytes:
    return message[2 : 2 + message[1]]
