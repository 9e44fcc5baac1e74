"""The one activity of the `ansible` queue: start a playbook on this machine, in a process that outlives the worker."""

import asyncio
import subprocess
import sys
import threading
from importlib.util import find_spec
from shutil import which

from temporalio import activity

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.dataplane import leases
from slipway_operator.activities.dataplane.child_objects import read_target
from slipway_operator.activities.dataplane.children import plane_named_by
from slipway_operator.activities.dataplane.jobs import Assignment, Job, JobBuilder
from slipway_operator.activities.dataplane.models import PLANE, ROLE
from slipway_operator.activities.dataplane.observation import Playbook
from slipway_operator.activities.dataplane.reports import Report
from slipway_operator.activities.dataplane.runs import is_cancelled, is_due, is_paused, run_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import LEASE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.core.text import some
from slipway_operator.kube.waits import changes_to

ANSIBLE_QUEUE = "ansible"


class LaunchActivities:
    def __init__(self, context: Context) -> None:
        if not (find_spec("ansible_runner") and find_spec("ansible")):
            raise BadInput("--queues ansible: Ansible is missing. In a checkout, run: pip install '.[ansible]'")
        if sys.platform != "linux" or not which("ssh"):
            raise BadInput("--queues ansible: this needs Linux and OpenSSH's client, `ssh`.")
        self._context, self._kube = context, context.kube

    @activity.defn(name="dataplane-launch-playbook")
    async def launch(self, playbook: Playbook) -> None:
        """Of all the processes that attempts may start, only the one that takes the Lease runs the playbook."""
        namespace = self._context.namespace
        lease = await self._kube.read(leases.lease_ref(playbook, namespace))
        obj = await self._kube.read(playbook.owner)
        if leases.is_launched(lease) or not obj or not is_due(obj, playbook.token):
            return
        if lease:
            await self._release(lease)
        await self._honour_controls(playbook.owner, obj)
        try:
            job = await JobBuilder(self._kube, await read_target(self._kube, playbook.owner, obj)).build(run_of(obj))
        except BadInput as error:
            refusal = Report(state="failed", error=str(error))
            await self._kube.create(LEASE, leases.new_lease(playbook, namespace, [], refusal))
            return
        addresses = sorted({host.address for name, host in job.hosts.items() if name not in run_of(obj).finished_hosts})
        lease = await self._lock(leases.new_lease(playbook, namespace, addresses or ["-"], Report()))
        await self._start(job, Ref.to(LEASE, lease))

    async def _honour_controls(self, owner: Ref, obj: Json) -> None:
        """The workflow calls a launch off too, but later, and not at all while the main worker is down."""
        parent = plane_named_by(obj) if owner.kind == ROLE else ""
        plane = await self._kube.get(PLANE, parent, owner.namespace) if parent else None
        for each in filter(None, (obj, plane)):
            if is_cancelled(each) or is_paused(each):
                raise NotYet(f"{each['kind']} {name_of(each)} is {'cancelled' if is_cancelled(each) else 'paused'}")

    async def _lock(self, wanted: Json) -> Json:
        """Each contender looks for rivals after it has shown itself, so two can never both see none."""
        if not (busy := await self._rival(wanted)):
            lease = await self._kube.create(LEASE, wanted)
            if not (busy := await self._rival(lease)):
                return lease
            await self._release(lease)
        raise NotYet(busy)

    async def _rival(self, lease: Json) -> str:
        for other in await self._kube.list(LEASE, self._context.namespace, labels=leases.PLAYBOOK_LABEL):
            shared = leases.hosts_of(other) & leases.hosts_of(lease)
            if not shared or name_of(other) == name_of(lease):
                continue
            playbook, ref = leases.playbook_of(other), Ref.to(LEASE, other)
            work = f"{playbook.service} for {playbook.owner.argument}"
            if leases.report_of(other).state == "running":
                return f"{some(shared)} is busy with {work}"
            if not await self._kube.read(playbook.owner):
                await leases.close(self._kube, ref)
            if leases.locks_hosts(other):
                return f"{some(shared)} may still run a command of {work}. If not, run: kubectl delete {ref.argument}"
        return ""

    async def _release(self, lease: Json) -> None:
        await self._kube.delete(Ref.to(LEASE, lease), if_version=lease["metadata"]["resourceVersion"])

    async def _start(self, job: Job, lease: Ref) -> None:
        context = self._context
        assignment = Assignment(job=job, lease=lease, credentials=context.kube.credentials.handover())
        process = await asyncio.to_thread(_spawn, assignment.model_dump_json().encode())

        async def taken() -> bool:
            exit_code = process.returncode
            if leases.is_launched(await self._kube.read(lease)):
                return True
            if exit_code is not None:
                raise NotYet(f"the playbook's process exited with {exit_code} before it began; see this worker's log")
            return False

        await context.home.waits.until(taken, changes_to(lease), deadline=None, poll=2)


def _spawn(assignment: bytes) -> subprocess.Popen[bytes]:
    """Not asyncio's subprocess, which kills its child when the worker shuts down."""
    argv = [sys.executable, "-m", "slipway_operator.activities.dataplane.runner"]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    threading.Thread(target=process.communicate, args=[assignment], daemon=True).start()
    return process
