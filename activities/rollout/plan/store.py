"""Where a frozen plan is kept: in an immutable ConfigMap, with its hash on the resource."""

import asyncio
import base64
import gzip
import hashlib
import zlib
from contextlib import suppress

from slipway_operator.activities.context import Context
from slipway_operator.core.commands import HookCommand, undo_sha256
from slipway_operator.core.decisions import DecisionLog, log_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID, full_name
from slipway_operator.core.plan import Plan
from slipway_operator.core.status import summary_of
from slipway_operator.core.steps import OnNode, RunJob

_KEY = "plan.json.gz"
_LARGEST_PLAN = 900_000


class DamagedPlan(BadInput): ...


def plan_ref(namespace: str, owner: Ref) -> Ref:
    """Plans say what runs on nodes, so they live in Slipway's namespace, never beside the resource."""
    return Ref(kind=CONFIG_MAP, namespace=namespace, name=f"slipway-plan-{owner.uid}")


def pack(plan: Plan, namespace: str) -> Json:
    packed = gzip.compress(plan.model_dump_json().encode(), mtime=0)
    if len(packed) > _LARGEST_PLAN:
        raise BadInput(f"This plan takes {len(packed)} bytes, and the limit is {_LARGEST_PLAN}. Split it.")
    ref = plan_ref(namespace, plan.owner)
    owners = [] if plan.owner.namespace else [plan.owner.as_owner()]
    stored = CONFIG_MAP.new(ref.name, ref.namespace, labels={OWNER_UID: plan.owner.uid}, ownerReferences=owners)
    return stored | {"immutable": True, "binaryData": {_KEY: base64.b64encode(packed).decode()}}


def sha256_of(stored: Json) -> str:
    """Of the stored text, so that it stays the same whatever a later version makes of that."""
    return hashlib.sha256(stored.get("binaryData", {}).get(_KEY, "").encode()).hexdigest()


def unpack(stored: Json) -> Plan:
    try:
        plan = Plan.model_validate_json(gzip.decompress(base64.b64decode(stored["binaryData"][_KEY])))
    except (KeyError, ValueError, OSError, EOFError, zlib.error):
        raise DamagedPlan(f"The plan in ConfigMap {full_name(stored)} is damaged, or from a newer Slipway.") from None
    return plan.but(sha256=sha256_of(stored))


def sealed(log: DecisionLog, plan: Plan) -> DecisionLog:
    """The log with the hashes of all that the frozen plan may run."""
    steps = (step for stage in plan.stages for step in stage.steps if isinstance(step, OnNode | RunJob))
    undos = [[HookCommand.model_validate(each) for each in step.hook.undo or []] for step in steps if step.hook]
    hashes = {undo_sha256(undo) for undo in (*undos, *(hook.undo for hook in plan.once)) if undo}
    return log.but(plan_sha256=plan.sha256, undo_sha256=sorted(hashes | set(log.undo_sha256)))


async def read_plan(context: Context, owner: Ref, *, has_begun: bool = False) -> Plan | None:
    """None unless the ConfigMap holds the plan that a worker froze for this resource."""
    if (stored := await context.kube.read(plan_ref(context.namespace, owner))) is None:
        return None
    resource = await context.kube.read(owner)
    log = log_of(resource) if resource else None
    if log and log.plan_sha256 not in ("", sha256_of(stored)):
        return None
    plan = await asyncio.to_thread(unpack, stored)
    if log:
        # Until it is adopted, a plan from 0.2.0 has only its id on the resource.
        return plan if log.plan_sha256 or log.plan == plan.id else None
    # 0.1.0 kept no log, and `kubectl replace` drops it. Before any work, though, such a plan is somebody else's.
    return plan if has_begun or resource is None or summary_of(resource).total else None


async def unchecked_plan(context: Context, like: Ref) -> Plan | None:
    """The plan of the resource that has the uid of `like`. It is for finding that resource, and never for running."""
    stored = await context.kube.read(plan_ref(context.namespace, like))
    with suppress(DamagedPlan):
        return await asyncio.to_thread(unpack, stored) if stored else None
    return None


async def store_plan(context: Context, stored: Json) -> None:
    """Call it once the resource has the hash. Whatever else has the ConfigMap's name gives way."""
    while sha256_of(found := await context.kube.ensure(CONFIG_MAP, stored)) != sha256_of(stored):
        if found["metadata"].get("deletionTimestamp"):
            raise BadInput(f"ConfigMap {full_name(found)} is in the way of its plan. Remove that one's finalizers.")
        await context.kube.delete(Ref.to(CONFIG_MAP, found))
