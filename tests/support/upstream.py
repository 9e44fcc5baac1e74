"""The upstream projects' own CRDs and samples, which are kept beside the repository."""

from pathlib import Path

import pytest
import yaml

from slipway_operator.core.objects import is_true
from tests.support.waiting import wait_until

UPSTREAM = Path(__file__).resolve().parents[3] / "shared" / "upstream"


def upstream(*parts):
    """A path among the upstream files. Skips the test when they are absent."""
    if not UPSTREAM.is_dir():
        pytest.skip("needs the upstream CRDs and samples in ../shared/upstream")
    return UPSTREAM.joinpath(*parts)


def apply_upstream_crds(lab, folder):
    """Installs the CRDs of a folder such as "kubeadm", in place of Slipway's own."""
    crds = [
        document
        for file in sorted(upstream(folder, "crds").glob("*.y*ml"))
        for document in yaml.load_all(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        if document
    ]
    assert crds, f"no CRDs in {upstream(folder, 'crds')}"
    for crd in crds:
        install_crd(lab, crd)


def install_crd(lab, crd):
    """Replaces the whole CRD, where an apply would merge it with the one that is there."""
    path, name = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd["metadata"]["name"]
    if old := lab.find("CustomResourceDefinition", name):
        version = {"resourceVersion": old["metadata"]["resourceVersion"]}
        lab.request("PUT", f"{path}/{name}", crd | {"metadata": crd["metadata"] | version})
    else:
        lab.request("POST", path, crd)
    wait_until(lambda: is_true(lab.get("CustomResourceDefinition", name), "Established"))
    wait_until(lambda: lab.list(name) is not None)
