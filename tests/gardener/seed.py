"""A seed and its Shoot, arranged as Gardener would."""

from pathlib import Path

import yaml

from slipway_operator.activities.gardener.contract import OPERATION
from slipway_operator.core.objects import annotations_of, dig
from slipway_operator.core.status import summary_of
from slipway_operator.lab.machines.binaries import binary
from tests.support import UPSTREAM, apply_upstream_crds, wait_until

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "gardener" / "gvisor.yaml"
NAMESPACE = "shoot--dev--shop"
NAME = "gvisor-sandboxed"


def runtime(name=NAME, *, pool="sandboxed", operation="reconcile", finalizers=(), **spec):
    manifest = list(yaml.safe_load_all(EXAMPLE.read_text()))[-1]
    annotations = {OPERATION: operation} if operation else {}
    manifest["metadata"] |= {"name": name, "annotations": annotations, "finalizers": list(finalizers)}
    selector = {"matchLabels": {"worker.gardener.cloud/pool": pool}}
    manifest["spec"] |= {"workerPool": {"name": pool, "selector": selector}, **spec}
    return manifest


def join_pool(shoot, node, pool="sandboxed"):
    labels = {"worker.gardener.cloud/pool": pool, "worker.gardener.cloud/cri-name": "containerd"}
    shoot.patch("Node", node, {"metadata": {"labels": labels}})


def leave_as_upstream_does(root, flags, folder="var/bin/containerruntimes"):
    """A node after upstream's installer has run, with a gVisor that is newer than the lab's."""
    config = root / "etc/containerd/config.toml"
    table = '[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runsc'
    options = 'TypeUrl = "io.containerd.runsc.v1.options"\nConfigPath = "/etc/containerd/runsc.toml"'
    config.write_text(
        f'{config.read_text()}{table}]\nruntime_type = "io.containerd.runsc.v1"\n{table}.options]\n{options}\n'
    )
    config.with_name("runsc.toml").write_text(f"[runsc_config]\n  {flags}\n")
    (root / folder).mkdir(parents=True)
    for name in ("runsc", "containerd-shim-runsc-v1"):
        (root / folder / name).write_bytes(binary(name, "v0.9.0"))
        (root / folder / name).chmod(0o755)


def files_of(root):
    """Everything of gVisor's and containerd's on a node. A file that is written again gets another inode."""
    found = [*root.glob("etc/containerd/*"), *root.glob("**/runsc"), *root.glob("**/containerd-shim-runsc-v1")]
    return {str(file.relative_to(root)): (file.stat().st_ino, file.read_bytes()) for file in found}


class Seed:
    def __init__(self, lab, *, upstream_crds=False):
        """With `upstream_crds`, Gardener's own replace Slipway's if they are at hand."""
        self.lab = lab
        if upstream_crds and UPSTREAM.is_dir():
            apply_upstream_crds(lab, "gardener")
        for manifest in list(yaml.safe_load_all(EXAMPLE.read_text()))[:2]:
            lab.apply(manifest)

    def trust(self, shoot, server=None):
        kubeconfig = shoot.kubeconfig.read_text().replace(shoot.home.api_url(), server or shoot.home.api_url())
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "gardener"}}
        self.lab.apply(secret | {"stringData": {"kubeconfig": kubeconfig}}, NAMESPACE)

    def create(self, manifest):
        path = f"/apis/extensions.gardener.cloud/v1alpha1/namespaces/{NAMESPACE}/containerruntimes"
        return self.lab.request("POST", path, manifest)

    def get(self, name=NAME):
        return self.lab.find("ContainerRuntime", name, NAMESPACE)

    def patch(self, name, patch, **options):
        return self.lab.patch("ContainerRuntime", name, patch, NAMESPACE, **options)

    def ask(self, operation, name=NAME, **spec):
        self.patch(name, {"metadata": {"annotations": {OPERATION: operation}}, "spec": spec})

    def delete(self, name=NAME):
        self.lab.delete("ContainerRuntime", name, NAMESPACE)

    def set_shoot(self, shoot):
        self.lab.patch("clusters.extensions.gardener.cloud", NAMESPACE, {"spec": {"shoot": shoot}})

    def summary(self, name=NAME):
        return summary_of(self.get(name))

    def last(self, name=NAME):
        last = dig(self.get(name), "status", "lastOperation", default={})
        return last.get("type"), last.get("state")

    def error(self, containing, name=NAME):
        """Waits for an error with these words, and returns lastError."""
        wait_until(lambda: containing in self.get(name)["status"]["lastError"]["description"], containing)
        return self.get(name)["status"]["lastError"]

    def succeeded(self, type_, name=NAME):
        """Waits for what Gardener waits for, and for the summary."""

        def done():
            obj = self.get(name)
            last = obj["status"]["lastOperation"]
            generation = obj["metadata"]["generation"]
            ready = (last["type"], last["state"], obj["status"]["observedGeneration"]) == (
                type_,
                "Succeeded",
                generation,
            )
            return ready and OPERATION not in annotations_of(obj) and summary_of(obj).phase == "Succeeded" and obj

        return wait_until(done, f"{name}: {type_} Succeeded")

    def events(self, name=NAME):
        events = self.lab.list("Event", NAMESPACE, fields=f"involvedObject.name={name}")
        return {(event["source"]["component"], event["reason"], event["type"]) for event in events}
