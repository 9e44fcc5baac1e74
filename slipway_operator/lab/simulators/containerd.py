"""containerd: its configuration, its service and its plugins. It runs no containers."""

import tomllib
from functools import partial

import tomlkit

from slipway_operator.agent.containerd import CONFIG
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Machine
from slipway_operator.lab.machines.registry import Program, Registry
from slipway_operator.lab.machines.world import World

FLAWS = ("refuses-config", "crashes", "unreported")
_PROGRAM = "/usr/bin/containerd"
_DEFAULT_CONFIG = """\
# The lab's containerd.
version = 3

[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'

[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
SystemdCgroup = true
"""


def register(registry: Registry) -> None:
    registry.files.append(lambda machine: machine.write(CONFIG, _DEFAULT_CONFIG))
    registry.programs["containerd"] = _containerd
    registry.programs["systemctl"] = partial(_systemctl, registry.programs["systemctl"])
    registry.programs["ctr"] = partial(_ctr, registry.programs["ctr"])
    registry.probes.append("containerd ")


def flaws_in(world: World) -> dict[str, str]:
    """What is wrong with each version."""
    flaws: dict[str, str] = world.state.setdefault("containerd-flaws", {})
    return flaws


async def start(machine: Machine) -> None:
    """Runs the binary on disk. A machine without packages has none, and its containerd always starts."""
    _, version = machine.load(_PROGRAM)
    flaw = flaws_in(machine.world).get(str(version))
    machine.state["containerd-failed"] = flaw == "crashes"
    if version and not flaw:
        reported = {"containerRuntimeVersion": f"containerd://{str(version)[1:]}"}
        await machine.world.patch(NODE, machine.name, {"status": {"nodeInfo": reported}}, status=True)


def _load(machine: Machine, path: str) -> Json:
    try:
        return tomllib.loads(machine.path(path).read_text() if machine.path(path).exists() else _DEFAULT_CONFIG)
    except tomllib.TOMLDecodeError as error:
        raise Exit(f"containerd: failed to load TOML from {path}: {error}") from None


async def _containerd(call: Call) -> None:
    flags = parse_flags(call.args, options=["--config"], switches=["--version"])
    if flags.on("--version"):
        call.print(f"containerd github.com/containerd/containerd {call.version or 'v2.1.4'}")
    elif flags.words == ["config", "default"]:
        call.print(_DEFAULT_CONFIG)
    elif flags.words not in (["config", "dump"], ["config", "migrate"]):
        raise Exit("The simulated containerd knows only --version, and config default, dump and migrate.")
    elif flaws_in(call.world).get(str(call.version)) == "refuses-config":
        raise Exit(f'containerd: failed to load TOML from {CONFIG}: invalid plugin key URI "cri"')
    else:
        call.print(tomlkit.dumps(_load(call.machine, flags.value("--config") or CONFIG)))


async def _systemctl(others: Program, call: Call) -> None:
    machine = call.machine
    match call.args:
        case ["restart", "containerd"]:
            _load(machine, CONFIG)
            await start(machine)
            if machine.state["containerd-failed"]:
                raise Exit("Job for containerd.service failed because the control process exited with error code.")
        case ["show", "containerd", _]:
            call.print(f"ExecStart={{ path={_PROGRAM} ; argv[]={_PROGRAM} ; ignore_errors=no }}\nNRestarts=0")
            call.print(f"ActiveState={'failed' if machine.state.get('containerd-failed') else 'active'}")
        case ["is-active", *_, "containerd"]:
            raise Exit(code=3 if machine.state.get("containerd-failed") else 0)
        case _:
            await others(call)


async def _ctr(others: Program, call: Call) -> None:
    if call.args[-2:] != ["plugins", "list"]:
        await others(call)
    elif call.machine.state.get("containerd-failed"):
        raise Exit('ctr: failed to dial "/run/containerd/containerd.sock": context deadline exceeded')
    else:
        call.print("TYPE ID PLATFORMS STATUS\nio.containerd.grpc.v1 cri - ok")
