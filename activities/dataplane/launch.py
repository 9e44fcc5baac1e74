"""The `ansible` queue: gather what a playbook needs, and start it in a process that outlives the worker."""

import asyncio
import base64
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import PurePosixPath
from shutil import which

import yaml
from pydantic import Field
from temporalio import activity

from slipway_operator.activities.context import Activities, Context, NotYet
from slipway_operator.activities.dataplane import leases, playbooks
from slipway_operator.activities.dataplane.inventory import address_of, inventory_name
from slipway_operator.activities.dataplane.models import PRIVATE_KEY, SERVICE, EnvVar, Mount, ServiceSpec
from slipway_operator.activities.dataplane.playbooks import PlaybookReport
from slipway_operator.activities.dataplane.runs import Run, is_cancelled, is_due, is_paused, run_of
from slipway_operator.activities.dataplane.steps import DeployTarget, Playbook, plane_of, read_target
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, LEASE, SECRET, Kind, Ref
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import dig, name_of
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import Handover
from slipway_operator.kube.waits import changes_to

ANSIBLE_QUEUE = "ansible"


class AnsibleHost(Model):
    address: str
    secret: str
    network_template: str


class PlaybookJob(Model):
    playbook: str
    inventory: str
    """One group, named after the role, with its `vars` and `hosts`."""
    hosts: dict[str, AnsibleHost]
    tags: str
    skip_tags: str
    limit: list[str]
    env: dict[str, str] = Field(repr=False)
    keys: dict[str, str] = Field(repr=False)
    """By the name of their Secret."""
    files: dict[str, str] = Field(repr=False)
    """The content of extra mounts, in base64, by relative path."""
    ceph_path: str
    secrets: list[str] = Field(repr=False)
    """Values to keep out of reports."""


class Assignment(Model):
    """What the playbook's process reads from its standard input."""

    playbook: Playbook
    job: PlaybookJob
    lease: Ref
    credentials: Handover


