"""Adds to a plan the Helm releases that rule its target out. It reads Secrets, so the worker never does this."""

from activities.context import Context, NotYet
from kube.client import Kube
from kube.errors import KubeError
from resources.errors import BadInput
from resources.helm.releases import DEPLOYED, OF_HELM, constraint_against, latest_revisions, warnings_of
from resources.kinds import SECRET
from resources.kubeadm.models import OPERATION
from resources.objects import name_of
from resources.rollout.plan import Plan
from resources.rollout.steps import HealthGate
from resources.text import first_line
from resources.versions import Version


async def with_helm_warnings(context: Context, plan: Plan) -> Plan:
    if not (target := _api_server_target(plan)):
        return plan
    try:
        warnings = await _check((await context.cluster(plan.cluster)).kube, target)
    except (KubeError, NotYet, BadInput) as error:
        forbidden = "this account may not list and get Secrets in all namespaces"
        why = (
            forbidden
            if isinstance(error, KubeError) and error.code == 403
            else first_line(str(error)).removesuffix(".")
        )
        warnings = [f"Helm releases were not checked against {target}: {why}."]
    return plan.but(warnings=[*plan.warnings, *warnings])


def _api_server_target(plan: Plan) -> Version | None:
    """Helm goes by the API server's version, which neither a rollback nor an upgrade of worker nodes changes."""
    stages = [stage for stage in plan.stages if any(plan.nodes[node].control_plane for node in stage.nodes)]
    if plan.owner.kind == OPERATION:
        return Version.find(plan.detail.get("target", "")) if stages else None
    gates = (step for stage in stages for step in stage.steps if isinstance(step, HealthGate) and step.version)
    return max((Version.parse(gate.version) for gate in gates), default=None)


async def _check(kube: Kube, target: Version) -> list[str]:
    """One Secret at a time, since a page of whole ones could take 500 MB."""
    listed = [each async for each in kube.each(SECRET, labels=DEPLOYED, fields=OF_HELM, metadata_only=True)]
    constraints = {}
    for release, each in latest_revisions(listed).items():
        if secret := await kube.get(SECRET, name_of(each), each["metadata"]["namespace"]):
            constraints[release] = constraint_against(secret, target)
    return warnings_of(constraints, target)
