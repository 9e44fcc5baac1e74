"""After the action `real_packages`, this computer's apt and dpkg look after the packages in each machine's root.

They get only the options that are listed here, with every path led into that root. The packages have no scripts, and
their mirror is a folder.
"""

import asyncio
import hashlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import partial
from pathlib import Path

from slipway_operator.lab.errors import LabError
from slipway_operator.lab.machines.binaries import binary
from slipway_operator.lab.machines.machine import Call, Exit, Machine
from slipway_operator.lab.machines.registry import Program, Registry
from slipway_operator.lab.machines.world import World, in_parallel
from slipway_operator.lab.simulators import containerd, reboot
from slipway_operator.lab.simulators.utilities import FOLDER

ORDER = 200
_PROGRAMS = ("apt-get", "apt-cache", "apt-mark", "dpkg", "dpkg-query", "dpkg-deb")
_KERNEL = "linux-image-amd64"
_FIRST = {"openssl": "3.0.1-1", "curl": "8.0.1-1", "containerd": "1.7.24-1", _KERNEL: "6.1.37-1"}
_SUITES = ("lab", "lab-security")
_OPTIONS = re.compile(
    r"--(quiet|simulate|yes|reinstall|no-remove|no-install-recommends|ignore-hold|allow-change-held-packages"
    r"|allow-downgrades|only-upgrade|with-new-pkgs|print-architecture|verify|force-confold|configure|pending|show"
    r"|showformat=.*|search|status|listfiles|extract|build|root-owner-group)|-Znone"
    r"|--option=(Dir::(Etc::(Source(List|Parts)|Preferences)|Cache::(src)?pkgcache)=(/.*)?|DPkg::Lock::Timeout=\d+"
    r"|APT::(Get::[\w-]+|Cmd::Pattern-Only|Update::Error-Mode|Solver)=\w+|DPkg::Options::=--force-confold)"
)
_FOLDERS = ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists", "var/cache/apt", "var/log/apt")


@dataclass
class _Mirror:
    folder: Path
    # For each suite, the index's entry for each name and version.
    entries: dict[str, dict[tuple[str, str], str]] = field(default_factory=lambda: {suite: {} for suite in _SUITES})
    # apt takes an index of the same size and second as its last one for unchanged.
    changed_at: int = 1_700_000_000

    @property
    def image(self) -> Path:
        """A root with the first packages installed, which every machine starts from."""
        return self.folder / "image"


def register(registry: Registry) -> None:
    for name in _PROGRAMS:
        registry.programs[name] = partial(_program, registry.programs.get(name))
    registry.probes += [r"apt-get .*(--simulate | download |--option\S+ update$)", "apt-cache", "apt-mark showhold"]
    registry.probes += ["dpkg-(query|deb)", "dpkg --(print|verify)", "env --chdir"]
    registry.on_join.append(_equip)
    for action in (real_packages, publish, installed):
        registry.actions[action.__name__] = action


async def real_packages(world: World) -> None:
    if not all(map(shutil.which, _PROGRAMS)):
        raise LabError("real_packages needs apt and dpkg on this computer.")
    if "mirror" in world.state:
        return
    mirror = world.state["mirror"] = _Mirror(world.home.roots / ".mirror")
    for folder in (*_FOLDERS, "var/lib/dpkg/info", "var/lib/dpkg/updates"):
        (mirror.image / folder).mkdir(parents=True)
    (mirror.image / "var/lib/dpkg/status").touch()
    (mirror.image / "etc/os-release").write_text("ID=lab\nVERSION_ID=1\n")
    sources = [f"deb [trusted=yes] copy:{mirror.folder} {suite}/\n" for suite in _SUITES]
    (mirror.image / "etc/apt/sources.list").write_text("".join(sources))
    await publish(world, _FIRST)
    await _must(mirror.image, "apt-get", "update")
    await _must(mirror.image, "apt-get", "install", "--yes", *_FIRST)
    await in_parallel(_equip, list(world.machines.values()))


async def _equip(machine: Machine) -> None:
    if mirror := machine.world.state.get("mirror"):
        shutil.copytree(mirror.image, machine.root, dirs_exist_ok=True)
        await reboot.boot_newest_kernel(machine)
        await containerd.start(machine)


async def publish(
    world: World, packages: dict[str, str], security: bool = False, drop_old: bool = False, flaw: str = ""
) -> None:
    """`drop_old` takes their earlier versions off the mirror. `flaw` is that of the containerd among them."""
    mirror = _mirror_of(world)
    if flaw not in ("", *containerd.FLAWS):
        raise LabError(f"There is no flaw named {flaw}. Choose one of: {', '.join(containerd.FLAWS)}.")
    for name, version in packages.items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]+", name) or not re.fullmatch(r"\d+\.\d+\.\d+-\d+", version):
            raise LabError(f"{name}={version} is not a package's name with a version such as 1.2.3-1.")
        for entries in mirror.entries.values() if drop_old else ():
            for old in [key for key in entries if key[0] == name]:
                del entries[old]
        upstream = version.partition("-")[0]
        add = partial(_add, mirror, _SUITES[security], version)
        if name == _KERNEL:
            release = f"{upstream.rpartition('.')[0]}.0-{upstream.rpartition('.')[2]}-amd64"
            await add(f"linux-image-{release}", {f"boot/vmlinuz-{release}": b""})
            await add(name, {}, f"Depends: linux-image-{release} (= {version})\n")
        elif name == "containerd":
            containerd.flaws_in(world)[f"v{upstream}"] = flaw
            await add(name, {"usr/bin/containerd": binary(name, f"v{upstream}")})
        else:
            await add(name, {f"usr/share/{name}/version": version.encode()})
    mirror.changed_at += 1
    for suite, entries in mirror.entries.items():
        index = "\n".join(entries.values()).encode()
        (mirror.folder / suite).mkdir(exist_ok=True)
        (mirror.folder / suite / "Packages").write_bytes(index)
        checksum = f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} Packages\n"
        (mirror.folder / suite / "Release").write_text(f"Suite: {suite}\nDate: {formatdate(usegmt=True)}\n{checksum}")
        for file in ("Packages", "Release"):
            os.utime(mirror.folder / suite / file, (mirror.changed_at, mirror.changed_at))


