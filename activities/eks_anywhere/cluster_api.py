"""Cluster API's objects, at whichever version is stored, and the patches that record an upgrade in place."""

import base64
import json
from dataclasses import dataclass
from typing import Self

from slipway_operator.activities.eks_anywhere.models import Reference
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CRD, ClusterRef, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, dig, name_of, replacing
from slipway_operator.core.text import parse_duration
from slipway_operator.core.versions import Version
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError

V1BETA1 = "v1beta1"
V1BETA2 = "v1beta2"
MACHINE = Kind(api_version="cluster.x-k8s.io/v1beta2", name="Machine", plural="machines")
MACHINE_SET = Kind(api_version="cluster.x-k8s.io/v1beta2", name="MachineSet", plural="machinesets")
MACHINE_DEPLOYMENT = Kind(api_version="cluster.x-k8s.io/v1beta2", name="MachineDeployment", plural="machinedeployments")
KUBEADM_CONFIG = Kind(api_version="bootstrap.cluster.x-k8s.io/v1beta2", name="KubeadmConfig", plural="kubeadmconfigs")
INFRASTRUCTURE_MACHINES = tuple(
    Kind(api_version="infrastructure.cluster.x-k8s.io/v1beta1", name=name, plural=f"{name.lower()}s")
    for name in ("TinkerbellMachine", "VSphereMachine")
)

DEPLOYMENT_NAME = "cluster.x-k8s.io/deployment-name"
REVISION = "machinedeployment.clusters.x-k8s.io/revision"
SKIP_REMEDIATION = "cluster.x-k8s.io/skip-remediation"
CLONED_FROM = "cluster.x-k8s.io/cloned-from-name"
CLUSTER_CONFIGURATION = "controlplane.cluster.x-k8s.io/kubeadm-cluster-configuration"
KUBE_VIP_PATH = "/etc/kubernetes/manifests/kube-vip.yaml"

_HELD_BY = "slipway/"
_TIMEOUTS = ("nodeDrainTimeout", "nodeVolumeDetachTimeout", "nodeDeletionTimeout")
_MINORS_WITH_LOCAL_MODE_GATE = range(31, 36)


def at_version(kind: Kind, version: str) -> Kind:
    return kind.but(api_version=f"{kind.group}/{version}")


def group_of(reference: Json) -> str:
    return str(reference.get("apiGroup") or reference.get("apiVersion", "").rpartition("/")[0])


def node_name_of(machine: Json) -> str:
    return str(dig(machine, "status", "nodeRef", "name", default=""))


def cluster_of(machine: Json) -> ClusterRef:
    secret = f"{machine['spec']['clusterName']}-kubeconfig"
    return ClusterRef(namespace=machine["metadata"]["namespace"], secrets=(secret,), key="value")


def hold_remediation(machine: Json, owner_uid: str) -> Json:
    """Cluster API looks only for the annotation's presence, which leaves its value free to say whose it is.

    The caller has the node's lock, so another upgrade's hold is a leftover.
    """
    if not annotations_of(machine).get(SKIP_REMEDIATION, _HELD_BY).startswith(_HELD_BY):
        return {}
    return annotate({SKIP_REMEDIATION: _HELD_BY + owner_uid})


def release_remediation(machine: Json, owner_uid: str) -> Json:
    ours = annotations_of(machine).get(SKIP_REMEDIATION) == _HELD_BY + owner_uid
    return annotate({SKIP_REMEDIATION: None}) if ours else {}


def _decode(text: str, field: str, of: str, version: str) -> Json:
    """A refusal never quotes the data, which may hold credentials."""
    try:
        data = json.loads(base64.b64decode("".join(text.split()), validate=True))
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise BadInput(f"{field}: should be base64 of a JSON object. Encode {of}.")
    if data.get("version") != version:
        raise BadInput(f"{field}: its version should be {version}, as in spec.kubernetesVersion. Encode {of}.")
    return data


def _text(data: Json, field: str, *path: str) -> str:
    value = dig(data, *path)
    if not value or not isinstance(value, str):
        raise BadInput(f"{field}: has no {'.'.join(path)}. Add it.")
    return value


