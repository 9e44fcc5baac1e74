"""Building data planes, and reading what became of them."""

from pathlib import Path

import yaml

from slipway_operator.activities.dataplane.models import PLANE, PLANE_NODE, ROLE, SERVICE
from slipway_operator.core.kinds import CRD, SECRET
from slipway_operator.core.objects import condition_of
from slipway_operator.core.status import is_settled, summary_of
from tests.support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "dataplane" / "two-roles.yaml"
KINDS = {"plane": PLANE, "role": ROLE, "node": PLANE_NODE, "service": SERVICE}


def manifest(kind, name, namespace="default", **spec):
    return KINDS[kind].new(name, namespace) | {"spec": spec}


def journal(hosts, host):
    file = hosts.root(host) / "journal"
    return file.read_text().split() if file.exists() else []


def playbooks(lab):
    return lab.list("Lease", "slipway-system", labels="slipway.dev/playbook")


def add_secret(lab, name, namespace="default"):
    lab.apply(SECRET.new(name, namespace) | {"stringData": {"ssh-privatekey": "unused", "authorized_keys": "unused"}})


def stand_in_crd(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": kind.version, "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    names = {"kind": kind.name, "plural": kind.plural}
    spec = {"group": kind.group, "names": names, "scope": "Namespaced", "versions": [version]}
    return CRD.new(kind.qualified) | {"spec": spec}


class Objects:
    """Objects of one namespace, named like "role/compute"."""

    def __init__(self, lab, namespace="default"):
        self.lab, self.namespace = lab, namespace

    def _address(self, name):
        kind, _, name = name.partition("/")
        return KINDS[kind].name, name

    def __getitem__(self, name):
        return self.lab.get(*self._address(name), self.namespace)

    def __contains__(self, name):
        return self.lab.find(*self._address(name), self.namespace) is not None

    def edit(self, name, **spec):
        return self.lab.patch(*self._address(name), {"spec": spec}, self.namespace)

    def deploy(self, name, **selection):
        return self.edit(name, deployStrategy={"deploy": True, **selection})

    def control(self, name, control, value="true"):
        patch = {"metadata": {"annotations": {f"slipway.dev/{control}": value}}}
        self.lab.patch(*self._address(name), patch, self.namespace)

    def summary(self, name):
        return summary_of(self[name])

    def settled(self, name, phase):
        def check():
            obj = self[name]
            return is_settled(obj) and summary_of(obj).phase == phase and summary_of(obj)

        return wait_until(check, f"{name} to settle as {phase}")

    def at_rest(self, name):
        wait_until(lambda: is_settled(self[name]), f"{name} to settle")

    def waiting(self, name, cause):
        wait_until(lambda: cause in self.summary(name).waiting_for, f"{name} to wait for {cause}")

    def condition(self, name, type_):
        return tuple(condition_of(self[name], type_).get(key) for key in ("status", "reason", "message"))

    def inventory(self, name):
        config_map = self.lab.get("ConfigMap", "dataplane" + name.replace("/", "-"), self.namespace)
        return yaml.safe_load(config_map["data"]["inventory"])
