"""This node's container runtime: its version, whether it answers, and what a new one makes of its config."""

import asyncio
import re
from contextlib import suppress
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Self

from slipway_operator.agent import kubelet, services
from slipway_operator.agent.containerd import CONFIG, read_dump
from slipway_operator.agent.containerd_versions import Reading, objections
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Model
from slipway_operator.core.objects import dig
from slipway_operator.core.text import as_typed, last_lines

_CANNOT_EXECUTE = 126
_NOT_FOUND = 127
_NUMBER = r"(?:0|[1-9]\d*)"
_SEMANTIC = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?")


class LacksLibraries(ActionFailed):
    """A program that is only unpacked may need a library that comes with it."""


def as_reported(printed: str) -> str:
    """The version that `--version` printed, as the kubelet spells it: of one that is not semantic, only the numbers."""
    found = re.search(r"(?m)^(?:containerd|crio) \S+ v?((\d+(?:\.\d+)+)\S*)", printed)
    return "" if not found else found[1] if _SEMANTIC.fullmatch(found[1]) else found[2]


class Runtime(Model):
    unit: str
    program: str
    config: str = ""
    """The file that the unit names, if any."""
    endpoint: str = ""
    """Empty when the kubelet reaches it only by way of Docker."""

    @classmethod
    async def on(cls, host: Host) -> Self | None:
        endpoint = kubelet.runtime_endpoint(host)
        unit = "crio" if "crio" in endpoint else "containerd"
        command = re.search(r"argv\[\]=(.*?) ;", (await host.unit_state(unit, "ExecStart")).get("ExecStart", ""))
        if not command:
            return None
        started = re.search(rf"/[\w./-]*/{unit}(?!\S)", command[1])
        # A package lists the file by its real path, not by way of /bin.
        program = f"/{host.path(started[0] if started else f'/usr/bin/{unit}').relative_to(host.root)}"
        config = re.findall(r" (?:--config|-c)[= ](/\S+)", command[1])
        return cls(unit=unit, program=program, config="".join(config[-1:]), endpoint=endpoint * (unit in endpoint))

    @property
    def config_file(self) -> str:
        return (self.config or CONFIG) if self.unit == "containerd" else ""

    def on_node(self, reading: Reading) -> str:
        """What the Node reports as its containerRuntimeVersion."""
        return f"{self.unit.replace('crio', 'cri-o')}://{reading.version}" if self.endpoint else ""

    async def read(self, host: Host) -> Reading:
        try:
            return await self._read(host, "")
        except ActionFailed as error:
            raise ActionFailed(f"the installed {self.unit} could not start again: {error}. Repair that first") from None

    async def _read(self, host: Host, root: str) -> Reading:
        """Asks the installed program, or the one that is unpacked in `root`. Neither starts a daemon."""
        program = root + self.program
        beside = f"{PurePosixPath(self.program).parent}/.slipway-{self.unit}"
        try:
            if root and (await host.execute([program, "--version"])).exit_code == _CANNOT_EXECUTE:
                await asyncio.to_thread(host.copy, program, beside)  # Hardened hosts mount /var noexec.
                program = beside
            reading = Reading(version=as_reported(await _say(host, program, "--version")))
            if not reading.version:
                raise ActionFailed(f"{self.program} --version gives no version")
            if not self.config_file:
                return reading
            defaults = read_dump(await _say(host, program, "config", "default"))
            if not host.path(self.config_file).exists():  # containerd 1.7 runs without the file, but does not dump.
                return reading.but(dump=defaults, defaults=defaults)
            # The dump of containerd 2.0 does not convert the plugins' settings, as the daemon does. Both only print.
            verb = "dump" if reading.version.startswith("1.") else "migrate"
            dump = await _say(host, program, *(["--config", self.config] if self.config else []), "config", verb)
            return reading.but(dump=read_dump(dump), defaults=defaults)
        finally:
            if program == beside:
                host.path(beside).unlink(missing_ok=True)

    async def check_successor(self, host: Host, old: Reading, root: str = "") -> Reading:
        """Fails unless the new program runs, and does what the old one did with the node's configuration."""
        try:
            new = await self._read(host, root)
        except ActionFailed as error:
            raise type(error)(f"the new {self.unit} cannot run on this node: {error}") from None
        if found := objections(old, new):
            raise ActionFailed(
                f"{self.unit} {new.version} does not suit {self.config_file} and its imports: {'; '.join(found[:5])}"
            )
        return new

    async def restarts(self, work: Work, name: str, reading: Reading, patience: timedelta) -> bool:
        async def answers() -> bool:
            if self.unit == "crio":
                code, _ = await work.host.execute(["crictl", f"--runtime-endpoint={self.endpoint}", "version"])
                return code in (0, _NOT_FOUND)  # Without crictl, systemd's word must do.
            address = dig(reading.dump, "grpc", "address", default="/run/containerd/containerd.sock")
            code, plugins = await work.host.execute(["ctr", f"--address={address}", "plugins", "list"])
            # containerd runs on when the plugin that serves the kubelet has failed, and never tries it again.
            if not code and self.endpoint and not re.search(r"(?m)^io\.containerd\.grpc\.v1 +cri .* ok *$", plugins):
                raise ActionFailed("its CRI plugin failed")
            return not code

        with suppress(ActionFailed):
            await services.restart(work, self.unit, name)
            return await services.comes_up(work.host, self.unit, answers, patience.total_seconds(), work.tell)
        return False


async def _say(host: Host, program: str, *arguments: str) -> str:
    code, output = await host.execute([program, *arguments])
    if code:
        kind = LacksLibraries if re.search("shared libraries|symbol lookup|GLIBC_", output) else ActionFailed
        raise kind(last_lines(output, 1, 300) or f"`{as_typed(arguments)}` exited with code {code}")
    return output
