"""MaintenancePolicies, which work through the kubeadm and node-rollout APIs."""

import time
from dataclasses import dataclass, field

from slipway_operator.activities.admission import admission_grants
from slipway_operator.activities.api import Api, Gauge, Related, Served
from slipway_operator.activities.kubeadm.models import OPERATION, TASK
from slipway_operator.activities.kubeadm.rollback import is_rollback
from slipway_operator.activities.kubeadm.rolled_back import MARK
from slipway_operator.activities.maintenance.children import CHILD_KINDS, POLICY_LABEL
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, Intent, certificate_expiry, crd
from slipway_operator.activities.maintenance.rollbacks import is_open_rollback
from slipway_operator.activities.maintenance.steps import PolicyActivities, lets_child_go_on, wants_reboots
from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.rollout.engine import Parent
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import CONFIG_MAP, NODE, POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotations_of, digest, is_deleting, labels_of
from slipway_operator.core.rbac import COMMANDS_POLICY, MANAGE, RUN_COMMANDS, Grant
from slipway_operator.core.status import fingerprint, is_settled, summary_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError


def _needs_work(policy: Json) -> bool:
    return not (is_deleting(policy) or is_settled(policy))


async def _owner(_: Kube, child: Json) -> list[Ref]:
    owners = child["metadata"].get("ownerReferences", [])
    ours = [each for each in owners if each["kind"] == MAINTENANCE_POLICY.name]
    return [Ref(kind=MAINTENANCE_POLICY, name=each["name"], uid=each["uid"]) for each in ours]


def _progress(child: Json) -> object:
    """A child's progress in twentieths, so that a rollout of thousands of nodes does not send a signal for each."""
    summary = summary_of(child)
    asked = digest([each.token for each in summary.questions])
    return summary.phase, summary.finished, asked, Controls.of(child).paused, summary.done * 20 // max(1, summary.total)


async def _awake_policies(kube: Kube, other: Json) -> list[Ref]:
    try:
        policies = await kube.list_if_served(MAINTENANCE_POLICY)
    except KubeError as error:
        if error.code != 403:  # An earlier release gave a hub no right to its members' policies.
            raise
        return []
    others = [each for each in policies if each["metadata"]["uid"] != other["metadata"]["uid"]]
    return [Ref.to(MAINTENANCE_POLICY, each) for each in others if _needs_work(each)]


@dataclass
class _PoliciesForNodes:
    """A watch begins by telling of every node, and one list of the policies answers for all in that second."""

    _listed_at: float = float("-inf")
    _policies: list[Ref] = field(default_factory=list)

    async def __call__(self, kube: Kube, node: Json) -> list[Ref]:
        if time.monotonic() - self._listed_at > 1:
            self._policies = await _awake_policies(kube, node)
            self._listed_at = time.monotonic()
        return self._policies


def _version_and_labels(node: Json) -> object:
    """A node's version, labels and rollback, without the labels that rollouts put on nodes and take off again."""
    labels = {key: value for key, value in labels_of(node).items() if "slipway.dev/" not in key}
    return digest([kubelet_version(node), labels, annotations_of(node).get(MARK)])


def _rollback(operation: Json) -> object:
    """Changes when a rollback begins and when it ends."""
    return is_rollback(operation) and (is_open_rollback(operation),)


API = Api(
    name="maintenance-policy",
    served=[
        Served(
            MAINTENANCE_POLICY,
            lambda policy: Intent.of(policy, {}, exact=True),
            needs_work=_needs_work,
            related=[
                *(Related(kind, _owner, _progress, labels=POLICY_LABEL) for kind in CHILD_KINDS),
                Related(NODE, _PoliciesForNodes(), _version_and_labels),
                Related(OPERATION, _awake_policies, _rollback),
                Related(MAINTENANCE_POLICY, _awake_policies, fingerprint),
            ],
            parent=Parent(lets_child_go_on, wants_reboots),
            steerable=True,
            standing=True,
            gauges=[
                Gauge(
                    "slipway_certificate_expiry_timestamp_seconds",
                    "When the first control plane certificate expires. 0 until a MaintenancePolicy has read them.",
                    certificate_expiry,
                )
            ],
        )
    ],
    crds=lambda: [crd()],
    grants=[
        *(Grant(kind, MANAGE) for kind in CHILD_KINDS),
        *(Grant(kind, ("list",)) for kind in (TASK, RECORD, POD)),
        Grant(CONFIG_MAP, ("get",), names=("kubeadm-config",)),
        Grant(CONFIG_MAP, ("get",), at_home=True),
        *admission_grants(COMMANDS_POLICY),
        RUN_COMMANDS,  # To pass on a mirror that the policy's author had the right to choose.
    ],
    activities=lambda context: [PolicyActivities(context)],
)
