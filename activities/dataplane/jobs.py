"""Gathers what one playbook needs from the cluster. A job holds secrets, so it travels only through a pipe."""

import base64
from pathlib import PurePosixPath

import yaml
from pydantic import Field

from slipway_operator.activities.dataplane.child_objects import Target
from slipway_operator.activities.dataplane.inventory import inventory_name
from slipway_operator.activities.dataplane.models import PRIVATE_KEY, SERVICE, EnvVar, Mount, ServiceSpec
from slipway_operator.activities.dataplane.reports import check_reportable
from slipway_operator.activities.dataplane.runs import Run
from slipway_operator.activities.dataplane.services import CEPH_CLIENT, ceph_client, playbook_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, SECRET, Kind, Ref
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import dig
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import Handover


class Host(Model):
    address: str
    secret: str
    network_template: str


class Job(Model):
    playbook: str
    inventory: str
    """One group, named after the role, with its `vars` and `hosts`."""
    hosts: dict[str, Host]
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

    job: Job
    lease: Ref
    credentials: Handover


class JobBuilder:
    """Raises BadInput, naming whatever is missing."""

    def __init__(self, kube: Kube, target: Target) -> None:
        self._kube, self._target, self._namespace = kube, target, target.owner.namespace
        self._secrets: list[str] = []

    async def build(self, run: Run) -> Job:
        target, group = self._target, self._target.group
        data = await self._values(CONFIG_MAP, inventory_name(target.owner), ["inventory", "network"])
        (content,) = yaml.safe_load(data["inventory"]).values()
        hosts = {}
        for name, variables in content.get("hosts", {}).items():
            # A Node's inventory spells out unset values, which ssh would take literally.
            for key, blank in (("ansible_user", ""), ("ansible_port", "0")):
                if variables.get(key) == blank:
                    del variables[key]
            if name in group.nodes:
                port = (content.get("vars", {}) | variables).get("ansible_port", 22)
                template = group.nodes[name].node.network_config.template or data["network"].decode()
                address = f"{variables['ansible_host']}:{port}".replace(" ", "")
                hosts[name] = Host(address=address, secret=group.secret(name), network_template=template)
        if not hosts:
            raise BadInput("every node of this deploy has been removed")
        check_reportable({name: host.address for name, host in hosts.items()})
        content["hosts"] = {name: content["hosts"][name] for name in hosts}
        secrets = {host.secret for host in hosts.values()}
        ceph = [mount for each in target.mounts if each.extra_vol_type == "Ceph" for mount in each.mounts]
        return Job(
            playbook=playbook_of(run.service, await self._service(run.service)),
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

    async def _service(self, name: str) -> ServiceSpec:
        if name == CEPH_CLIENT:
            return ceph_client()
        if not (service := await self._kube.get(SERVICE, name, self._namespace)):
            raise BadInput(f"there is no {SERVICE.name} {name} in namespace {self._namespace}")
        return parse(ServiceSpec, service.get("spec") or {}, at="spec")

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
        """Those under `keys`, or all of them."""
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
