"""Reaching the hub's members. Workflows know a member only by its name, so no kubeconfig enters a history."""

from datetime import UTC, datetime

from slipway_operator.activities.context import Cluster, Context, NotYet
from slipway_operator.activities.fleet import tokens
from slipway_operator.activities.fleet.models import KUBECONFIG, MEMBER_LABEL, Member, is_member, secret_name
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET, ClusterRef
from slipway_operator.core.text import first_line
from slipway_operator.kube.errors import KubeError


class Removed(NotYet):
    """No member has the name."""


def queue_suffix(member: str) -> str:
    """A member's task queue is named by the hub's and this suffix."""
    return f".member.{member}"


async def list_members(hub: Context) -> list[Member]:
    secrets = hub.kube.each(SECRET, hub.namespace, labels=MEMBER_LABEL, metadata_only=True)
    return [Member.of(secret) async for secret in secrets if is_member(secret)]


async def read_member(hub: Context, name: str) -> Member:
    secret = await hub.kube.get(SECRET, secret_name(name), hub.namespace)
    if not (secret and is_member(secret)):
        raise Removed(f"it is no longer a member. Add it again with: {tokens.how_to_add(name)}")
    return Member.of(secret)


def why_unreachable(member: Member | None, error: Exception) -> str:
    if member and member.account and isinstance(error, KubeError) and error.code == 401:
        now = datetime.now(UTC)
        cause = tokens.trouble_with(member, now) if tokens.has_expired(member, now) else "it refuses the hub's token"
        return f"{cause}. For a new one, run: {tokens.how_to_add(member.name)}"
    return first_line(str(error)) or "it did not answer in time"


async def reach(hub: Context, member: Member) -> Context:
    """The member's own context. The hub shares the connection, and closes it."""
    place = ClusterRef(namespace=hub.namespace, secrets=(secret_name(member.name),), key=KUBECONFIG)
    return context_of(hub, member, await hub.cluster(place))


def context_of(hub: Context, member: Member, cluster: Cluster) -> Context:
    """A member's context has neither the hub's default options nor the address of the hub's API server."""
    if not cluster.kube.credentials.choice.cluster.server.startswith("https://"):
        # A plain HTTP server gets no credentials, so it could only be one that trusts the hub for its address.
        raise BadInput(f"Secret {secret_name(member.name)}: a member's server must start with https://.")
    return Context(cluster, hub.agents.but(api_server=member.agent_api_server), hub.release_url)
