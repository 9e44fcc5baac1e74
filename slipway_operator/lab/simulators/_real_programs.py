"""What the simulators leave to the real kubeadm and kubectl, which only read what they are given."""

import asyncio
import json
import re
from collections.abc import Iterator

import yaml

from slipway_operator.core.model import Json
from slipway_operator.lab.machines.machine import Exit, Machine

_PATCH_FILE = re.compile(r"[^+]*(?:\+(strategic|merge|json))?\.(?:yaml|json)")
_ANSWERS: dict[tuple[str, ...], tuple[int | None, str]] = {}


async def _run(machine: Machine, program: str, *words: str, stdin: str) -> tuple[int | None, str]:
    """A fleet asks the same thing many times."""
    key = (program, *words, stdin)
    if key not in _ANSWERS:
        process = await asyncio.create_subprocess_exec(
            machine.world.home.settings.programs / program,
            *words,
            env={"KUBECONFIG": "/dev/null"},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        output, errors = await process.communicate(stdin.encode())
        _ANSWERS[key] = process.returncode, (errors if process.returncode else output).decode()
    return _ANSWERS[key]


async def validate(machine: Machine, documents: list[Json]) -> str:
    """What `kubeadm config validate` objects to. The lab has only one kubeadm, so this goes by its version."""
    given = {each["kind"]: each for each in documents}
    cluster = given.get(
        "ClusterConfiguration", {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration"}
    )
    given["ClusterConfiguration"] = cluster | {"kubernetesVersion": "v1.34.3"}
    given["InitConfiguration"] = {
        "apiVersion": cluster["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
        "nodeRegistration": {"name": "node", "criSocket": "unix:///run/unused.sock"},
    }
    text = yaml.safe_dump_all(given.values())
    code, output = await _run(machine, "kubeadm", "config", "validate", "--config=/dev/stdin", stdin=text)
    return output if code else ""


async def patched(machine: Machine, target: str, text: str, folder: str) -> str:
    """The file after kubeadm's patches for that target, which `kubectl patch --local` applies with the same library."""
    for kind, patch in _patches(machine, target, folder):
        # kubectl does not know the kubelet's type, whose lists have no merge keys anyway.
        how = "merge" if (target, kind) == ("kubeletconfiguration", "strategic") else kind
        words = ("patch", "--local", "--filename=-", "--output=yaml", f"--type={how}", f"--patch={patch}")
        code, text = await _run(machine, "kubectl", *words, stdin=text)
        if code:
            raise Exit(
                f'error: could not apply the following patch of type "{kind}" to target "{target}":\n{patch}\n: {text}'
            )
    return text


def _patches(machine: Machine, target: str, folder: str) -> Iterator[tuple[str, str]]:
    for file in sorted(machine.path(folder).glob(f"{target}*")) if folder else ():
        if name := _PATCH_FILE.fullmatch(file.name):
            try:
                documents = list(filter(None, yaml.safe_load_all(file.read_text())))
            except yaml.YAMLError:
                raise Exit(f'error: could not convert patch to JSON: file "{file.name}"') from None
            yield from ((name[1] or "strategic", json.dumps(each)) for each in documents)
