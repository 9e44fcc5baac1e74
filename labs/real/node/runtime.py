"""Runs a pod's first container as a process with the pod's volumes, and probes it. Pods outlive the kubelet."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

import aiohttp

from labs.real import events, sandbox
from labs.real.layout import API_PORT, BROKEN_IMAGES, HUB, Layout
from labs.real.node.images import Images
from labs.real.probes import answers
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, name_of
from slipway_operator.lab.machines.containers import command_of, environment_of
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Exit
from slipway_operator.lab.machines.pods import pod_status, running, waiting

HASH = "kubernetes.io/config.hash"
_GRACE_SECONDS = 2
"""An API server with open watches would use all of a real kubelet's 30."""
_ENVIRONMENT = {
    "PATH": sandbox.PATH,
    "HOME": "/root",
    "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    "GOGC": "200",  # Trades memory for CPU.
    # No kube-proxy runs, so the `kubernetes` Service leads nowhere.
    "KUBERNETES_SERVICE_HOST": HUB,
    "KUBERNETES_SERVICE_PORT": str(API_PORT),
}


class Runtime:
    def __init__(self, layout: Layout, images: Images) -> None:
        self.layout = layout
        self.images = images
        self.static: dict[str, RunningPod] = {}
        """By name."""
        self.scheduled: dict[str, RunningPod] = {}
        """By uid."""

    async def crictl(self, args: list[str]) -> str:
        """`ps` and `exec` know the static pods. The rest is about images."""
        running = {each.id: each for each in self.static.values() if each.is_running}
        match args:
            case ["ps", *rest]:
                wanted = {*parse_flags(rest, switches=["--quiet"], options=["--label"]).items("--label")}
                return "\n".join(each.id for each in running.values() if wanted <= each.labels)
            case ["exec", container, *command] if container in running:
                return await running[container].execute(command)
        return await self.images.crictl(args)


class RunningPod:
    def __init__(self, runtime: Runtime, pod: Json, projected: Path | None = None) -> None:
        """`projected` holds a folder for each volume that comes from the API server."""
        self.pod = pod
        self.stopping = False
        self._runtime = runtime
        self._projected = projected
        self._container: Json = pod["spec"]["containers"][0]
        self._phase = "Pending"
        self._state = waiting("ContainerCreating")
        self._ready = False
        self.id = token_hex(32)
        self._uid = pod["metadata"].get("uid") or annotations_of(pod)[HASH]
        self._task = asyncio.create_task(self._run())

    @property
    def is_running(self) -> bool:
        return "running" in self._state and not self.stopping

    @property
    def labels(self) -> set[str]:
        return {f"io.kubernetes.pod.uid={self._uid}", f"io.kubernetes.container.name={self._container['name']}"}

    async def execute(self, command: list[str]) -> str:
        process = await asyncio.create_subprocess_exec(
            *self._argv(command), env=_ENVIRONMENT, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
        )
        output = (await process.communicate())[0].decode()
        if code := process.returncode:
            raise Exit(f"{output}execing command in container: command terminated with exit code {code}")
        return output

    def status(self) -> Json:
        name = self._container["name"]
        states = {} if self._phase == "Succeeded" else {name: self._state}
        return pod_status(self.pod["spec"], self._phase, self._ready, states, {name: f"lab://{self.id}"})

    def stop(self) -> bool:
        """Begins the stop, and says whether it is over."""
        if not self.stopping:
            self.stopping = True
            self._task.cancel()
        return self._task.done()

    async def _run(self) -> None:
        image = self._container["image"]
        while reason := self._obstacle(image):
            self._state = waiting(reason)
            await asyncio.sleep(1)
        if not self._runtime.images.command_line(image, []):
            self._ready = self.pod["spec"]["restartPolicy"] == "Always"
            self._phase = "Running" if self._ready else "Succeeded"
            self._state = running()
            return
        while True:
            await self._run_once()
            self._state = waiting("CrashLoopBackOff")
            await asyncio.sleep(1)
            self.id = token_hex(32)

    def _obstacle(self, image: str) -> str:
        try:
            self._runtime.images.pull(image)
        except Exit:
            return "ErrImagePull"
        broken = Path(BROKEN_IMAGES)
        return "CreateContainerError" if broken.exists() and image in broken.read_text().split() else ""

    async def _run_once(self) -> None:
        container = self._container
        environment = _ENVIRONMENT | environment_of(self.pod, container)
        argv = self._argv(command_of(container, environment))
        with self._next_log().open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *argv, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self._phase = "Running"
        self._state = running()
        probing = asyncio.create_task(self._probe())
        try:
            await process.wait()
        finally:
            probing.cancel()
            self._ready = False
            events.record("container stopping", container["name"], container["image"])
            await _end_group(process.pid)

    def _argv(self, command: list[str]) -> list[str]:
        program = self._runtime.images.command_line(self._container["image"], command)
        return [*sandbox.container(self._runtime.layout), *self._mounts(), *program]

    def _next_log(self) -> Path:
        """Where a kubelet would have it."""
        pod = f"{self.pod['metadata']['namespace']}_{name_of(self.pod)}_{self._uid}"
        folder = Path("/var/log/pods", pod, self._container["name"])
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{len(list(folder.iterdir()))}.log"

    async def _probe(self) -> None:
        """The manifest's own probes, without their initial delays. Liveness is not enforced."""
        container = self._container
        async with aiohttp.ClientSession() as session:
            while "startupProbe" in container and not await self._passes(session, container["startupProbe"]):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            probe, failures = container.get("readinessProbe"), 0
            while True:
                failures = 0 if not probe or await self._passes(session, probe) else failures + 1
                if not failures and not self._ready:
                    self._ready = True
                    events.record("container ready", container["name"], container["image"])
                elif failures >= dig(probe, "failureThreshold", default=3):
                    self._ready = False
                await asyncio.sleep(dig(probe, "periodSeconds", default=10))

    async def _passes(self, session: aiohttp.ClientSession, probe: Json) -> bool:
        get = probe["httpGet"]
        named = {port.get("name"): port["containerPort"] for port in self._container.get("ports", ())}
        url = f"{get['scheme'].lower()}://{get['host']}:{named.get(get['port'], get['port'])}{get['path']}"
        return await answers(session, url, probe.get("timeoutSeconds", 1))

    def _mounts(self) -> list[str]:
        volumes = {volume["name"]: volume for volume in self.pod["spec"].get("volumes", ())}
        argv = []
        for mount in self._container.get("volumeMounts", ()):
            volume = volumes[mount["name"]]
            from_api = self._projected and ("projected" in volume or "configMap" in volume)
            source = f"{self._projected}/{volume['name']}" if from_api else dig(volume, "hostPath", "path")
            if dig(volume, "hostPath", "type") == "DirectoryOrCreate":
                Path(volume["hostPath"]["path"]).mkdir(parents=True, exist_ok=True)
            how = ["--ro-bind" if mount.get("readOnly") else "--dev-bind", str(source)] if source else ["--tmpfs"]
            argv += [*how, mount["mountPath"]]
        return argv


async def _end_group(group: int) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGTERM)
        while True:
            await asyncio.sleep(0.05)
            os.killpg(group, signal.SIGKILL if time.monotonic() > deadline else 0)
