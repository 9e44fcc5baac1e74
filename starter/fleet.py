"""`slipway fleet`: adds, lists and removes a hub's members."""

import asyncio
import re
from datetime import UTC, datetime
from typing import Annotated

import typer

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet import tokens
from slipway_operator.activities.fleet.members import context_of, list_members, reach, why_unreachable
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, NAME_PATTERN, Member, secret_name
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, SECRET, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotate, dig, is_true, replacing
from slipway_operator.core.policy import Options
from slipway_operator.core.text import some
from slipway_operator.kube.credentials import Credentials
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.drafts import as_flags
from slipway_operator.starter.flags import (
    FlagGroup,
    Format,
    Output,
    Scope,
    as_annotations,
)
from slipway_operator.starter.fleet_removal import remove_member
from slipway_operator.starter.resources import MEMBER_PATIENCE, connected
from slipway_operator.starter.views.text import say, say_json, table, warn
from slipway_operator.worker import enrolment
from slipway_operator.worker.built_in_worker import standing_worker
from slipway_operator.worker.task_queue import cluster_id

_WORD = "[A-Za-z0-9]([\\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(f"([a-z0-9.-]+/)?{_WORD}(=({_WORD})?|-)", re.ASCII)
_HUB = {
    "hub_kubeconfig": Annotated[str | None, typer.Option(help="The hub's kubeconfig. Default: KUBECONFIG.")],
    "hub_context": Annotated[str | None, typer.Option(help="The hub's context. Default: the current one.")],
}
HubFlags = Annotated[
    Scope, FlagGroup(_HUB, lambda hub_kubeconfig=None, hub_context=None: Scope(hub_kubeconfig, hub_context))
]
MemberName = Annotated[str, typer.Argument(metavar="NAME", help="The member's name in the fleet.")]


