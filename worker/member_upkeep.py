"""What the hub does for every member, whoever its worker is: it renews the token, and passes on what was missed."""

import asyncio
import base64
from datetime import UTC, datetime

import structlog
import yaml

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet import tokens
from slipway_operator.activities.fleet.members import reach, why_unreachable
from slipway_operator.activities.fleet.models import KUBECONFIG, Member
from slipway_operator.activities.fleet.recall import recall
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.status import Event
from slipway_operator.kube import events
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker import enrolment

log = structlog.get_logger()

_BETWEEN_ROUNDS = 60
_USUAL = (KubeError, BadInput, NotYet)


async def look_after(hub: Context, secret: Json) -> None:
    """For one version of the member's Secret. Reaching the member switches everyone to that version's token."""
    member = Member.of(secret)
    may_have_permanent_token = bool(member.token_expires)
    told = ""
    while True:
        try:
            if tokens.is_due(member, datetime.now(UTC)):
                await _renew(hub, member, secret)
            await recall(hub, member)
            if may_have_permanent_token:  # Only now, with its successor stored and seen to work, may it go.
                await enrolment.delete_permanent_token((await reach(hub, member)).kube, hub.namespace, member.account)
                may_have_permanent_token = False
            told = ""
        except Exception as error:
            if (cause := why_unreachable(member, error)) != told:
                log.warning(
                    "cannot reach a member", member=member.name, cause=cause, exc_info=not isinstance(error, _USUAL)
                )
            told = cause
        await asyncio.sleep(_BETWEEN_ROUNDS)


async def _renew(hub: Context, member: Member, secret: Json) -> None:
    """The write holds only for the version that was read. Of two replicas one wins, and both take up its token."""
    try:
        renewed, token = await enrolment.new_token((await reach(hub, member)).kube, hub.namespace, member)
        kubeconfig = yaml.safe_load(base64.b64decode(secret["data"][KUBECONFIG]))
        kubeconfig["users"] = [each | {"user": {"token": token}} for each in kubeconfig["users"]]
        fresh = renewed.secret(hub.namespace, kubeconfig)
        patch = {"metadata": {"annotations": fresh["metadata"]["annotations"]}, "data": fresh["data"]}
        await hub.kube.patch(SECRET, secret, patch)
    except _USUAL as error:
        if not (isinstance(error, KubeError) and error.code == 409):
            await events.record(hub.kube, Ref.to(SECRET, secret), _not_renewed(member, error))


def _not_renewed(member: Member, error: Exception) -> Event:
    """It is a new Event each hour, since the API server keeps one for that long."""
    now = datetime.now(UTC)
    if tokens.is_permanent(member) or tokens.has_expired(member, now):
        reason = "PermanentToken" if tokens.is_permanent(member) else "TokenExpired"
        what = f"{tokens.trouble_with(member, now)}. For a new one, run: {tokens.how_to_add(member.name)}"
    else:
        reason = "TokenNotRenewed"
        what = f"its token expires at {member.token_expires}, and was not renewed: {why_unreachable(member, error)}"
    return Event(reason=reason, message=f"{member.name}: {what}", warning=True, occasion=f"{now:%F %H}")