async def _add(mirror: _Mirror, suite: str, version: str, name: str, files: dict[str, bytes], more: str = "") -> None:
    control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: -\nDescription: -\n{more}"
    package = mirror.folder / f"{name}_{version}_all.deb"
    with tempfile.TemporaryDirectory(dir=mirror.folder) as tree:
        for file, content in {"DEBIAN/control": control.encode(), **files}.items():
            _write(Path(tree, file), content)
        await _must(mirror.image, "dpkg-deb", "--root-owner-group", "-Znone", "--build", tree, str(package))
    content = package.read_bytes()
    where = f"Filename: {package.name}\nSize: {len(content)}\nSHA256: {hashlib.sha256(content).hexdigest()}\n"
    mirror.entries[suite][name, version] = control + where


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.parent.chmod(0o755)
    file.write_bytes(content)
    file.chmod(0o755)


async def installed(world: World, node: str) -> dict[str, str]:
    _mirror_of(world)
    listing = await _must(world.machine(node).root, "dpkg-query", "--show")
    return dict(line.split() for line in listing.splitlines())


def _mirror_of(world: World) -> _Mirror:
    if "mirror" not in world.state:
        raise LabError("The machines have no packages yet. Call real_packages first.")
    mirror: _Mirror = world.state["mirror"]
    return mirror


async def _program(otherwise: Program | None, call: Call) -> None:
    machine = call.machine
    if "mirror" not in call.world.state:
        if otherwise is None:
            raise Exit(f"failed to execute {call.argv[0]}: No such file or directory", 127)
        await otherwise(call)
        return
    if refused := [word for word in call.args if word.startswith("-") and not _OPTIONS.fullmatch(word)]:
        raise Exit(f"E: the lab does not pass {refused[0]} to the real {call.argv[0]}", 100)
    if any("/" in word and not word.startswith(("/", "-")) for word in call.args):
        raise Exit(f"E: the lab passes no relative path to the real {call.argv[0]}", 100)

    def inside(word: str) -> str:
        found = re.fullmatch(r"(--option=[\w:]+=|)(/.*)", word)
        is_place = found and found[2] != "/dev/null" and call.argv[0] != "dpkg-query"
        return f"{found[1]}{machine.path(found[2])}" if found and is_place else word

    kernels = reboot.kernels_of(machine)
    # A program that has begun is left to end, even if the machine reboots.
    running = _run(machine.root, call.argv[0], *map(inside, call.args), folder=machine.path(FOLDER.get("/")))
    code, output = await asyncio.shield(call.world.spawn(running))
    if reboot.kernels_of(machine) != kernels:
        machine.write(reboot.REBOOT_REQUIRED, "*** System restart required ***\n")  # As a kernel's script does.
    raise Exit(output.replace(str(machine.root), ""), code)


async def _must(root: Path, *argv: str) -> str:
    code, output = await _run(root, *argv, folder=root)
    if code:
        raise LabError(f"{' '.join(argv)} failed:\n{output}")
    return output


async def _run(root: Path, program: str, *arguments: str, folder: Path) -> tuple[int, str]:
    if arguments == ("--print-architecture",):
        return 0, "amd64\n"  # Whatever this computer is. Every package is for all architectures.
    of_dpkg = [f"--root={root}", f"--log={root}/var/log/dpkg.log", "--force-not-root,bad-path,unsafe-io"]
    settings = {"Dir": f"{root}/", "Dir::State::status": f"{root}/var/lib/dpkg/status", "Dpkg::Use-Pty": "0"}
    settings |= {"APT::Architecture": "amd64", "APT::Architectures": "amd64", "Acquire::Languages": "none"}
    settings |= {"APT::Sandbox::User": "root", "APT::Cache-Start": "1048576", "Acquire::Retries": "0"}
    lines = [f'{key} "{value}";\n' for key, value in (*settings.items(), *(("DPkg::Options::", o) for o in of_dpkg))]
    config = root / "etc/apt/lab.conf"
    if not config.exists() or config.read_text() != "".join(lines):
        config.write_text("".join(lines))
    leading = {"dpkg": of_dpkg, "dpkg-query": [f"--admindir={root}/var/lib/dpkg"]}.get(program, [])
    process = await asyncio.create_subprocess_exec(
        *(program, *leading, *arguments),
        cwd=folder,
        env={"PATH": os.environ["PATH"], "APT_CONFIG": str(config), "LC_ALL": "C"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return await process.wait(), output.decode()
