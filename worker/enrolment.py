"""The account through which a hub acts in a member: making it, its tokens, and revoking it."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from slipway_operator.activities.fleet import tokens
from slipway_operator.activities.fleet.members import queue_suffix
from slipway_operator.activities.fleet.models import Member
from slipway_operator.activities.fleet.plan import KINDS
from slipway_operator.activities.kubeadm import api as kubeadm
from slipway_operator.activities.maintenance import api as maintenance
from slipway_operator.activities.node_rollout import api as node_rollout
from slipway_operator.activities.reconfigure import api as reconfigure
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET, SERVICE_ACCOUNT, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate
from slipway_operator.core.rbac import MANAGE, READ, RUN_COMMANDS, Grant, Permission
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker import install
from slipway_operator.worker.cluster_lease import CLAIM_PREFIX, CLAIMS, all_claims, vacated
from slipway_operator.worker.install import Footprint

MEMBER_APIS = (kubeadm.API, node_rollout.API, reconfigure.API, maintenance.API)
DRIVERS = {served.kind: served.rollout for api in MEMBER_APIS for served in api.served if served.rollout}


def account_for(hub_cluster: str) -> str:
    """Each hub has its own, so that one's rights and revocation are not another's."""
    return f"slipway-hub-{hub_cluster}"


def grants(account: str, *, own_worker: bool) -> list[Permission]:
    """Where a member has its own worker, the hub only asks for rollouts, and reads what plans and soaks need."""
    workers = [grant for api in MEMBER_APIS for grant in install.worker_grants(api)]
    asking = [*(Grant(kind, MANAGE) for kind in KINDS.values()), RUN_COMMANDS]
    on_itself = [
        Grant(SERVICE_ACCOUNT, ("create",), "token", names=(account,), at_home=True),
        *(Grant(kind, ("delete",), names=(account,), at_home=True) for kind in (SERVICE_ACCOUNT, SECRET)),
    ]
    return [*(_only_reading(workers) if own_worker else workers), *asking, *on_itself]


def _only_reading(permissions: list[Permission]) -> Iterator[Permission]:
    for grant in permissions:
        if not isinstance(grant, Grant):
            yield grant
        elif verbs := tuple(verb for verb in grant.verbs if verb in READ):
            yield grant._replace(verbs=verbs)


async def enrol(kube: Kube, namespace: str, account: str, *, own_worker: bool) -> None:
    """It is safe to repeat."""
    reader, _ = install.health_check_reader(namespace)
    if own_worker:
        if not any([await kube.serves(kind) for kind in KINDS.values()]):
            raise BadInput("--own-worker: Slipway is not installed in that cluster. Install it, or drop the flag.")
    else:
        await Footprint(kube, namespace, MEMBER_APIS).install()
        await kube.ensure(_kind_of(reader), reader)
    reading = install.binding(reader, account, namespace) | {"metadata": {"name": f"{account}-health-checks"}}
    await kube.apply(SERVICE_ACCOUNT, SERVICE_ACCOUNT.new(account, namespace))
    for manifest in [*install.roles(account, account, namespace, grants(account, own_worker=own_worker)), reading]:
        await kube.apply(_kind_of(manifest), manifest)


async def new_token(kube: Kube, namespace: str, member: Member) -> tuple[Member, str]:
    """The member with the token's times, and the token."""
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"}
    body = request | {"spec": {"expirationSeconds": int(tokens.LIFETIME.total_seconds())}}
    issued = (await kube.request("POST", path_of(SERVICE_ACCOUNT, namespace, member.account, "token"), body=body))[
        "status"
    ]
    expires = datetime.fromisoformat(issued["expirationTimestamp"])
    return tokens.with_token(member, expires, datetime.now(UTC)), issued["token"]


async def delete_permanent_token(kube: Kube, namespace: str, account: str) -> bool:
    """Earlier releases made one, in a Secret with the account's name."""
    return await kube.delete(Ref(kind=SECRET, name=account, namespace=namespace))


async def drop_others_claims(kube: Kube, member: str) -> None:
    """A worker that is alive writes its own back."""

    def change(lease: Json) -> Json:
        claims = all_claims(lease).items()
        apis = [api for api, claim in claims if not claim.task_queue.endswith(queue_suffix(member))]
        return annotate({CLAIM_PREFIX + api: None for api in apis}) if apis else {}

    await kube.edit(CLAIMS, change)


async def leave(kube: Kube, namespace: str, member: Member) -> None:
    """Hands the cluster to the built-in worker, and revokes every token.

    A token can ask for another that is bound to nothing, so only deleting the account ends them all.
    """
    if not member.own_worker:
        await kube.edit(CLAIMS, partial(vacated, queue_suffix(member.name)))
    if not member.account:
        return
    try:
        await kube.delete(Ref(kind=SERVICE_ACCOUNT, name=member.account, namespace=namespace))
    except KubeError as error:
        # The roles of earlier releases can delete only their one token, and can ask for no other.
        if not (
            error.code == 403
            and tokens.is_permanent(member)
            and await delete_permanent_token(kube, namespace, member.account)
        ):
            raise


def _kind_of(rbac: Json) -> Kind:
    name = rbac["kind"]
    return Kind(api_version=rbac["apiVersion"], name=name, plural=f"{name.lower()}s", namespaced="Cluster" not in name)
