"""A management cluster's Cluster API objects for a lab's nodes, as EKS Anywhere would have them."""

import base64
import json
from functools import cache
from pathlib import Path

import yaml

from slipway_operator.activities.eks_anywhere.cluster_api import (
    DEPLOYMENT_NAME,
    KUBE_VIP_PATH,
    REVISION,
    SKIP_REMEDIATION,
)
from slipway_operator.core.objects import annotations_of, name_of
from tests.support import apply_upstream_crds, upstream
from tests.support.rollouts import Rollout
from tests.support.upstream import install_crd

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "eks-anywhere"
NS = "eksa-system"
OLD = "v1.33.5-eks-1-33-14"
NEW = "v1.34.3-eks-1-34-8"
ETCD = "v3.6.5-eks-1-34-8"
IMAGE = f"images.lab.invalid/upgrader:{NEW}"
KUBE_VIP = "metadata: {name: kube-vip, namespace: kube-system}\nspec: {containers: [{name: vip, image: 'vip:2'}]}\n"


def encoded(data):
    return base64.b64encode(json.dumps(data).encode()).decode()


def reference(api, group, kind, name):
    where = {"apiGroup": group} if api == "v1beta2" else {"apiVersion": f"{group}/v1beta1", "namespace": NS}
    return {"kind": kind, "name": name, **where}


def machine_spec(api, version, name, suffix=""):
    return {
        "clusterName": "prod",
        "version": version,
        "bootstrap": {"configRef": reference(api, "bootstrap.cluster.x-k8s.io", f"KubeadmConfig{suffix}", name)},
        "infrastructureRef": reference(api, "infrastructure.cluster.x-k8s.io", f"TinkerbellMachine{suffix}", name),
    }


def template(api, version=NEW, name="md-0-2"):
    return machine_spec(api, version, name, "Template")


def control_plane_spec(api, version=NEW):
    infrastructure = {"infrastructureRef": template(api, name="cp-template-2")["infrastructureRef"]}
    return {
        "version": version,
        "machineTemplate": {"spec": infrastructure} if api == "v1beta2" else infrastructure,
        "kubeadmConfigSpec": {
            "clusterConfiguration": {"etcd": {"local": {"imageTag": ETCD}}},
            "initConfiguration": {"nodeRegistration": {"name": "init"}},
            "joinConfiguration": {"nodeRegistration": {"name": "join"}},
            "files": [{"path": KUBE_VIP_PATH, "content": KUBE_VIP}],
        },
    }