class JobBuilder:
    """Reads what a playbook needs from the cluster, and raises BadInput for whatever is missing."""

    def __init__(self, kube: Kube, target: DeployTarget) -> None:
        self._kube = kube
        self._target = target
        self._namespace = target.owner.namespace
        self._secrets: list[str] = []

    async def build(self, run: Run) -> PlaybookJob:
        target = self._target
        group = target.group
        data = await self._values(CONFIG_MAP, inventory_name(target.owner), ["inventory", "network"])
        (content,) = yaml.safe_load(data["inventory"]).values()
        hosts = {}
        for name, variables in content.get("hosts", {}).items():
            # A Node's inventory spells out unset values, which ssh would take literally.
            for key, blank in (("ansible_user", ""), ("ansible_port", "0")):
                if variables.get(key) == blank:
                    del variables[key]
            if name in group.nodes:
                template = group.nodes[name].node.network_config.template or data["network"].decode()
                address = address_of(content.get("vars", {}) | variables)
                hosts[name] = AnsibleHost(address=address, secret=group.secret(name), network_template=template)
        if not hosts:
            raise BadInput("every node of this deploy has been removed")
        playbooks.check_reportable({name: host.address for name, host in hosts.items()})
        content["hosts"] = {name: content["hosts"][name] for name in hosts}
        secrets = {host.secret for host in hosts.values()}
        ceph = [mount for each in target.mounts if each.extra_vol_type == "Ceph" for mount in each.mounts]
        return PlaybookJob(
            playbook=playbooks.playbook_of(run.service, await self._service(run)),
            inventory=yaml.safe_dump({group.name: content}),
            hosts=hosts,
            tags=run.selection.ansible_tags,
            skip_tags=run.selection.ansible_skip_tags,
            limit=run.limit,
            env={each.name: value for each in target.env if (value := await self._variable(each)) is not None},
            keys={name: _text((await self._values(SECRET, name, [PRIVATE_KEY]))[PRIVATE_KEY]) for name in secrets},
            files=await self._files(),
            ceph_path=_inside(ceph[0].mount_path) if ceph else "",
            secrets=self._secrets,
        )

    async def _service(self, run: Run) -> ServiceSpec:
        name = run.service
        is_ceph = name == playbooks.CEPH_CLIENT
        service = None if is_ceph else await self._kube.get(SERVICE, name, self._namespace)
        if not (service or is_ceph):
            raise BadInput(f"there is no {SERVICE.name} {name} in namespace {self._namespace}")
        if run.definitions.get(name) not in (None, self._target.definition(service)):
            raise BadInput(
                f"Service {name}, `env` or `extraMounts` was edited during the deploy. A retry runs what they say now"
            )
        return parse(ServiceSpec, service.get("spec") or {}, at="spec") if service else playbooks.ceph_client()

    async def _variable(self, variable: EnvVar) -> str | None:
        if not variable.value_from:
            return variable.value
        for field, kind in (("secretKeyRef", SECRET), ("configMapKeyRef", CONFIG_MAP)):
            if source := variable.value_from.get(field):
                key = source["key"]
                values = await self._values(kind, source.get("name", ""), [key], optional=source.get("optional", False))
                return _text(values[key]) if key in values else None
        raise BadInput(f"env {variable.name}: valueFrom needs secretKeyRef or configMapKeyRef, as no pod is involved")

    async def _files(self) -> dict[str, str]:
        files: dict[str, bytes] = {}
        for extra in self._target.mounts:
            volumes = {volume["name"]: volume for volume in extra.volumes}
            for mount in extra.mounts:
                files |= await self._mounted(mount, volumes.get(mount.name, {}))
        return {path: base64.b64encode(content).decode() for path, content in files.items()}

    async def _mounted(self, mount: Mount, volume: Json) -> dict[str, bytes]:
        source = volume.get("secret") or volume.get("configMap")
        if not source:
            return {}
        kind, name = (SECRET, source.get("secretName")) if "secret" in volume else (CONFIG_MAP, source.get("name"))
        paths = {item["path"]: item["key"] for item in source.get("items", [])}
        values = await self._values(kind, name or "", list(paths.values()), optional=source.get("optional", False))
        files = {path: values[key] for path, key in paths.items() if key in values} if paths else values
        return {
            _inside(mount.mount_path, str(PurePosixPath(path).relative_to(mount.sub_path))): content
            for path, content in files.items()
            if PurePosixPath(path).is_relative_to(mount.sub_path)
        }

    async def _values(self, kind: Kind, name: str, keys: list[str], *, optional: bool = False) -> dict[str, bytes]:
        """The values of a Secret or a ConfigMap under `keys`, or all of them if there are no `keys`."""
        obj = await self._kube.get(kind, name, self._namespace) if name else None
        encoded = dig(obj, "data" if kind == SECRET else "binaryData", default={})
        values = {key: base64.b64decode(value) for key, value in encoded.items()}
        if kind == CONFIG_MAP:
            values |= {key: value.encode() for key, value in dig(obj, "data", default={}).items()}
        if obj is None and not optional:
            raise BadInput(f"there is no {kind.name} {name} in namespace {self._namespace}")
        if (missing := set(keys) - values.keys()) and not optional:
            raise BadInput(f"{kind.name} {name} has no key {min(missing)}")
        values = {key: value for key, value in values.items() if key in keys or not keys}
        if kind == SECRET:
            self._secrets += map(_text, values.values())
        return values


def _text(value: bytes) -> str:
    return value.decode(errors="replace")


def _inside(*parts: str) -> str:
    path = PurePosixPath(*(part.lstrip("/") for part in parts))
    if ".." in path.parts:
        raise BadInput(f"extraMounts: the path {path} may not contain `..`")
    return str(path)


