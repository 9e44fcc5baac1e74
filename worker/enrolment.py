"""The account through which a hub acts in a member: making it, and revoking it."""

import base64
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.fleet.members import queue_suffix
from slipway_operator.activities.fleet.plan import KINDS
from slipway_operator.activities.kubeadm import api as kubeadm
from slipway_operator.activities.node_rollout import api as node_rollout
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET, SERVICE_ACCOUNT, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, dig
from slipway_operator.core.rbac import MANAGE, READ, RUN_COMMANDS, Grant, Permission
from slipway_operator.kube.client import Kube
from slipway_operator.kube.waits import changes_to
from slipway_operator.worker import install
from slipway_operator.worker.cluster_lease import CLAIM_PREFIX, CLAIMS, all_claims
from slipway_operator.worker.install import Footprint

MEMBER_APIS = (kubeadm.API, node_rollout.API)
DRIVERS = {served.kind: served.rollout for api in MEMBER_APIS for served in api.served if served.rollout}
_TOKEN_PATIENCE = timedelta(seconds=30)


def account_for(hub_cluster: str) -> str:
    """Each hub has its own, so that one's rights and revocation are not another's."""
    return f"slipway-hub-{hub_cluster}"


def grants(account: str, *, own_worker: bool) -> list[Permission]:
    """Where a member has its own worker, the hub only asks for rollouts, and reads what plans and soaks need."""
    workers = [grant for api in MEMBER_APIS for grant in install.worker_grants(api)]
    asking = [*(Grant(kind, MANAGE) for kind in KINDS.values()), RUN_COMMANDS]
    revoking = Grant(SECRET, ("delete",), names=(account,), at_home=True)
    return [*(_only_reading(workers) if own_worker else workers), *asking, revoking]


def _only_reading(permissions: list[Permission]) -> Iterator[Permission]:
    for grant in permissions:
        if not isinstance(grant, Grant):
            yield grant
        elif verbs := tuple(verb for verb in grant.verbs if verb in READ):
            yield grant._replace(verbs=verbs)


async def enrol(cluster: Cluster, namespace: str, account: str, *, own_worker: bool) -> str:
    """Returns the account's token. It is safe to repeat, and gives the same token until that is revoked."""
    kube = cluster.kube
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
    return await _token(cluster, Ref(kind=SECRET, name=account, namespace=namespace))


async def _token(cluster: Cluster, ref: Ref) -> str:
    """One that does not expire, since nothing in the member could hand the hub a new one. Deleting it revokes it."""
    request = SECRET.new(ref.name, ref.namespace, annotations={"kubernetes.io/service-account.name": ref.name})
    await cluster.kube.ensure(SECRET, request | {"type": "kubernetes.io/service-account-token"})

    async def issued() -> str:
        return base64.b64decode(dig(await cluster.kube.read(ref), "data", "token", default="")).decode()

    if token := await cluster.waits.until(issued, changes_to(ref), deadline=datetime.now(UTC) + _TOKEN_PATIENCE):
        return token
    raise BadInput(f"No token appeared in Secret {ref.namespace}/{ref.name}. Check that cluster's controller manager.")


async def drop_claims(kube: Kube, member: str, *, own: bool) -> None:
    """The hub's claims on the member, or everyone else's. A worker that is alive writes its own back."""

    def change(lease: Json) -> Json:
        claims = all_claims(lease).items()
        apis = [api for api, claim in claims if claim.task_queue.endswith(queue_suffix(member)) == own]
        return annotate({CLAIM_PREFIX + api: None for api in apis}) if apis else {}

    await kube.edit(CLAIMS, change)


async def revoke(kube: Kube, namespace: str, account: str) -> None:
    await kube.delete(Ref(kind=SECRET, name=account, namespace=namespace))


def _kind_of(rbac: Json) -> Kind:
    name = rbac["kind"]
    return Kind(api_version=rbac["apiVersion"], name=name, plural=f"{name.lower()}s", namespaced="Cluster" not in name)
