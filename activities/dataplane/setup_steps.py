"""The steps that a Role or a Node takes before Ansible runs, and Nova, which comes after."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from temporalio.exceptions import ApplicationError

from slipway_operator.activities.dataplane import host_keys, neighbours, runs, status
from slipway_operator.activities.dataplane.inventory import (
    Addresses,
    inventory_name,
    node_address,
    node_inventory,
    role_inventory,
)
from slipway_operator.activities.dataplane.models import PLANE_NODE, PRIVATE_KEY, ROLE, SERVICE
from slipway_operator.activities.dataplane.neighbours import BAREMETAL_SET, IP_SET
from slipway_operator.activities.dataplane.plan import owned
from slipway_operator.activities.dataplane.playbooks import built_in_service
from slipway_operator.activities.dataplane.runs import run_of
from slipway_operator.activities.dataplane.status import READY, SETUP, SETUP_STARTED, met, unknown, unmet
from slipway_operator.activities.dataplane.steps import (
    DEPLOY_FAILED,
    DeployTarget,
    Observation,
    Query,
    StepActivity,
    Steps,
    by_name,
    check_free,
    hand_over,
    put,
    read_target,
    step,
)
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, SECRET, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import (
    annotate,
    annotations_of,
    condition_of,
    dig,
    is_true,
    labels_of,
    name_of,
    timestamp,
)
from slipway_operator.core.status import Event
from slipway_operator.core.text import format_duration, some
from slipway_operator.kube import events
from slipway_operator.kube.waits import Subject

INVENTORY_OF = "slipway.dev/inventory-of"


@dataclass
class SetupResult:
    conditions: list[Json] = field(default_factory=list)
    waiting_for: str = ""
    notes: list[str] = field(default_factory=list)
    needs_a_person: bool = False
    """A wait for a person has no deadline. Every other wait has one."""


def node_mark(node: Json) -> object:
    return node["metadata"]["generation"], is_true(node, SETUP)


def _step(name: str) -> Callable[[Callable[[Any, DeployTarget], Awaitable[SetupResult]]], StepActivity]:
    return lambda act: step(name, Subject(PLANE_NODE, mark=node_mark))(partial(_report_on, act))


async def _report_on(
    act: Callable[[Any, DeployTarget], Awaitable[SetupResult]], steps: Steps, query: Query, obj: Json
) -> Observation:
    """Runs a step of the setup, puts its result into the status, and holds its wait to the deadline."""
    owner = query.owner
    target = await read_target(steps.kube, owner, obj)
    target.group.check()
    result = await act(steps, target)
    await steps.write_status(owner, obj, result.conditions, target)
    if (waiting_for := result.waiting_for) and query.since and not result.needs_a_person:
        limit = (await steps.limits(obj)).ready_timeout
        if datetime.now(UTC) > query.since + limit:
            cause = f"timed out after {format_duration(limit)} (slipway.dev/ready-timeout), waiting for {waiting_for}"
            run = run_of(obj)
            if run.state == "running":
                await steps.kube.edit(owner, lambda now: runs.failing(now, run, cause) if run_of(now) == run else {})
            elif (run.state, run.failure) != ("failed", cause):  # Otherwise this step has just run, and failed it.
                raise BadInput(f"The setup {cause}. It goes on once that is ready.")
            raise ApplicationError(cause, type=DEPLOY_FAILED, non_retryable=True)
        waiting_for += f", until {timestamp(query.since + limit)}"
    summary = status.setup_summary(owner, obj, waiting_for, query.notes + result.notes)
    return Observation(outcome="waiting" if waiting_for else "done", summary=summary, notes=result.notes)


class SetupActivities(Steps):
    @_step("dataplane-reserve-addresses")
    async def reserve_addresses(self, target: DeployTarget) -> SetupResult:
        wanted = neighbours.ip_sets(target.owner, target.group)
        if not await by_name(self.kube, neighbours.NET_CONFIG, target.owner.namespace):
            notes = ["No addresses are reserved for `networks`: the namespace has no NetConfig."] if wanted else []
            return SetupResult([unknown(status.IP_RESERVATION)], notes=notes)
        return (
            await self._delegate(status.IP_RESERVATION, IP_SET, wanted)
            if wanted
            else SetupResult([unknown(status.IP_RESERVATION)])
        )

    @_step("dataplane-register-names")
    async def register_names(self, target: DeployTarget) -> SetupResult:
        if not (server := await self._dns_server(target)):
            return SetupResult([unknown(status.DNS)])
        if not is_true(server, READY):
            return SetupResult([unmet(status.DNS)], f"DNSMasq {name_of(server)}")
        names = neighbours.dns_data(target.owner, target.group, await self._addresses(target))
        return await self._delegate(status.DNS, neighbours.DNS_DATA, [names])

    @_step("dataplane-write-inventory")
    async def write_inventory(self, target: DeployTarget) -> SetupResult:
        owner = target.owner
        name = inventory_name(owner)
        data = (role_inventory if owner.kind == ROLE else node_inventory)(target.group, await self._addresses(target))
        if existing := await self.kube.get(CONFIG_MAP, name, owner.namespace):
            check_free(CONFIG_MAP, existing, owner)
        labels = labels_of(target.obj) | {INVENTORY_OF: owner.kind.name}
        await put(self.kube, CONFIG_MAP, owned(CONFIG_MAP, name, owner, labels=labels) | {"data": data}, existing)
        return SetupResult()

    @_step("dataplane-check-input")
    async def check_input(self, target: DeployTarget) -> SetupResult:
        missing = await self._missing_services(target) + await self._missing_secrets(target)
        wanted = {name for node in target.group.nodes.values() for name in node.network_attachments}
        present = await by_name(self.kube, neighbours.ATTACHMENT, target.owner.namespace) if wanted else {}
        missing += [f"network-attachment-definition/{name}" for name in wanted - present.keys()]
        if missing:
            return SetupResult(
                [unmet(status.INPUT, f"Waiting for input {some(missing)}, not yet ready")],
                some(missing),
                needs_a_person=True,
            )
        return SetupResult([met(status.INPUT, "Input data complete")])

    @_step("dataplane-provision")
    async def provision(self, target: DeployTarget) -> SetupResult:
        """The bare-metal operator wipes a host that leaves the set, so none does until a person names it."""
        owner = target.owner
        role = target.group.role
        hosts = await self._deprovision(target)
        kept = hosts.keys() - neighbours.host_names(target.group)
        command = f"kubectl annotate {owner.argument} {runs.DEPROVISION}=HOST"
        notes = [f"No longer listed, and still provisioned: {some(kept)}. To wipe one, run: {command}"] if kept else []
        if not role.baremetal_set_template.baremetal_hosts or role.pre_provisioned:
            return SetupResult([unknown(status.BAREMETAL)], notes=notes)
        wanted = neighbours.baremetal_set(owner, target.group, await self._addresses(target), hosts)
        if await self.kube.serves(BAREMETAL_SET):
            await self._forget_keys(target, hosts)
        result = await self._delegate(status.BAREMETAL, BAREMETAL_SET, [wanted])
        if result.waiting_for:
            notes.append("If the hosts already run an operating system, set preProvisioned on the role.")
        return replace(result, notes=notes)

    @_step("dataplane-check-nodes")
    async def check_nodes(self, target: DeployTarget) -> SetupResult:
        unready = [name_of(node) for node in target.nodes if not is_true(node, SETUP)]
        return SetupResult([SETUP_STARTED], f"the setup of Node {some(unready)}") if unready else SetupResult()

    @_step("dataplane-hand-to-nova")
    async def hand_to_nova(self, target: DeployTarget) -> SetupResult:
        wanted = neighbours.nova_computes(target.owner, target.group, await self._addresses(target))
        result = await self._delegate(status.NOVA, neighbours.NOVA_COMPUTE, wanted)
        if result.waiting_for and not await self.kube.serves(neighbours.NOVA_COMPUTE):
            result.waiting_for += " (nova-operator has dropped it; to deploy without it, remove `nova`)"
        if not result.waiting_for and (run := run_of(target.obj)).state == "running":
            await self.patch(target.owner, target.obj, run.but(state="succeeded").patch())
        return result

    async def _forget_keys(self, target: DeployTarget, provisioned: Json) -> None:
        """A host that is about to join the set gets a new operating system, and with it new SSH keys."""
        group = target.group
        for name in group.nodes:
            is_new = group.host_name(name) not in provisioned
            if is_new and await host_keys.forget(self.kube, node_address(group, name), target.owner.namespace):
                message = f"{name} is provisioned anew, so its next SSH host key will be accepted."
                await events.record(self.kube, target.owner, Event(reason="HostKeyForgotten", message=message))

    async def _deprovision(self, target: DeployTarget) -> Json:
        """Acts once on the annotation that asks to wipe hosts, or refuses it. Returns the hosts that stay."""
        owner = target.owner
        present = (await by_name(self.kube, BAREMETAL_SET, owner.namespace)).get(owner.name)
        hosts: Json = dig(present, "spec", "baremetalHosts", default={})
        asked = set(annotations_of(target.obj).get(runs.DEPROVISION, "").replace(",", " ").split())
        going = asked & hosts.keys() - neighbours.host_names(target.group)
        if present and going:
            await self.kube.patch(BAREMETAL_SET, present, {"spec": {"baremetalHosts": dict.fromkeys(going)}})
            message = f"{some(going)} left the {BAREMETAL_SET.name}, as {runs.DEPROVISION} asked."
            await events.record(self.kube, owner, Event(reason="Deprovisioned", message=message))
        if asked - going:
            message = (
                f"{runs.DEPROVISION}: {some(asked - going)} is not in the set, or is listed. Delete its Node first."
            )
            await events.record(self.kube, owner, Event(reason="Refused", message=message, warning=True))
        await self.patch(owner, target.obj, annotate({runs.DEPROVISION: None}))
        return {name: host for name, host in hosts.items() if name not in going}

    async def _addresses(self, target: DeployTarget) -> Addresses:
        namespace = target.owner.namespace
        names = target.group.nodes
        if target.owner.kind == ROLE:
            sets = await by_name(self.kube, IP_SET, namespace)
        elif await self.kube.serves(IP_SET):
            sets = {name: await self.kube.get(IP_SET, name, namespace) or {} for name in names}
        else:
            return Addresses()
        reservations = {name: dig(sets.get(name), "status", "reservations", default=[]) for name in names}
        return Addresses(reservations, dig(await self._dns_server(target), "status", "dnsAddresses", default=[]))

    async def _dns_server(self, target: DeployTarget) -> Json | None:
        return next(iter((await by_name(self.kube, neighbours.DNS_MASQ, target.owner.namespace)).values()), None)

    async def _missing_services(self, target: DeployTarget) -> list[str]:
        """Creates the built-in Services that are missing. One that exists stays, since someone may have adapted it."""
        namespace = target.owner.namespace
        deploying = runs.is_wanted(target.obj)
        missing = []
        if target.owner.kind == ROLE or deploying:
            if await self.kube.serves(neighbours.NODE_SET):
                raise BadInput(f"{neighbours.LATER_OPERATOR}. Use a cluster without it.")
            for name in set(target.group.role.services) - (await by_name(self.kube, SERVICE, namespace)).keys():
                if service := built_in_service(name, namespace):
                    await self.kube.ensure(SERVICE, service)
                elif deploying:
                    missing.append(f"service/{name}")
        return missing

    async def _missing_secrets(self, target: DeployTarget) -> list[str]:
        role = target.group.role
        missing = []
        needs = {target.group.secret(node): [PRIVATE_KEY] for node in target.group.nodes}
        if target.owner.kind == ROLE and role.node_template.ssh_secret:
            extra = ["authorized_keys"] if role.baremetal_set_template.baremetal_hosts else []
            needs[role.node_template.ssh_secret] = [PRIVATE_KEY, *extra]
        for name, keys in needs.items():
            secret = await self.kube.get(SECRET, name, target.owner.namespace)
            lacking = [f"key {key} of secret/{name}" for key in keys if key not in dig(secret, "data", default={})]
            missing += lacking if secret else [f"secret/{name}"]
        return missing

    async def _delegate(self, condition: str, kind: Kind, wanted: list[Json]) -> SetupResult:
        """Create another operator's resources, and wait until it calls them ready."""
        if wanted and not await self.kube.serves(kind):
            missing = f"the CRD {kind.qualified}, which is not installed"
            return SetupResult(
                [unmet(condition, f"{condition} not yet ready: waiting for {missing}")],
                missing,
                needs_a_person=condition != status.NOVA,
            )
        existing = await by_name(self.kube, kind, wanted[0]["metadata"]["namespace"]) if wanted else {}
        objects = [await hand_over(self.kube, kind, each, existing.get(name_of(each))) for each in wanted]
        if unready := [each for each in objects if not _is_ready(each)]:
            said = condition_of(unready[0], READY).get("message")
            cause = f"{kind.name} {some(map(name_of, unready))}" + (f" ({said})" if said else "")
            return SetupResult([unmet(condition)], cause)
        return SetupResult([met(condition)])


def _is_ready(obj: Json) -> bool:
    generation = obj["metadata"]["generation"]
    return is_true(obj, READY) and dig(obj, "status", "observedGeneration", default=generation) == generation
