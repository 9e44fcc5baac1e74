"""The gVisor actuator: an installer on the pool's nodes, and one RuntimeClass for all pools of the Shoot."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from slipway_operator.activities import bundles
from slipway_operator.activities.context import Cluster
from slipway_operator.activities.gardener import installer
from slipway_operator.activities.gardener.actions import InstallGVisor
from slipway_operator.activities.gardener.actuator import Actuator, ActuatorError, Job
from slipway_operator.activities.gardener.contract import is_ours, reconcile_command
from slipway_operator.activities.gardener.installer import NAMESPACE, RUNTIME_CLASS, PoolProgress, installer_name
from slipway_operator.activities.gardener.models import CONTAINER_RUNTIME, ContainerRuntimeSpec
from slipway_operator.core.agent_pods import PRIORITY_CLASSES, bundle_in
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import DAEMON_SET, NODE, POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_deleting, is_true, name_of
from slipway_operator.core.text import Duration, count, format_duration, some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

_RELEASE = "https://storage.googleapis.com/gvisor/releases/release/20260810.0"
_SHORTEST_WAIT = timedelta(seconds=10)
_NODES_READ_PER_SECOND = 200


class GVisorSettings(BaseSettings):
    model_config = SettingsConfigDict(env_ignore_empty=True, hide_input_in_errors=True)

    # The Shoot's users can read it, so it may hold no password.
    release_url: str = Field(
        default=_RELEASE,
        pattern=r"^https?://[^@?]+$",
        validation_alias="SLIPWAY_GVISOR_RELEASE_URL",
        description="Where nodes find ARCH/runsc, ARCH/containerd-shim-runsc-v1 and their .sha512 files. "
        "Tarballs are not supported.",
    )
    replace_inherited: bool = Field(
        default=False,
        validation_alias="SLIPWAY_GVISOR_REPLACE_INHERITED",
        description="Install that release over upstream's at each pool's next reconciliation, even if it is older, "
        "and restart containerd.",
    )
    # gardenlet fails the Shoot's reconciliation after three minutes.
    wait: Annotated[Duration, NoDecode] = Field(
        default=timedelta(minutes=2),
        validation_alias="SLIPWAY_GVISOR_WAIT",
        description="How long an operation waits for nodes.",
    )


class GVisor(Actuator):
    def __init__(self) -> None:
        self._settings = GVisorSettings()

    def validate(self, spec: ContainerRuntimeSpec) -> None:
        self._action(spec)

    async def reconcile(self, job: Job) -> str:
        if job.shoot.hibernating:
            return "The Shoot is hibernated, so it has no nodes to install gVisor on."
        shoot = await job.connect()
        name = installer_name(job.ref.name)
        nodes = installer.containerd_nodes(job.spec.worker_pool.selector)
        bundle = bundles.bundle_for(job.agents)
        daemon_set = installer.daemon_set_for(name, self._action(job.spec), nodes, job.agent_image, bundle)
        await _check_selector(shoot.kube, str(nodes))
        await shoot.kube.ensure(PRIORITY_CLASSES, installer.priority_class())
        if bundle:
            await bundles.publish(shoot.kube, bundle.config_map(name, NAMESPACE))
        await shoot.kube.apply(DAEMON_SET, daemon_set)
        await shoot.kube.apply(RUNTIME_CLASS, installer.runtime_class())
        if job.asked:
            await _replace_failed_pods(shoot.kube, name)
        note = await _wait_for_nodes(job, shoot, daemon_set, str(nodes), self._settings.wait)
        # A pod that the rolling update has not reached needs its bundle again when its node restarts.
        users = [daemon_set["spec"]["template"], *await shoot.kube.list(POD, NAMESPACE, labels=installer.pods_of(name))]
        await bundles.withdraw(shoot.kube, NAMESPACE, name, keep=set(map(bundle_in, users)))
        ignored = installer.ignored_flags(job.spec)
        return note + (f" These configFlags are not supported and were ignored: {some(ignored)}." if ignored else "")

    async def delete(self, job: Job) -> str | None:
        if job.shoot.abandoned:
            return "The Shoot is gone or being deleted by force, so nothing was removed from it."
        name = installer_name(job.ref.name)
        try:
            kube = (await job.connect()).kube
            await kube.delete(Ref(kind=DAEMON_SET, name=name, namespace=NAMESPACE))
            await bundles.withdraw(kube, NAMESPACE, name)
        except KubeError as error:
            if error.code or not job.shoot.hibernating:
                raise
            return f"The Shoot is hibernated, so its DaemonSet {NAMESPACE}/{name} stays."
        if not await _is_used_by_another_pool(job, kube):
            await kube.delete(Ref(kind=RUNTIME_CLASS, name=installer.TYPE))
            await kube.delete(Ref(kind=PRIORITY_CLASSES, name=installer.PRIORITY))
            if not await _is_used_by_another_pool(job, kube):
                return None
            # A pool arrived between the check and the deletion, and may have applied both classes already.
            await kube.ensure(PRIORITY_CLASSES, installer.priority_class())
            await kube.apply(RUNTIME_CLASS, installer.runtime_class())
        return "The RuntimeClass stays for the other pools."

    async def stop(self, job: Job) -> str | None:
        """Halts the installer's rolling update. The next reconcile applies it again."""
        ref = Ref(kind=DAEMON_SET, name=installer_name(job.ref.name), namespace=NAMESPACE)
        halt = {"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": None}}}
        if not await (await job.connect()).kube.edit(ref, lambda _: halt):
            return None
        return "Installer pods that exist will finish, and no other is replaced. A node that joins still gets gVisor."

    def _action(self, spec: ContainerRuntimeSpec) -> InstallGVisor:
        return InstallGVisor(
            release_url=self._settings.release_url.rstrip("/"),
            binary_path=installer.binary_folder(spec),
            flags=installer.runsc_flags(spec),
            replace_inherited=self._settings.replace_inherited,
        )


