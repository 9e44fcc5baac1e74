"""Adding, listing and removing a hub's members."""

import asyncio
import re
from dataclasses import dataclass

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.members import context_of, list_members, reach
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, NAME_PATTERN, Member, secret_name
from slipway_operator.activities.fleet.plan import KINDS
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import NODE, SECRET, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotate, dig, is_true, replacing
from slipway_operator.core.policy import Options
from slipway_operator.core.status import PREFIX, is_in_hand
from slipway_operator.core.text import first_line, some
from slipway_operator.kube.credentials import Credentials
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.drafts import as_flags
from slipway_operator.starter.flags import Format
from slipway_operator.starter.views.text import say, say_json, table, warn
from slipway_operator.worker import enrolment
from slipway_operator.worker.built_in_worker import standing_worker
from slipway_operator.worker.cluster_lease import cluster_id
from slipway_operator.worker.connections import open_context
from slipway_operator.worker.settings import Settings

PATIENCE = 15
"""Seconds that a command waits for a member that it only reads."""
_WORD = "[A-Za-z0-9]([\\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(f"([a-z0-9.-]+/)?{_WORD}(=({_WORD})?|-)", re.ASCII)


@dataclass(frozen=True)
class Request:
    """None leaves a member's setting as it is."""

    name: str
    labels: list[str]
    window: str | None
    time_zone: str | None
    own_worker: bool | None
    server: str | None
    agent_api_server: str | None

    def check(self) -> None:
        if not re.fullmatch(NAME_PATTERN, self.name):
            raise BadInput(f"{self.name!r} cannot name a member. Use up to 40 lower-case letters, digits and dashes.")
        for label in self.labels:
            if not _LABEL.fullmatch(label):
                raise BadInput(f"--label: {label!r} is not a label. Write KEY=VALUE, as in env=prod.")
        for flag, url in (("--server", self.server), ("--agent-api-server", self.agent_api_server)):
            if url and not re.fullmatch(r"https://[^\s@/]+:\d+(/\S*)?", url):
                raise BadInput(f"{flag}: should be an address such as https://host:6443.")
        options: dict[str, str | None] = {
            PREFIX + "window": self.window or "",
            PREFIX + "time-zone": self.time_zone or "",
        }
        with as_flags(dict.fromkeys(options, "")):
            Options.of(annotate(options))

    def applied_to(self, member: Member) -> Member:
        labels = dict(member.labels)
        for key, equals, value in (label.partition("=") for label in self.labels):
            if equals:
                labels[key] = value
            else:
                labels.pop(key.removesuffix("-"), None)
        given = {name: getattr(self, name) for name in ("window", "time_zone", "own_worker", "agent_api_server")}
        return member.but(labels=labels, **{name: value for name, value in given.items() if value is not None})


async def add(hub: Context, request: Request, kubeconfig: str | None, context: str | None) -> None:
    if not await hub.kube.serves(FLEET_ROLLOUT):
        raise BadInput("This cluster is not a hub. Install Slipway there with apis.fleet=true, or pass --hub-context.")
    there = open_context(Settings.load(kubeconfig=kubeconfig, context=context))
    try:
        warn(f"Member {there.kube.credentials.choice}")
        member = request.applied_to(await _as_known(hub, request, there))
        ref = Ref(kind=SECRET, name=secret_name(member.name), namespace=hub.namespace)
        stored = await hub.kube.read(ref)
        server = request.server or member.server or there.kube.credentials.choice.cluster.server
        member = member.but(server=request.server or member.server)
        context_of(hub, member, there.home)
        await hub.kube.apply(SECRET, member.secret(hub.namespace, {}), dry_run=True)
        token = await enrolment.enrol(there.home, hub.namespace, member.account, own_worker=member.own_worker)
        if request.own_worker is False:
            await enrolment.drop_claims(there.kube, member.name, own=False)
        secret = member.secret(hub.namespace, _kubeconfig(there.kube.credentials, server, token))
        if stored:
            labels = replacing(dig(stored, "metadata", "labels"), secret["metadata"]["labels"])
            marks = Member.cleared() | secret["metadata"]["annotations"]
            await hub.kube.edit(
                ref, lambda _: {"metadata": {"labels": labels, "annotations": marks}, "data": secret["data"]}
            )
        else:
            await hub.kube.create(SECRET, secret)
    finally:
        await there.close()
    served = "Its own worker serves it." if member.own_worker else "The hub serves it."
    say(f"{member.name} {'updated' if stored else 'added'}. {served}")