@dataclass(frozen=True)
class MachineTemplate:
    """What `machineSpecData` holds."""

    spec: Json

    FIELD = "spec.machineSpecData"

    @classmethod
    def decode(cls, text: str, version: str) -> Self:
        spec = _decode(text, cls.FIELD, "the MachineDeployment's spec.template.spec", version)
        for path in (["clusterName"], ["infrastructureRef", "kind"], ["infrastructureRef", "name"]):
            _text(spec, cls.FIELD, *path)
        if not isinstance(spec.get("bootstrap"), dict):
            raise BadInput(f"{cls.FIELD}: has no bootstrap. Add it.")
        return cls(spec)

    def patch(self, machine_set: Json) -> Json:
        current = dig(machine_set, "spec", "template", "spec", default={})
        wanted = self.spec
        written_in = V1BETA2 if "apiGroup" in wanted["infrastructureRef"] else V1BETA1
        if not machine_set["apiVersion"].endswith(written_in):
            if written_in == V1BETA2:
                raise BadInput(f"{self.FIELD}: is in v1beta2, but this cluster stores v1beta1. Encode it in v1beta1.")
            # In v1beta1 this field is outside the machine spec, so its absence there says nothing.
            wanted = {key: current[key] for key in current.keys() & {"minReadySeconds"}} | self._in_v1beta2()
        return {"spec": {"template": {"spec": replacing(current, wanted)}}}

    def _in_v1beta2(self) -> Json:
        def converted(reference: Json) -> Json:
            group = group_of(reference | {"apiVersion": str(reference.get("apiVersion", ""))})
            return {"apiGroup": group, "kind": reference.get("kind"), "name": reference.get("name")}

        spec = {key: value for key, value in self.spec.items() if key not in _TIMEOUTS}
        spec["infrastructureRef"] = converted(spec["infrastructureRef"])
        if isinstance(config := spec["bootstrap"].get("configRef"), dict):
            spec["bootstrap"] = spec["bootstrap"] | {"configRef": converted(config)}
        deletion = {}
        for name in filter(self.spec.get, _TIMEOUTS):
            try:
                deletion[f"{name}Seconds"] = int(parse_duration(self.spec[name]).total_seconds())
            except ValueError as error:
                raise BadInput(f"{self.FIELD}: {name}: {error}.") from None
        return spec | ({"deletion": deletion} if deletion else {})


@dataclass(frozen=True)
class ControlPlaneTemplate:
    """What `controlPlaneSpecData` holds."""

    spec: Json

    FIELD = "spec.controlPlaneSpecData"

    @classmethod
    def decode(cls, text: str, version: str) -> Self:
        template = cls(_decode(text, cls.FIELD, "the KubeadmControlPlane's spec", version))
        if not template.kube_vip:
            raise BadInput(f"{cls.FIELD}: kubeadmConfigSpec.files has no content for {KUBE_VIP_PATH}. Add it.")
        cluster = ["kubeadmConfigSpec", "clusterConfiguration"]
        for path in (cluster, [*cluster, "featureGates"]):
            if not isinstance(dig(template.spec, *path, default={}), dict):
                raise BadInput(f"{cls.FIELD}: {'.'.join(path)} should be a mapping.")
        _ = template.infrastructure_template
        return template

    @property
    def api_version(self) -> str:
        return V1BETA2 if dig(self.spec, "machineTemplate", "spec") else V1BETA1

    @property
    def kube_vip(self) -> str:
        files = dig(self.spec, "kubeadmConfigSpec", "files")
        found = [file for file in files if dig(file, "path") == KUBE_VIP_PATH] if isinstance(files, list) else []
        content = dig(found[0], "content") if found else None
        return content if isinstance(content, str) else ""

    @property
    def infrastructure_template(self) -> str:
        nesting = ["spec"] if self.api_version == V1BETA2 else []
        return _text(self.spec, self.FIELD, "machineTemplate", *nesting, "infrastructureRef", "name")

    def machine_patch(self) -> Json:
        configuration = dig(self.spec, "kubeadmConfigSpec", "clusterConfiguration")
        return annotate({CLUSTER_CONFIGURATION: json.dumps(configuration, separators=(",", ":"))})

    def config_patch(self, config: Json) -> Json:
        """The KubeadmConfig that Cluster API would make today. Any difference has it replace the Machine."""
        current = config.get("spec", {})
        wanted = dict(self.spec["kubeadmConfigSpec"])
        for way_in in ("initConfiguration", "joinConfiguration"):
            if not current.get(way_in):
                wanted.pop(way_in, None)
        if self.api_version == V1BETA2 and Version.parse(self.spec["version"]).minor in _MINORS_WITH_LOCAL_MODE_GATE:
            cluster = dig(wanted, "clusterConfiguration", default={})
            gates = {"ControlPlaneKubeletLocalMode": True, **dig(cluster, "featureGates", default={})}
            wanted["clusterConfiguration"] = {**cluster, "featureGates": gates}
        return {"spec": replacing(current, wanted)}


