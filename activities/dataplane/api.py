"""dataplane.openstack.org: data planes, their Roles and their Nodes, deployed with Ansible."""

from collections.abc import Callable
from functools import partial

from slipway_operator.activities.api import Api, Conflict, Controller, Related, Served, Upstream
from slipway_operator.activities.dataplane import neighbours
from slipway_operator.activities.dataplane.deploy_steps import DeployActivities
from slipway_operator.activities.dataplane.launch import ANSIBLE_QUEUE, LaunchActivities
from slipway_operator.activities.dataplane.models import PLANE, PLANE_NODE, ROLE, SERVICE, crds
from slipway_operator.activities.dataplane.neighbours import BAREMETAL_SET, DNS_DATA, DNS_MASQ, IP_SET, NET_CONFIG
from slipway_operator.activities.dataplane.plan import node_spec, plane_named_by, plane_spec, role_named_by, role_spec
from slipway_operator.activities.dataplane.plane_steps import PlaneActivities
from slipway_operator.activities.dataplane.runs import HELD, run_of
from slipway_operator.activities.dataplane.setup_steps import INVENTORY_OF, SetupActivities, node_mark
from slipway_operator.activities.dataplane.status import DEPLOYMENT
from slipway_operator.activities.dataplane.steps import by_name
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import CONFIG_MAP, LEASE, SECRET, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, controller_of, dig, digest, is_true, name_of
from slipway_operator.core.rbac import EDIT, MANAGE, READ, Grant
from slipway_operator.core.status import Phase, summary_of
from slipway_operator.kube.client import Kube


def _generation(obj: Json) -> object:
    return obj["metadata"]["generation"]


def _status(obj: Json) -> object:
    return digest(obj.get("status"))


def _pause(plane: Json) -> object:
    return "paused" if Controls.of(plane).paused else "resumed"


def _role_news(role: Json) -> object:
    """What wakes a Role's data plane. A deploying one already watches the playbooks, so their progress is left out."""
    summary = summary_of(role)
    return _generation(role), summary if summary.settled else summary.phase == Phase.PENDING and summary.waiting_for


async def _all(kind: Kind, kube: Kube, obj: Json, wanted: Callable[[Json], bool] = bool) -> list[Ref]:
    """All of the kind in the object's namespace. A Node's event does not say which role it had, so it wakes all."""
    found = await by_name(kube, kind, obj["metadata"]["namespace"])
    return [Ref.to(kind, each) for each in found.values() if wanted(each)]


async def _named(kind: Kind, kube: Kube, obj: Json, name: str) -> list[Ref]:
    found = await kube.get(kind, name, obj["metadata"]["namespace"]) if name else None
    return [Ref.to(kind, found)] if found else []


def _ref(kind: Kind, named_by: Callable[[Json], str], obj: Json) -> Ref | None:
    return Ref(kind=kind, name=name, namespace=obj["metadata"]["namespace"]) if (name := named_by(obj)) else None


async def _controller(kind: Kind, kube: Kube, obj: Json) -> list[Ref]:
    return await _named(kind, kube, obj, dig(controller_of(obj), "name"))


def _has_failed(role: Json) -> bool:
    """A Role whose setup has timed out goes on when the Node that it waited for is ready."""
    return summary_of(role).phase == Phase.FAILED


def _inventory(kind: Kind) -> Related:
    """Wakes the owner of an inventory that someone deleted, so that it is written again."""
    return Related(CONFIG_MAP, partial(_controller, kind), lambda _: None, labels=f"{INVENTORY_OF}={kind.name}")


def _own_deletion(kind: Kind) -> Related:
    """Stops the playbook of an object that goes while its workflow is lost. These kinds have no finalizer."""

    async def itself(_: Kube, obj: Json) -> list[Ref]:
        return [Ref.to(kind, obj)] if run_of(obj).state != "none" else []

    return Related(kind, itself, lambda _: None)


async def _later_operator(kube: Kube) -> list[Conflict]:
    fix = "serve the data plane from a cluster without that operator, or leave dataplane out of --apis"
    return [Conflict(neighbours.LATER_OPERATOR, fix)] if await kube.serves(neighbours.NODE_SET) else []


_WAKE_PLANE = [
    Related(ROLE, lambda kube, role: _named(PLANE, kube, role, plane_named_by(role)), _role_news),
    Related(PLANE_NODE, partial(_all, PLANE), _generation),
]
_WAKE_ROLE = [
    Related(PLANE, partial(_all, ROLE, wanted=lambda role: HELD in annotations_of(role)), _pause),
    Related(PLANE_NODE, partial(_all, ROLE), _generation),
    Related(PLANE_NODE, partial(_all, ROLE, wanted=_has_failed), node_mark),
    Related(NET_CONFIG, partial(_all, ROLE), _generation),
    Related(DNS_MASQ, partial(_all, ROLE), _status),
    *(Related(kind, partial(_controller, ROLE), _status) for kind in (IP_SET, DNS_DATA, BAREMETAL_SET)),
    _inventory(ROLE),
    _own_deletion(ROLE),
]
_WAKE_NODE = [
    Related(
        ROLE,
        lambda kube, role: _all(PLANE_NODE, kube, role, lambda node: role_named_by(node) == name_of(role)),
        lambda role: (digest(role.get("spec", {}) | {"deployStrategy": None}), is_true(role, DEPLOYMENT)),
    ),
    Related(IP_SET, lambda kube, ips: _named(PLANE_NODE, kube, ips, name_of(ips)), _status),
    Related(DNS_MASQ, partial(_all, PLANE_NODE), _status),
    _inventory(PLANE_NODE),
    _own_deletion(PLANE_NODE),
]

API = Api(
    name="dataplane",
    served=[
        Served(PLANE, plane_spec, related=_WAKE_PLANE, steerable=True),
        Served(ROLE, role_spec, related=_WAKE_ROLE, steerable=True, part_of=partial(_ref, PLANE, plane_named_by)),
        Served(PLANE_NODE, node_spec, related=_WAKE_NODE, steerable=True, part_of=partial(_ref, ROLE, role_named_by)),
    ],
    crds=crds,
    grants=[
        # Where admission guards owner references, `blockOwnerDeletion` takes this.
        *(Grant(kind, ("update",), "finalizers") for kind in (PLANE, ROLE, PLANE_NODE)),
        *(
            Grant(kind, (*EDIT, "create"))
            for kind in (ROLE, PLANE_NODE, CONFIG_MAP, IP_SET, DNS_DATA, BAREMETAL_SET, neighbours.NOVA_COMPUTE)
        ),
        Grant(SERVICE, (*READ, "create")),
        Grant(neighbours.ATTACHMENT, ("list",)),
        Grant(SECRET, ("get",)),
        Grant(LEASE, MANAGE, at_home=True),
    ],
    activities=lambda context: [PlaneActivities(context), SetupActivities(context), DeployActivities(context)],
    queues={ANSIBLE_QUEUE: lambda context: [LaunchActivities(context)]},
    upstream=Upstream(
        controllers=[Controller("dataplane-operator-controller-manager")],
        webhooks=["?openstackdataplane.kb.io"],
        checks=[_later_operator],
    ),
)