@cache
def _cluster_api_crd(plural):
    text = upstream("cluster-api", "crds", f"cluster.x-k8s.io_{plural}.yaml").read_text()
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class Fleet:
    """`lab` manages `workload`, which may be itself. Cluster API stores `api`. Node N's Machine is m-N."""

    def __init__(self, lab, workload=None, *, api="v1beta2", crds="stand-in"):
        """With `crds="upstream's"`, the test is skipped where those are absent."""
        self.lab = lab
        self.workload = workload or lab
        self.api = api
        if crds == "stand-in":
            self._install_stand_ins(lambda group: group == "cluster.x-k8s.io")
        else:
            apply_upstream_crds(lab, "eks-anywhere")
            for plural in ("machines", "machinesets", "machinedeployments"):
                crd = _cluster_api_crd(plural)
                versions = [version | {"storage": version["name"] == api} for version in crd["spec"]["versions"]]
                install_crd(lab, crd | {"spec": crd["spec"] | {"versions": versions}})
        lab.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NS}})
        self.put("v1", "Secret", "prod-kubeconfig", stringData={"value": self.workload.kubeconfig.read_text()})
        self.put("v1", "ConfigMap", "in-place-upgrade", data={NEW: IMAGE})
        self.capi = f"cluster.x-k8s.io/{api}"
        self.workers = self.workload.fleet.worker_names
        self.control_planes = self.workload.fleet.control_plane_names
        labels = {DEPLOYMENT_NAME: "md-0"}
        for node in (*self.control_planes, *self.workers):
            meta = {"labels": labels if node in self.workers else {"cluster.x-k8s.io/control-plane-name": "prod"}}
            self.put(self.capi, "Machine", f"m-{node}", meta, spec=machine_spec(api, OLD, f"m-{node}"))
            status = {"status": {"nodeRef": {"name": node}}}
            lab.patch(self.kind("Machine"), f"m-{node}", status, NS, subresource="" if crds == "stand-in" else "status")
        old = template(api, OLD, "md-0-1") | {"failureDomain": "rack-1"}
        spec = {"clusterName": "prod", "selector": {"matchLabels": labels}, "template": {"spec": old}}
        self.put(self.capi, "MachineDeployment", "md-0", {"annotations": {REVISION: "2"}}, spec=spec)
        for name, revision in (("md-0-before", "1"), ("md-0-current", "2")):
            self.put(self.capi, "MachineSet", name, {"labels": labels, "annotations": {REVISION: revision}}, spec=spec)

    def _install_stand_ins(self, wanted):
        for crd in yaml.safe_load_all((EXAMPLE / "stand-in-crds.yaml").read_text()):
            if wanted(crd["spec"]["group"]):
                crd["spec"]["versions"][0]["name"] = self.api
                install_crd(self.lab, crd)

    def add_providers(self):
        """The first control plane began the cluster, and the others joined it."""
        self._install_stand_ins(lambda group: group != "cluster.x-k8s.io")
        for node in self.control_planes:
            way_in = "initConfiguration" if node == self.control_planes[0] else "joinConfiguration"
            spec = {way_in: {"nodeRegistration": {"name": "old"}}, "preKubeadmCommands": ["old"]}
            self.put(f"bootstrap.cluster.x-k8s.io/{self.api}", "KubeadmConfig", f"m-{node}", spec=spec)
            self.put(f"infrastructure.cluster.x-k8s.io/{self.api}", "TinkerbellMachine", f"m-{node}")

    def put(self, api_version, kind, name, meta=None, **body):
        return self.lab.apply(_manifest(api_version, kind, name, meta, **body))

    def kind(self, kind):
        return f"{kind}.{self.api}.cluster.x-k8s.io"

    def get(self, kind, name):
        return self.lab.get(self.kind(kind), name, NS)

    def versions(self):
        return {name_of(each)[2:]: each["spec"]["version"] for each in self.lab.list(self.kind("Machine"))}

    def held(self):
        """The nodes whose Machines are kept from remediation."""
        machines = self.lab.list(self.kind("Machine"))
        return {name_of(each)[2:] for each in machines if SKIP_REMEDIATION in annotations_of(each)}

    def node_upgrade(self, node):
        return self.lab.get("NodeUpgrade", f"m-{node}-node-upgrader", NS)

    def pods(self):
        return {name_of(pod): pod for pod in self.workload.list("Pod", NS)}

    def steps(self, node):
        """What the upgrader program was asked to do there, in order."""
        return [run.argv[2] for run in self.workload.ledger("upgrader upgrade", node=node)]

    def start(self, kind, name, spec, **options):
        """Applies it with kubectl."""
        annotations = {f"slipway.dev/{key.replace('_', '-')}": str(value) for key, value in options.items()}
        meta = {"annotations": annotations}
        spec = {"kubernetesVersion": NEW} | spec
        manifest = _manifest("anywhere.eks.amazonaws.com/v1alpha1", kind, name, meta, spec=spec)
        applied = self.lab.kubectl("apply", "-f", "-", "-o", "json", input=json.dumps(manifest))
        return Rollout(self.lab, json.loads(applied.stdout))

    def upgrade_workers(self, nodes=None, *, data=None, deployment="md-0", **options):
        spec = {
            "machineDeployment": {"kind": "MachineDeployment", "namespace": NS, "name": deployment},
            "machinesRequireUpgrade": machines(self.workers if nodes is None else nodes),
            "machineSpecData": data or encoded(template(self.api)),
        }
        return self.start("MachineDeploymentUpgrade", "md-0-md-upgrade", spec, **options)

    def upgrade_control_planes(self, nodes, version=NEW):
        spec = {
            "controlPlane": {"kind": "KubeadmControlPlane", "namespace": NS, "name": "prod"},
            "machinesRequireUpgrade": machines(nodes),
            "controlPlaneSpecData": encoded(control_plane_spec(self.api, version)),
            "kubernetesVersion": version,
            "etcdVersion": ETCD,
        }
        return self.start("ControlPlaneUpgrade", "prod-cp-upgrade", spec)

    def upgrade_node(self, node, spec=None, **options):
        return self.start("NodeUpgrade", node, {"machine": machines([node])[0]} | (spec or {}), **options)


def _manifest(api_version, kind, name, meta, **body):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": NS, **(meta or {})}} | body


def machines(nodes):
    return [{"kind": "Machine", "namespace": NS, "name": f"m-{node}"} for node in nodes]


def ready_for_workers(lab):
    lab.set_version("cp-1", kubelet="v1.34.3", control_plane="v1.34.3")
    return lab


def conditions(node_upgrade):
    """True, or the reason why not."""
    return {each["type"]: each.get("reason", True) for each in node_upgrade["status"]["conditions"]}
