"""How a static pod and the kubelet take up new files, and how each is seen to be well again."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.agent import containers, kubelet, static_pods
from slipway_operator.agent.host import Host
from slipway_operator.agent.probation import CRASHES_IN_A_LOOP, SHORTEST_PROBATION, CrashLoop, Probation, until_clear
from slipway_operator.agent.replacement import Restart, kept_copy
from slipway_operator.agent.work import Work
from slipway_operator.core.model import Json
from slipway_operator.core.text import count, format_duration, parse_duration

_WITHOUT_A_PROBE = 30.0
"""The kubelet restarts a crashed container within this time, which is then the only sign of the crash."""
_USUAL_LEASE = timedelta(seconds=15)
_LONGEST_LEASE = timedelta(seconds=45)
_STEADY_LEAD = timedelta(seconds=10)
"""A leader that has renewed its lease for this long has started all its work."""
_FOR_A_STEADY_LEAD = timedelta(seconds=45)


async def ailment(host: Host, component: str) -> str:
    url = containers.probe_url(static_pods.read(host, static_pods.manifest_of(component)))
    return await containers.ailment(url) if url else ""


@dataclass
class StaticPod(Restart):
    name: str
    files: Mapping[str, bytes]
    work: Work
    node: str
    patience: timedelta
    old_uid: str
    kubectl: str

    async def await_new(self) -> str:
        flags = static_pods.last_flags(self._pod())
        to_lead = _time_to_lead(flags) if self.kubectl else 0
        why = await self._comes_up(self.old_uid, is_new=True, probation=to_lead)
        if to_lead and not why and "--kubeconfig" in flags:
            why = await until_clear(partial(self._unsteady_lead, flags), _FOR_A_STEADY_LEAD)
        return why and f"{self.name} did not come up ({why})"

    async def await_old(self) -> str:
        async def new_uid() -> str:
            container = self._container()
            return container.pod_uid if container and container.pod_uid != self.old_uid else ""

        why = await self._comes_up(await self.work.remember(f"{self.name}-{self.work.attempt}", new_uid), is_new=False)
        return why and f"{self.name} did not come up with them either ({why})"

    async def last_log_lines(self) -> str:
        container = self._container()
        if container and container.pod_uid != self.old_uid:
            return container.last_log_lines()
        return await kubelet.last_log_lines(self.work.host)

    async def _unsteady_lead(self, flags: Mapping[str, str]) -> str:
        """A flag may crash only the leader. That shows once the last old instance has gone, on any node."""
        lease = flags.get("--leader-elect-resource-name", self.name)
        namespace = flags.get("--leader-elect-resource-namespace", "kube-system")
        get = (
            "get",
            "lease",
            lease,
            f"--namespace={namespace}",
            "--output=jsonpath={.spec.acquireTime} {.spec.renewTime}",
        )
        client = (f"--kubeconfig={flags['--kubeconfig']}", "--request-timeout=10s")
        code, output = await self.work.host.execute([self.kubectl, *get, *client])
        times = [datetime.fromisoformat(each) for each in re.findall(r"\d{4}-\d\d-\d\dT[\d:.]+Z", output)]
        if code or len(times) != 2 or times[1] - times[0] >= _STEADY_LEAD:
            return ""
        await asyncio.sleep(1)
        return "whichever instance takes the lead soon loses it. The other control planes' logs may say why"

    def _pod(self) -> Json:
        return static_pods.read(self.work.host, static_pods.manifest_of(self.name))

    def _container(self) -> containers.Container | None:
        return containers.newest(self.work.host, self.name, self.node)

    async def _comes_up(self, outgoing: str, *, is_new: bool, probation: float = 0) -> str:
        """`outgoing` is the uid of the pod that must give way."""
        host = self.work.host
        seen: list[containers.Container] = []

        async def obstacle() -> str:
            container = self._container()
            if not container or container.pod_uid == outgoing:
                return f"the kubelet started no new container in {format_duration(self.patience)}"
            if container not in seen:
                seen.append(container)
                crashes = container.restarts - seen[0].restarts
                if is_new and crashes >= CRASHES_IN_A_LOOP:
                    raise CrashLoop(f"it crashed {count(crashes, 'time')}")
                if crashes:
                    self.work.tell(f"{self.name} to come up; it has crashed {count(crashes, 'time')}")
                    return "it keeps crashing"
            return await ailment(host, self.name)

        probation = max(probation, SHORTEST_PROBATION if containers.probe_url(self._pod()) else _WITHOUT_A_PROBE)
        return await until_clear(obstacle, self.patience, Probation(probation))


def _time_to_lead(flags: Mapping[str, str]) -> float:
    """A component that elects a leader does little until its forerunner's lease has run out, and may crash then."""
    if flags.get("--leader-elect") != "true":
        return 0
    lease = _USUAL_LEASE
    with suppress(ValueError):
        lease = parse_duration(flags.get("--leader-elect-lease-duration"))
    return (min(lease, _LONGEST_LEASE) + _STEADY_LEAD).total_seconds()


@dataclass
class Kubelet(Restart):
    name: str
    files: Mapping[str, bytes]
    work: Work
    patience: timedelta

    async def await_new(self) -> str:
        return "" if await self._restarts("new") else "the kubelet did not come up"

    async def await_old(self) -> str:
        return "" if await self._restarts("old") else "the kubelet did not come up with them either"

    async def last_log_lines(self) -> str:
        return await kubelet.last_log_lines(self.work.host)

    def commands_after_put_back(self) -> list[list[str]]:
        return [["rm", "-f", *self._stale_checkpoints()], ["systemctl", "--no-block", "try-restart", "kubelet"]]

    def _stale_checkpoints(self) -> list[str]:
        old = kubelet.read_optional(self.work.host, kept_copy(self.work, kubelet.CONFIG))
        return kubelet.stale_checkpoints(mapping_in(old), mapping_in(self.files[kubelet.CONFIG].decode()))

    async def _restarts(self, which: str) -> bool:
        """The kubelet is restarted once for each time that its file was written."""
        work = self.work
        name = f"{which}-{work.attempt}-{work.host.path(kubelet.CONFIG).stat().st_mtime_ns}"

        async def are_gone() -> bool:
            return not any(work.host.path(file).exists() for file in stale)

        # The kubelet is never left stopped, since nothing would restart the agent then.
        if stale := self._stale_checkpoints():
            await work.run(f"checkpoints-{name}", ["rm", "-f", *stale], took_effect=are_gone)
        await kubelet.restart(work, name)
        return await kubelet.comes_up(work.host, self.patience.total_seconds(), work.tell, probation=SHORTEST_PROBATION)


@dataclass
class ControlPlane(Restart):
    """Comes last. A component can be well by itself and lock another out, as etcd can the API server."""

    host: Host
    node: str
    serving: list[str]
    """The static pods that served before the change."""
    patience: timedelta
    name: str = "the whole control plane"
    files: Mapping[str, bytes] = field(default_factory=dict)

    async def await_new(self) -> str:
        async def obstacle() -> str:
            return next((f"{name} no longer serves ({why})" for name, why in (await self._ailments()).items()), "")

        return await until_clear(obstacle, self.patience)

    await_old = await_new

    async def last_log_lines(self) -> str:
        ailing = (containers.newest(self.host, name, self.node) for name in await self._ailments())
        return next((container.last_log_lines() for container in ailing if container), "")

    async def _ailments(self) -> dict[str, str]:
        found = await asyncio.gather(*(ailment(self.host, name) for name in self.serving))
        return {name: why for name, why in zip(self.serving, found, strict=True) if why}