async def _check_selector(kube: Kube, selector: str) -> None:
    """The API server is the judge of what a label may look like."""
    try:
        await anext(kube.pages(NODE, labels=selector, metadata_only=True))
    except KubeError as error:
        if error.is_final:
            raise BadInput(f"spec.workerPool.selector: {error}") from None
        raise


async def _replace_failed_pods(kube: Kube, name: str) -> None:
    """A pod never repeats a command that failed on its node. A new pod does."""
    for pod in await kube.list(POD, NAMESPACE, labels=installer.pods_of(name)):
        if installer.pod_state(pod).failure:
            await kube.delete(Ref.to(POD, pod))


async def _wait_for_nodes(job: Job, shoot: Cluster, daemon_set: Json, selector: str, wait: timedelta) -> str:
    """Says how far the pool has got. A node that is down or slow gets gVisor later, and fails no Shoot."""
    kube = shoot.kube
    pods = installer.pods_of(name_of(daemon_set))
    progress: PoolProgress | None = None
    down: list[str] = []

    async def all_done() -> bool:
        nonlocal progress, down
        # Each check lists the whole pool. In a large one, let changes gather.
        await asyncio.sleep(progress.total / _NODES_READ_PER_SECOND if progress else 0)
        ready = {name_of(n): is_true(n, "Ready") async for n in kube.each(NODE, labels=selector) if not is_deleting(n)}
        installers = await kube.list(POD, NAMESPACE, labels=pods)
        down = [name for name in ready if not ready[name]]
        progress = installer.progress_of(daemon_set, filter(ready.get, ready), installers)
        if progress.failures:
            advice = f"Remove the cause. To try again at once, run: {reconcile_command(job.ref)}"
            raise ActuatorError(f"{progress.describe()}\n{advice}")
        if progress.waiting:
            awaited = f"gVisor on {some(progress.waiting)}"
            await job.report(progress.describe(), done=progress.done, total=progress.total, waiting_for=awaited)
        return not progress.waiting

    node_changes = Subject(NODE, labels=selector, mark=_is_live)
    pod_changes = Subject(POD, NAMESPACE, labels=pods, mark=installer.pod_state)
    # After a worker's restart the time may be up, and the nodes must still be read once.
    left = max(job.began + wait - datetime.now(UTC), min(wait, _SHORTEST_WAIT))
    with suppress(TimeoutError):
        async with asyncio.timeout(left.total_seconds()):
            await shoot.waits.until(all_done, node_changes, pod_changes, deadline=None)
    advice = f"In the Shoot, see: kubectl -n {NAMESPACE} describe pods -l {pods}"
    if progress is None:
        raise ActuatorError(f"the Shoot's API server did not list its nodes within {format_duration(wait)}")
    if progress.lacks_image:
        advice = f"{job.agents.pull_advice} {advice}"
        raise ActuatorError(f"a node cannot pull {job.agent_image}; {progress.describe()}\n{advice}")
    if not progress.total and not down:
        return f"No node matches {selector} yet; each gets gVisor as it joins."
    note = f"gVisor is on {count(progress.done, 'node')} of pool {job.spec.worker_pool.name}."
    if down:
        note += f" Not Ready, so not waited for: {some(down)}."
    if progress.waiting:
        note += (
            f" Not done after {format_duration(wait)}, and left to the installer: {some(progress.waiting)}. {advice}"
        )
    return note


def _is_live(node: Json) -> bool:
    return is_true(node, "Ready") and not is_deleting(node)


async def _is_used_by_another_pool(job: Job, shoot: Kube) -> bool:
    """The Shoot is asked too, because a pool that is between two seeds has an installer and no resource."""
    siblings = await job.seed.list(CONTAINER_RUNTIME, job.ref.namespace)
    installers = await shoot.list(DAEMON_SET, NAMESPACE, labels=f"{installer.ACTION_LABEL}={InstallGVisor.name}")
    users = [*installers, *(each for each in siblings if is_ours(each, [installer.TYPE]))]
    return not all(map(is_deleting, users))
