"""A simulated binary ends in a line that says what it is."""

import re

from slipway_operator.lab.versions import Version, parse_version

RELEASED = ("kubeadm", "kubelet", "kubectl")


def binary(name: str, version: Version | str) -> bytes:
    return f"slipway-lab-binary {name} {version}\n".encode()


def identify(content: bytes) -> tuple[str, Version] | None:
    match = re.search(rb"slipway-lab-binary (\S+) (v\d+\.\d+\.\d+)\n\Z", content)
    return (match[1].decode(), parse_version(match[2].decode())) if match else None
