"""A few everyday programs, for steps and hooks to call: echo, env, touch, rm and apt-get."""

from collections.abc import Mapping
from contextvars import ContextVar
from itertools import takewhile

from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.simulators.reboot import REBOOT_REQUIRED

ENVIRONMENT = ContextVar[Mapping[str, str]]("ENVIRONMENT")
"""What `env` gave the program that is running."""
FOLDER = ContextVar[str]("FOLDER")
"""The folder that `env` started it in."""


def register(registry: Registry) -> None:
    registry.programs |= {"echo": _echo, "env": _env, "touch": _touch, "rm": _rm, "apt-get": _apt_get}
    registry.probes.append("env -i")


async def _echo(call: Call) -> None:
    call.print(" ".join(call.args))


async def _env(call: Call) -> None:
    words = call.args[1:] if call.args[:1] == ["-i"] else call.args
    settings = list(takewhile(lambda word: "=" in word, words))
    given = dict(each.partition("=")[::2] for each in settings)
    folder = FOLDER.set(given.pop("--chdir", "/"))
    before = ENVIRONMENT.set(given)
    try:
        code, output = await call.machine.execute(words[len(settings) :])
    finally:
        ENVIRONMENT.reset(before)
        FOLDER.reset(folder)
    raise Exit(output, code)


async def _touch(call: Call) -> None:
    for name in parse_flags(call.args).words:
        if not call.machine.path(name).parent.is_dir():
            raise Exit(f"touch: cannot touch '{name}': No such file or directory")
        call.machine.path(name).touch()


async def _rm(call: Call) -> None:
    flags = parse_flags(call.args, switches=["-f"])
    for name in flags.words:
        if not call.machine.path(name).exists() and not flags.on("-f"):
            raise Exit(f"rm: cannot remove '{name}': No such file or directory")
        call.machine.path(name).unlink(missing_ok=True)


async def _apt_get(call: Call) -> None:
    flags = parse_flags(call.args, switches=["--yes", "--only-upgrade"])
    match flags.words:
        case ["update"]:
            call.print("Reading package lists... Done")
        case ["install", *packages] if packages and flags.on("--yes"):
            call.print("\n".join(f"Setting up {package} ..." for package in packages))
            if any(package.startswith("linux-") for package in packages):
                call.machine.write(REBOOT_REQUIRED, "*** System restart required ***\n")
        case _:
            raise Exit("E: the simulated apt-get knows only: update, and install --yes PACKAGE...", 100)
