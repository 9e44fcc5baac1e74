"""The permissions that a part of Slipway declares it needs, and the admission policies that guard commands."""

from collections.abc import Iterable
from typing import NamedTuple

from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json

READ = ("get", "list", "watch")
EDIT = (*READ, "patch")
MANAGE = (*EDIT, "create", "delete")


class Grant(NamedTuple):
    kind: Kind
    verbs: tuple[str, ...]
    subresource: str = ""
    names: tuple[str, ...] = ()
    """Only objects with these names."""
    at_home: bool = False
    """Only in Slipway's own namespace."""

    def rule(self) -> Json:
        resource = f"{self.kind.plural}/{self.subresource}".rstrip("/")
        limit = {"resourceNames": list(self.names)} if self.names else {}
        return {"apiGroups": [self.kind.group], "resources": [resource], "verbs": list(self.verbs), **limit}


class UrlGrant(NamedTuple):
    """To get a path that is no resource."""

    url: str

    @property
    def at_home(self) -> bool:
        return False

    def rule(self) -> Json:
        return {"nonResourceURLs": [self.url], "verbs": ["get"]}


Permission = Grant | UrlGrant


def status_of(kind: Kind) -> Grant:
    return Grant(kind, ("patch",), "status")


def rules(grants: Iterable[Permission], *, at_home: bool) -> list[Json]:
    return [grant.rule() for grant in dict.fromkeys(grants) if grant.at_home == at_home]


_ADMISSION = "admissionregistration.k8s.io/v1"
ADMISSION_POLICY = Kind(
    api_version=_ADMISSION, name="ValidatingAdmissionPolicy", plural="validatingadmissionpolicies", namespaced=False
)
ADMISSION_BINDING = Kind(
    api_version=_ADMISSION,
    name=f"{ADMISSION_POLICY.name}Binding",
    plural="validatingadmissionpolicybindings",
    namespaced=False,
)
ADMISSION_KINDS = (ADMISSION_POLICY, ADMISSION_BINDING)

COMMANDS_POLICY = COMMANDS_ROLE = "slipway-node-commands"
RUN_COMMANDS = Grant(Kind(api_version="slipway.dev/v1alpha1", name="NodeCommand", plural="nodecommands"), ("run",))
"""No such kind is served. It exists only in RBAC rules, and the policy asks the authorizer about it."""
CHOOSES_PROGRAMS = ("release-url", "release-ca", "binary-dir", "backup-copy-dir", "package-repository")
"""An Operation's options that decide which file runs as kubeadm or the kubelet, or where root writes on a node."""
FLEET_POLICY = "slipway-fleet-rollouts"


def covers(policy: Json, kind: Kind, field: str = "") -> bool:
    """Whether an admission policy guards the kind, and the field if given. An earlier release's may not."""
    spec = policy["spec"]
    guards_kind = any(kind.plural in rule["resources"] for rule in spec["matchConstraints"]["resourceRules"])
    return guards_kind and any(field in each["expression"] for each in spec.get("validations", []))