async def add(
    name: MemberName,
    *,
    context: Annotated[str | None, typer.Option(help="The context of the cluster to add.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="The kubeconfig that has it. Default: KUBECONFIG.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For a clusterSelector. KEY- removes one. Repeatable.")
    ] = None,
    window: Annotated[
        list[str] | None,
        typer.Option(metavar="WINDOW", help="Change it only then, such as 'Sat 01:00-05:00'. Repeatable."),
    ] = None,
    time_zone: Annotated[str | None, typer.Option(metavar="ZONE", help="The windows' time zone.")] = None,
    own_worker: Annotated[
        bool | None, typer.Option(help="Leave it to a worker of its own. Default: if there is any sign of one.")
    ] = None,
    server: Annotated[str | None, typer.Option(help="Its address as the hub sees it. Default: the context's.")] = None,
    agent_api_server: Annotated[str | None, typer.Option(help="https://host:port for its agents to use.")] = None,
    scope: HubFlags,
) -> None:
    """Give the hub an account in a cluster. Run it again to change a member; what you leave out stays."""
    if not (context or kubeconfig):
        raise BadInput(f"Say which cluster to add, as in: slipway fleet add {name} --context CONTEXT")
    given = {
        "window": None if window is None else ";".join(window),
        "time_zone": time_zone,
        "own_worker": own_worker,
        "server": server or None,
        "agent_api_server": agent_api_server,
    }
    changes = {setting: value for setting, value in given.items() if value is not None}
    _check(name, label or [], changes)
    async with connected(scope) as hub:
        await _add(hub, Scope(kubeconfig, context), name, label or [], changes)


def _check(name: str, labels: list[str], changes: Json) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise BadInput(f"{name!r} cannot name a member. Use up to 40 lower-case letters, digits and dashes.")
    for label in labels:
        if not _LABEL.fullmatch(label):
            raise BadInput(f"--label: {label!r} is not a label. Write KEY=VALUE, as in env=prod.")
    for flag, url in (("--server", changes.get("server")), ("--agent-api-server", changes.get("agent_api_server"))):
        if url and not re.fullmatch(r"https://[^\s@/]+:\d+(/\S*)?", url):
            raise BadInput(f"{flag}: should be an address such as https://host:6443.")
    options = as_annotations(window=changes.get("window", ""), time_zone=changes.get("time_zone", ""))
    with as_flags(options):
        Options.of(annotate({**options}))


def _relabelled(member: Member, labels: list[str]) -> Member:
    kept = dict(member.labels)
    for key, equals, value in (label.partition("=") for label in labels):
        if equals:
            kept[key] = value
        else:
            kept.pop(key.removesuffix("-"), None)
    return member.but(labels=kept)


async def _add(hub: Context, where: Scope, name: str, labels: list[str], changes: Json) -> None:
    if not await hub.kube.serves(FLEET_ROLLOUT):
        raise BadInput("This cluster is not a hub. Install Slipway there with apis.fleet=true, or pass --hub-context.")
    async with connected(where, announce=False) as there:
        warn(f"Member {there.kube.credentials.choice}")
        member = await _as_known(hub, name, there, look_for_worker="own_worker" not in changes)
        member = _relabelled(member, labels).but(**changes)
        ref = Ref(kind=SECRET, name=secret_name(member.name), namespace=hub.namespace)
        stored = await hub.kube.read(ref)
        server = member.server or there.kube.credentials.choice.cluster.server
        context_of(hub, member, there.home)
        await hub.kube.apply(SECRET, member.secret(hub.namespace, {}), dry_run=True)
        await enrolment.enrol(there.kube, hub.namespace, member.account, own_worker=member.own_worker)
        member, token = await enrolment.new_token(there.kube, hub.namespace, member)
        if changes.get("own_worker") is False:
            await enrolment.drop_others_claims(there.kube, member.name)
        secret = member.secret(hub.namespace, _kubeconfig(there.kube.credentials, server, token))
        if stored:
            metadata = {
                "labels": replacing(dig(stored, "metadata", "labels"), secret["metadata"]["labels"]),
                "annotations": Member.cleared() | secret["metadata"]["annotations"],
            }
            await hub.kube.edit(ref, lambda _: {"metadata": metadata, "data": secret["data"]})
        else:
            await hub.kube.create(SECRET, secret)
        await enrolment.delete_permanent_token(there.kube, hub.namespace, member.account)
    served = "Its own worker serves it." if member.own_worker else "The hub serves it."
    say(f"{member.name} {'updated' if stored else 'added'}. {served}")


async def _as_known(hub: Context, name: str, there: Context, *, look_for_worker: bool) -> Member:
    """The member as it is stored, or as it would be with no flags."""
    cluster = await cluster_id(there.kube)
    if not cluster:
        raise BadInput("You may not read kube-system in that cluster. Adding a member takes its administrator.")
    for other in await list_members(hub):
        if (other.name, other.cluster) == (name, cluster):
            return other
        if other.cluster == cluster:
            raise BadInput(f"That cluster is a member already, as {other.name}.")
        if other.name == name:
            raise BadInput(f"{name} is another cluster. Choose a new name, or first run: slipway fleet remove {name}")
    sign = await standing_worker(there.kube) if look_for_worker else ""
    if sign:
        warn(f"It seems to have a worker, since {sign}. If that is gone for good, run this with --no-own-worker.")
    home = await cluster_id(hub.kube)
    return Member(
        name=name, cluster=cluster, account=enrolment.account_for(home), own_worker=bool(sign) or cluster == home
    )


def _kubeconfig(credentials: Credentials, server: str, token: str) -> Json:
    """The hub's kubeconfig has neither the user's credentials nor their proxy, whose address may hold a password."""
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


async def show(output: Output = Format.TEXT, *, scope: HubFlags) -> None:
    """Show the members, and whether each answers."""
    async with connected(scope, announce=False) as hub:
        members = await list_members(hub)
        states = await asyncio.gather(*(_state_of(hub, member) for member in members))
    now = datetime.now(UTC)
    for member in members:
        if trouble := tokens.trouble_with(member, now):
            warn(f"warning: {member.name}: {trouble}. For a new one, run: {tokens.how_to_add(member.name)}")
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
        async with asyncio.timeout(MEMBER_PATIENCE):
            kube = (await reach(hub, member)).kube
            nodes = [(is_true(node, "Ready"), str(kubelet_version(node))) async for node in kube.each(NODE)]
    except (KubeError, BadInput, NotYet, TimeoutError) as error:
        return f"unreachable from here: {why_unreachable(member, error)}"
    return f"{sum(ready for ready, _ in nodes)}/{len(nodes)} nodes Ready, {some({version for _, version in nodes})}"


async def remove(
    name: MemberName,
    force: Annotated[bool, typer.Option("--force", help="Even if it does not answer, or has unfinished work.")] = False,
    *,
    context: Annotated[
        str | None, typer.Option(help="Your own context for that cluster, if the hub's token does not reach it.")
    ] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="The kubeconfig that has it. Default: KUBECONFIG.")] = None,
    scope: HubFlags,
) -> None:
    """Forget a member, revoke the hub's tokens there, and leave it to the built-in worker."""
    async with connected(scope) as hub:
        if context or kubeconfig:
            async with connected(Scope(kubeconfig, context), announce=False) as there:
                await remove_member(hub, name, there, force=force)
        else:
            await remove_member(hub, name, None, force=force)


COMMANDS = {"add": add, "list": show, "remove": remove}
