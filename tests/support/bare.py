"""A lab that has never heard of Slipway, and a user who has only its kubeconfig."""

from slipway_operator.core.objects import name_of
from slipway_operator.lab.settings import NAMESPACE
from slipway_operator.worker.install import crds, manifests
from tests.support.waiting import wait_until


def strip(lab):
    ours = [*crds(), *manifests()]
    inside = [(kind, name_of(obj)) for kind in ("ServiceAccount", "ConfigMap") for obj in lab.list(kind, NAMESPACE)]
    for manifest in ours:
        lab.delete(manifest["kind"], name_of(manifest), NAMESPACE)
    for kind, name in inside:
        if lab.find(kind, name, NAMESPACE):
            lab.delete(kind, name, NAMESPACE)
    # It is empty, and its controller would take five seconds to look.
    lab.request("PUT", f"/api/v1/namespaces/{NAMESPACE}/finalize", lab.get("Namespace", NAMESPACE) | {"spec": {}})
    if lab.find("Lease", "slipway-workers", "kube-system"):
        lab.delete("Lease", "slipway-workers", "kube-system")
    wait_until(lambda: not traces(lab))


def traces(lab):
    kinds = ("Namespace", "ClusterRole", "ClusterRoleBinding", "PriorityClass", "ValidatingAdmissionPolicy", "Lease")
    named = [name_of(obj) for kind in (*kinds, "ValidatingAdmissionPolicyBinding") for obj in lab.list(kind)]
    return [*(name for name in named if "slipway" in name), *map(name_of, lab.list("CustomResourceDefinition"))]


def only_a_kubeconfig(lab, state):
    """Variables to lay over the lab's own. The release mirror stays, since the lab reaches no other."""
    unset = {"TEMPORAL_ADDRESS": "", "TEMPORAL_NAMESPACE": "", "SLIPWAY_HEALTH_ADDRESS": ""}
    binary = lab.home.settings.programs / "temporal"
    return unset | {"XDG_STATE_HOME": str(state), "SLIPWAY_TEMPORAL_BINARY": str(binary)}