async def stored_kind(kube: Kube, kind: Kind) -> Kind | None:
    """The kind at its stored version, which alone is sure to lose no field. None if the kind is not installed."""
    versions = dig(await kube.get(CRD, kind.qualified), "spec", "versions", default=[])
    known = [each for each in versions if each["served"] and each["name"] in (V1BETA1, V1BETA2)]
    return at_version(kind, max(known, key=lambda each: each["storage"])["name"]) if known else None


async def required_kind(kube: Kube, kind: Kind) -> Kind:
    if found := await stored_kind(kube, kind):
        return found
    raise BadInput(f"This cluster does not serve {kind.qualified} at v1beta1 or v1beta2. Use the management cluster.")


def resolve(kind: Kind, reference: Reference, owner: Json) -> Ref:
    namespace = reference.namespace or dig(owner, "metadata", "namespace", default="default")
    return Ref(kind=kind, namespace=namespace, name=reference.name, uid=reference.uid)


async def follow(kube: Kube, machine: Json, *path: str, version: str = "") -> Ref:
    """Where a reference in a Machine's spec leads. In v1beta2 it names no version, so the preferred one serves."""
    reference = dig(machine, "spec", *path, default={})
    where = f"Machine {name_of(machine)}: spec.{'.'.join(path)}"
    group = group_of(reference)
    if not group or not reference.get("name"):
        raise BadInput(f"{where} is not set. A control plane's Machine needs it.")
    try:
        version = version or (await kube.request("GET", f"/apis/{group}"))["preferredVersion"]["version"]
        served = (await kube.request("GET", f"/apis/{group}/{version}"))["resources"]
    except KubeError as error:
        if error.code != 404:
            raise
        served = []
    for resource in served:
        if resource["kind"] == reference.get("kind") and "/" not in resource["name"]:
            kind = Kind(api_version=f"{group}/{version}", name=resource["kind"], plural=resource["name"])
            return Ref(kind=kind, namespace=machine["metadata"]["namespace"], name=reference["name"])
    raise BadInput(f"{where}: this cluster has no {reference.get('kind')} in {group} {version}. Install its provider.")


async def rehearse(kube: Kube, ref: Ref, patch: Json, field: str) -> None:
    """Have the API server and its webhooks judge, before any node is touched, a patch that is made at the end."""
    try:
        await kube.request(
            "PATCH",
            path_of(ref.kind, ref.namespace, ref.name),
            params={"dryRun": "All", "fieldValidation": "Strict"},
            body=patch,
            headers={"Content-Type": "application/merge-patch+json"},
        )
    except KubeError as error:
        if not error.is_final:
            raise
        # A complaint about an unknown field quotes the whole object first.
        cause = str(error).rpartition("strict decoding error: ")[2]
        raise BadInput(f"{field}: {ref} would not take it: {cause[:600]}") from None


async def release_all(kube: Kube, owner_uid: str) -> None:
    if kind := await stored_kind(kube, MACHINE):
        async for machine in kube.each(kind, metadata_only=True):
            if release_remediation(machine, owner_uid):
                await kube.edit(Ref.to(kind, machine), lambda current: release_remediation(current, owner_uid))
