"""A small operating system for the real apt and dnf, whose mirror a test moves on."""

import asyncio
import itertools
import os
import shutil
import subprocess
import uuid

from labs.driver.debian import unpack
from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import Finished
from slipway_operator.core.node_task import NodeTaskSpec
from tests.kubeadm.package_repositories import Debs, Package, Rpms
from tests.kubeadm.scratch_node import ScratchNode

SSL_CONFIG, RUNTIME_CONFIG = "/etc/openssl.conf", "/etc/containerd/config.toml"
RUNTIME_UNIT = "/usr/lib/systemd/system/containerd.service"
CUT_POWER = "/tmp/cut-power"
_CONTAINERD = """#!/bin/sh
case "$*" in
--version) echo containerd github.com/containerd/containerd {version}.0.0 ;;
"config dump") cat {config} ;;
"config migrate") cat {config}; ! grep -q removed {config} ;;
esac
"""


def _package(name, version, **more):
    return Package(name, version, {f"/usr/share/{name}/{version}": ""} | more.pop("files", {}), **more)


def _versions(version):
    """Each version's files differ. The first is what a node starts with."""
    later = version != "1"
    runtime = {"/usr/bin/containerd": _CONTAINERD.format(version=version, config=RUNTIME_CONFIG)}
    runtime |= dict.fromkeys((RUNTIME_CONFIG, RUNTIME_UNIT), f"# {version}\n")
    dies = f"if rm {CUT_POWER} 2>/dev/null; then kill -9 $PPID; else touch /tmp/ssl-{version}-set-up; fi"
    return [
        _package("openssl", version, files={SSL_CONFIG: version}, configuration=(SSL_CONFIG,), script=dies),
        _package("containerd", version, files=runtime, configuration=(RUNTIME_CONFIG,)),
        _package("sshd", version, files={"/usr/lib/systemd/system/sshd.service": version}),
        _package("linux", version, needs=(f"linux{version}", ">=", version)),
        _package(f"linux{version}", version),
        _package("kernel", version, is_kernel=True),
        _package("plugin", version, needs=("kubelet", ">=", version)),
        _package("rival", version, conflicts="nano" if later else ""),
        *(_package(name, version) for name in ("curl", "nano", "kubelet")),
    ]


_SECONDS = itertools.count(1_700_000_000)
"""apt takes an index of the same second as its last one for unchanged."""
FIRST = [each.name for each in _versions("1")]
_POOL = [
    *_versions("1"),
    *_versions("2"),
    *(each for each in _versions("3") if each.name in ("openssl", "curl", "containerd")),
]


class _Distribution:
    def _fill(self):
        (self.folder / "pool").mkdir()
        self._build(_POOL, self.folder / "pool")

    def _serve(self, served, packages):
        """`packages` are words such as curl-2."""
        shutil.rmtree(served, ignore_errors=True)
        served.mkdir(parents=True)
        for each in packages:
            name, version = each.split("-")
            (file,) = (self.folder / "pool").rglob(f"{name}[-_]{version}-*")
            shutil.copy(file, served)

    def full(self, version):
        return f"{version}-{self.revision}"


class Debian(_Distribution, Debs):
    def publish(self, folder, packages, security=()):
        for suite, served in (("os", packages), ("os-security", security)):
            self._serve(folder / suite, served)
            self._index(folder / suite, f"Suite: {suite if served else 'empty'}\n")
        when = next(_SECONDS)
        for file in folder.glob("os*/*"):
            os.utime(file, (when, when))

    def set_up(self, node, url):
        self._furnish(node)
        node.host.write("/etc/apt/apt.conf.d/fresh", b'Acquire { Retries "0"; http::Pipeline-Depth "0"; };')
        options = "[signed-by=/etc/apt/keyrings/kubernetes.gpg]"
        sources = "".join(f"deb {options} {url}/{suite} ./\n" for suite in ("os", "os-security"))
        node.host.write("/etc/apt/sources.list", sources.encode(), 0o644)
        self.by_hand(node, "install", *FIRST)
        node.host.write(self.source_file, f"deb {url}/gone/v1.33/deb /\n".encode())

    def by_hand(self, node, verb, *packages):
        if verb == "install":
            node.run("sh", "-c", "apt-get update; true")
        words = [f"{each.replace('-', '=')}-{self.revision}" if "-" in each else each for each in packages]
        node.run("apt-get", "--yes", "--option=DPkg::Options::=--force-confold", verb, *words)

    def forget_indexes(self, node):
        shutil.rmtree(node.host.path("/var/lib/apt/lists"))
        node.host.path("/var/lib/apt/lists").mkdir()

    def hold(self, node, name):
        node.run("apt-mark", "hold", name)

    def is_held(self, node, name, version):
        return name in node.run("apt-mark", "showhold").split()

    def listed(self, node):
        rows = node.run(
            "dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}-${source:Upstream-Version}\n"
        )
        return {row.removeprefix("installed ") for row in rows.splitlines() if not row.startswith("config-files")}