async def _as_known(hub: Context, request: Request, there: Context) -> Member:
    """The member as it is stored, or as it would be with no flags."""
    name, cluster = request.name, await cluster_id(there.kube)
    if not cluster:
        raise BadInput("You may not read kube-system in that cluster. Adding a member takes its administrator.")
    for other in await list_members(hub):
        if (other.name, other.cluster) == (name, cluster):
            return other
        if other.cluster == cluster:
            raise BadInput(f"That cluster is a member already, as {other.name}.")
        if other.name == name:
            raise BadInput(f"{name} is another cluster. Choose a new name, or first run: slipway fleet remove {name}")
    sign = await standing_worker(there.kube) if request.own_worker is None else ""
    if sign:
        warn(f"It seems to have a worker, since {sign}. If that is gone for good, run this with --no-own-worker.")
    account = enrolment.account_for(await cluster_id(hub.kube))
    return Member(name=name, cluster=cluster, account=account, own_worker=bool(sign))


def _kubeconfig(credentials: Credentials, server: str, token: str) -> Json:
    """Nothing of the user's own: neither their credentials nor their proxy, whose address may hold a password."""
    kept = {"certificate_authority_data", "tls_server_name", "insecure_skip_tls_verify"}
    cluster = credentials.choice.cluster.model_dump(include=kept, exclude_defaults=True) | {"server": server}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "member", "cluster": cluster}],
        "users": [{"name": "hub", "user": {"token": token}}],
        "contexts": [{"name": "member", "context": {"cluster": "member", "user": "hub"}}],
        "current-context": "member",
    }


async def show(hub: Context, output: Format) -> None:
    members = await list_members(hub)
    states = await asyncio.gather(*(_state_of(hub, member) for member in members))
    if output == Format.JSON:
        say_json([member.model_dump() | {"state": state} for member, state in zip(members, states, strict=True)])
    elif members:
        rows = [
            (
                member.name,
                "its own" if member.own_worker else "the hub",
                ",".join(f"{key}={value}" for key, value in sorted(member.labels.items())),
                f"{member.window} {member.time_zone}" if member.window else "",
                state,
            )
            for member, state in zip(members, states, strict=True)
        ]
        say(*table([("NAME", "WORKER", "LABELS", "WINDOW", "STATE"), *rows]))
    else:
        warn("The fleet has no members. To add one, run: slipway fleet add NAME --context CONTEXT")


async def _state_of(hub: Context, member: Member) -> str:
    try:
        async with asyncio.timeout(PATIENCE):
            kube = (await reach(hub, member)).kube
            nodes = [(is_true(node, "Ready"), str(kubelet_version(node))) async for node in kube.each(NODE)]
    except (KubeError, BadInput, NotYet, TimeoutError) as error:
        return f"unreachable from here: {why(error)}"
    return f"{sum(ready for ready, _ in nodes)}/{len(nodes)} nodes Ready, {some({version for _, version in nodes})}"


def why(error: Exception) -> str:
    return first_line(str(error)) or "it did not answer in time"


async def remove(hub: Context, name: str, *, force: bool) -> None:
    members = {member.name: member for member in await list_members(hub)}
    if name not in members:
        raise BadInput(f"{name} is not a member of this fleet.{did_you_mean(name, members)}")
    member, there = members[name], None
    busy = [
        f"fleetrollout/{promotion.ref.name}"
        for fleet in await hub.kube.list_if_served(FLEET_ROLLOUT)
        if is_in_hand(fleet) and (promotion := Promotion.of(fleet))
        if any(cluster.name == name and promotion.task_of(cluster) for cluster in promotion.status.clusters)
    ]
    try:
        async with asyncio.timeout(PATIENCE):
            there = await reach(hub, member)
            for kind in () if member.own_worker else KINDS.values():
                busy += [
                    f"its {Ref.to(kind, each)}" for each in await there.kube.list_if_served(kind) if is_in_hand(each)
                ]
    except (KubeError, BadInput, NotYet, TimeoutError) as error:
        if not force:
            raise BadInput(f"{name} is unreachable: {why(error)}\nTo forget it anyway, add --force.") from None
        there = None
    if busy and not force:
        raise BadInput(f"{name} has unfinished work: {some(busy)}. Let that end or cancel it, or add --force.")
    await hub.kube.delete(Ref(kind=SECRET, name=secret_name(name), namespace=hub.namespace))
    say(f"{name} removed. {await _leave(there, member)}")


async def _leave(there: Context | None, member: Member) -> str:
    if not member.account:
        return "Its kubeconfig was not made by slipway fleet add, so revoke that yourself."
    namespace = there.namespace if there else Settings.load().system_namespace
    try:
        if there:
            if not member.own_worker:
                await asyncio.sleep(2)  # Until the hub's workers have let go, they write their claims back.
                await enrolment.drop_claims(there.kube, member.name, own=True)
            await enrolment.revoke(there.kube, namespace, member.account)
            return "The hub's token there is revoked."
    except KubeError as error:
        warn(f"warning: {why(error)}")
    return f"To revoke the hub's token, run in that cluster: kubectl delete secret {member.account} -n {namespace}"