class LaunchActivities(Activities):
    def __init__(self, context: Context) -> None:
        if not (find_spec("ansible_runner") and find_spec("ansible")):
            raise BadInput("--queues ansible: Ansible is missing. In a checkout, run: pip install '.[ansible]'")
        if sys.platform != "linux" or not which("ssh"):
            raise BadInput("--queues ansible: this needs Linux and OpenSSH's client, `ssh`.")
        super().__init__(context)

    @activity.defn(name="dataplane-launch-playbook")
    async def launch(self, playbook: Playbook) -> None:
        """Of all the processes that attempts may start, only the one that takes the Lease runs the playbook."""
        namespace = self.context.namespace
        lease = await self.kube.read(leases.lease_ref(playbook, namespace))
        obj = await self.kube.read(playbook.owner)
        if leases.is_launched(lease) or not obj or not is_due(obj, playbook.token):
            return
        if lease:
            await self._release(lease)
        await self._honour_controls(playbook.owner, obj)
        try:
            job = await JobBuilder(self.kube, await read_target(self.kube, playbook.owner, obj)).build(run_of(obj))
        except BadInput as error:
            refusal = PlaybookReport(state="failed", error=str(error))
            await self.kube.create(LEASE, leases.new_lease(playbook, namespace, [], refusal))
            return
        addresses = sorted({host.address for name, host in job.hosts.items() if name not in run_of(obj).finished_hosts})
        lease = await self._lock(leases.new_lease(playbook, namespace, addresses or ["-"], PlaybookReport()))
        await self._start(playbook, job, Ref.to(LEASE, lease))

    async def _honour_controls(self, owner: Ref, obj: Json) -> None:
        """Holds back a paused or cancelled launch. The workflow does so too, but only while the main worker is up."""
        for each in filter(None, (obj, await plane_of(self.kube, owner, obj))):
            if is_cancelled(each) or is_paused(each):
                raise NotYet(f"{each['kind']} {name_of(each)} is {'cancelled' if is_cancelled(each) else 'paused'}")

    async def _lock(self, wanted: Json) -> Json:
        """Each launch looks for rivals again after creating its Lease, so two can never both find none."""
        if not (busy := await self._rival(wanted)):
            lease = await self.kube.create(LEASE, wanted)
            if not (busy := await self._rival(lease)):
                return lease
            await self._release(lease)
        raise NotYet(busy)

    async def _rival(self, lease: Json) -> str:
        for other in await self.kube.list(LEASE, self.context.namespace, labels=leases.PLAYBOOK_LABEL):
            shared = leases.hosts_of(other) & leases.hosts_of(lease)
            if not shared or name_of(other) == name_of(lease):
                continue
            playbook = leases.playbook_of(other)
            ref = Ref.to(LEASE, other)
            work = f"{playbook.service} for {playbook.owner.argument}"
            if leases.report_of(other).state == "running":
                return f"{some(shared)} is busy with {work}"
            if not await self.kube.read(playbook.owner):
                await leases.close(self.kube, ref)
            if leases.locks_hosts(other):
                return f"{some(shared)} may still run a command of {work}. If not, run: kubectl delete {ref.argument}"
        return ""

    async def _release(self, lease: Json) -> None:
        await self.kube.delete(Ref.to(LEASE, lease), if_version=lease["metadata"]["resourceVersion"])

    async def _start(self, playbook: Playbook, job: PlaybookJob, lease: Ref) -> None:
        context = self.context
        credentials = context.kube.credentials.handover()
        assignment = Assignment(playbook=playbook, job=job, lease=lease, credentials=credentials)
        process = await asyncio.to_thread(_spawn, assignment.model_dump_json().encode())

        async def taken() -> bool:
            exit_code = process.returncode
            if leases.is_launched(await self.kube.read(lease)):
                return True
            if exit_code is not None:
                raise NotYet(f"the playbook's process exited with {exit_code} before it began; see this worker's log")
            return False

        await context.home.waits.until(taken, changes_to(lease), deadline=None, poll=2)


def _spawn(assignment: bytes) -> subprocess.Popen[bytes]:
    """This uses Popen, because asyncio's subprocess kills its child when the worker shuts down."""
    argv = [sys.executable, "-m", "slipway_operator.activities.dataplane.runner"]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    threading.Thread(target=process.communicate, args=[assignment], daemon=True).start()
    return process