class RedHat(_Distribution, Rpms):
    programs = (*Rpms.programs, "modifyrepo_c", "apt-get")

    def publish(self, folder, packages, security=()):
        served = folder / "os"
        self._serve(served, [*packages, *security])
        self._run("createrepo_c", "--no-database", served)
        if security:
            entry = '<package name="{}" version="{}" release="%s" epoch="0" arch="noarch"/>' % self.revision  # noqa: UP031
            listing = "".join(entry.format(*each.split("-")) for each in security)
            update = f'<id>SA-1</id><issued date="2026-01-01"/><pkglist><collection>{listing}</collection></pkglist>'
            (folder / "updateinfo.xml").write_text(f'<updates><update type="security">{update}</update></updates>')
            self._run("modifyrepo_c", folder / "updateinfo.xml", served / "repodata")

    def set_up(self, node, url):
        """rpm has no key yet, as on a new machine."""
        self._furnish(node)
        plugins = "/usr/lib/python3/dist-packages"
        for file in ("dnf-plugins/versionlock.py", "dnfpluginscore/__init__.py"):
            unpacked = unpack(["dnf-plugins-core"], suite="bookworm").parents[1]
            node.host.write(f"{plugins}/{file}", unpacked / plugins[1:] / file, 0o644)
        node.host.write("/etc/pki/KEY-x", self._run("gpg", "--export", "--armor"))
        entry = f"[os]\nname=os\nbaseurl={url}/os\ngpgcheck=1\ngpgkey=file:///etc/pki/KEY-$basearch\n"
        node.host.write("/etc/yum.repos.d/os.repo", entry.encode(), 0o644)
        node.host.write(self.source_file, f"[kubernetes]\nname=k\nbaseurl={url}/gone/v1.33/rpm\n".encode())
        self.by_hand(node, "install", *(f"{name}-1" for name in FIRST))

    def by_hand(self, node, verb, *packages):
        if verb == "remove":
            node.run("rpm", "--erase", *packages)
            return
        files = [next((self.folder / "pool").rglob(f"{each}-*")) for each in packages]
        for file in files:
            node.host.write(f"/tmp/{file.name}", file)
        node.run("rpm", "--upgrade", "--nosignature", *(f"/tmp/{file.name}" for file in files))

    def forget_indexes(self, node):
        shutil.rmtree(node.host.path("/var/cache"))

    def hold(self, node, name):
        condition = f'key = "evr"\ncomparator = "="\nvalue = "{self.full("1")}"\n'
        table = f'version = "1.0"\n[[packages]]\nname = "{name}"\n[[packages.conditions]]\n{condition}'
        node.host.write(self._LOCKS_OF_DNF5, table.encode(), 0o644)
        node.host.write(self._LOCKS, f"{name}-0:{self.full('1')}.*\n".encode(), 0o644)

    def is_held(self, node, name, version):
        return self.holds(node).count(self.full(version)) == 2

    def listed(self, node):
        rows = node.run("rpm", "--query", "--all", "--nosignature", "--queryformat=%{NAME}-%{VERSION} ")
        return {row for row in rows.split() if not row.startswith("gpg-pubkey")}


class Node(ScratchNode):
    """It also answers for containerd's service. The agent dies once, after a command that has `dies_after`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.host.write("/etc/os-release", b'ID=os\nVERSION_ID="1"\n')
        self.owner = uuid.uuid4()
        self.runtime = "1.0.0"
        self.broken_runtime = self.dies_after = ""

    def forbid_programs_in(self, folder):
        self.host.path(folder).mkdir(parents=True, exist_ok=True)
        subprocess.run([*self._inside, "mount", "--bind", "-o", "noexec", *[f"{self._root}{folder}"] * 2], check=True)

    async def do(self, action, attempt=1, **arguments):
        step = f"{self.owner}-{action}"
        spec = NodeTaskSpec(node_name="n", action=action, arguments=arguments, step=step, attempt=attempt)
        return await perform(self.host, spec)

    async def succeed(self, action, attempt=1, **arguments):
        status = await self.do(action, attempt, **arguments)
        assert status.message == "", f"{status.message}\n{status.output}"
        return status.result

    async def _execute(self, argv):
        match list(argv):
            case ["systemctl", "restart", "containerd"]:
                self.runtime = self.run("containerd", "--version").split()[2]
                self.restarts.append(self.runtime)
            case ["systemctl", "show", "containerd", _]:
                return Finished(0, "ExecStart={ path=/bin/containerd ; argv[]=/bin/containerd ; }\nActiveState=active")
            case ["systemctl", "show", "sshd.service", _]:
                return Finished(0, "SubState=running")
            case ["ctr", _, "plugins", "list"]:
                state = "error" if self.runtime == self.broken_runtime else "ok"
                return Finished(0, f"io.containerd.grpc.v1    cri    linux/amd64    {state}    \n")
        finished = await super()._execute(argv)
        if argv[0] == "systemd-run" and self.dies_after and self.dies_after in " ".join(argv):
            self.dies_after = ""
            raise asyncio.CancelledError
        return finished
