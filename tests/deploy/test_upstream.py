"""The doctor's search for what of upstream's is still in the way."""

import json
import shlex

from slipway_operator.activities.api import Controller, Upstream
from slipway_operator.core.kinds import CRD, DEPLOYMENT, Kind
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from tests.support.upstream import install_crd

WIDGET = Kind(api_version="example.com/v2", name="Widget", plural="widgets")
MANAGED = Kind(api_version="resources.gardener.cloud/v1alpha1", name="ManagedResource", plural="managedresources")
# No such Service exists, and nothing in these tests calls it.
NOBODY = {"service": {"namespace": "default", "name": "nobody"}}


def deployment(name):
    template = {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "manager", "image": "manager"}]},
    }
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template, "paused": True}
    return DEPLOYMENT.new(name, "default") | {"spec": spec}


def crd(kind, *versions, **more):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = [{"name": name, "served": True, "storage": name == versions[0], "schema": schema} for name in versions]
    spec = {"group": kind.group, "scope": "Namespaced", "names": {"kind": kind.name, "plural": kind.plural}}
    return CRD.new(kind.qualified) | {"spec": spec | {"versions": served, **more}}


def webhooks(name, policies):
    hook = {"clientConfig": NOBODY, "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    hooks = [hook | {"name": each, "failurePolicy": policy} for each, policy in policies.items()]
    return head | {"metadata": {"name": name}, "webhooks": hooks}


async def test_controllers_and_webhooks_are_found_and_the_offered_commands_remove_them(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    upstream = Upstream([Controller("widget-*")], webhooks=["*.widget.kb.io"])
    for manifest in (
        deployment("widget-manager"),
        deployment("unrelated"),
        webhooks("closed", {"v.widget.kb.io": "Fail"}),
        webhooks("open", {"v.widget.kb.io": "Ignore", "v.other.kb.io": "Fail"}),
        webhooks("shared", {"v.widget.kb.io": "Fail", "v.other.kb.io": "Fail"}),
    ):
        lab.apply(manifest)
    conversion = {"strategy": "Webhook", "webhook": {"clientConfig": NOBODY, "conversionReviewVersions": ["v1"]}}
    install_crd(lab, crd(WIDGET, "v1", "v2", conversion=conversion))

    async with Kube(from_environment(str(lab.kubeconfig), None)) as kube:
        controller, closed, shared, converted = await upstream.conflicts(kube, [WIDGET])
        assert "default/widget-manager" in controller.detail and "stored as v1" in converted.detail
        assert shared.fix.startswith("kubectl edit validatingwebhookconfiguration shared")
        for conflict in (controller, closed):
            lab.kubectl(*shlex.split(conflict.fix)[1:])
        assert await upstream.conflicts(kube, [WIDGET.but(api_version="example.com/v1")]) == [shared]
    for name in ("open", "shared"):
        lab.delete("ValidatingWebhookConfiguration", name)


def test_the_doctor_names_what_gardeners_and_openshifts_operators_have_left(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    for name in ("gardener-extension-runtime-gvisor", "node-observability-operator-controller-manager"):
        lab.apply(deployment(name))
    install_crd(lab, crd(MANAGED, MANAGED.version))
    for name in ("extension-runtime-gvisor-installation-a", "shoot-core"):
        lab.apply(MANAGED.new(name, "default"))
    done = lab.slipway("doctor", "--apis", "gardener,node-observability", "-o", "json")
    found = sorted(each["detail"] for each in json.loads(done.stdout) if each["result"] == "failed")
    assert done.exit_code == 1
    assert found == [
        "gardener: Deployment default/gardener-extension-runtime-gvisor serves the same resources as Slipway",
        "gardener: upstream's ManagedResources still install gVisor: default/extension-runtime-gvisor-installation-a",
        "node-observability: Deployment default/node-observability-operator-controller-manager serves the same "
        "resources as Slipway",
    ]
