"""Checks against files of a Gardener checkout, which SLIPWAY_TEST_GARDENER names."""

import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from slipway_operator.agent.containerd import runtimes_in, side_effects, with_runtimes
from slipway_operator.lab.admin import Rejected
from tests.gardener.test_containerd import RUNSC
from tests.support.upstream import install_crd

GARDENER = os.environ.get("SLIPWAY_TEST_GARDENER", "")
REGISTRATION = Path(__file__).parents[2] / "deploy" / "gardener"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not GARDENER, reason="needs SLIPWAY_TEST_GARDENER")]


def source(path):
    return (Path(GARDENER) / path).read_text()


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_configs_of_gardeners_nodes_gain_the_handler_and_keep_every_line(version):
    text = source(f"pkg/nodeagent/controller/operatingsystemconfig/testfiles/containerd-config.toml-v{version}")
    edited = with_runtimes(text, {"runsc": RUNSC})
    assert edited.startswith(text.rstrip("\n"))
    assert runtimes_in(tomllib.loads(edited))["runsc"] == RUNSC
    assert side_effects(tomllib.loads(text), tomllib.loads(edited), "runsc") == []


def test_the_extension_fits_gardener_operators_crd(second_lab):
    lab = second_lab(control_planes=0, workers=0)
    install_crd(lab, yaml.safe_load(source("example/operator/10-crd-operator.gardener.cloud_extensions.yaml")))
    extension = yaml.safe_load((REGISTRATION / "extension.yaml").read_text())
    path = "/apis/operator.gardener.cloud/v1alpha1/extensions?dryRun=All&fieldValidation=Strict"
    assert lab.request("POST", path, extension)["spec"] == extension["spec"]
    with pytest.raises(Rejected, match="unknown field"):
        lab.request("POST", path, extension | {"spec": {"resource": []}})


def test_the_controller_registration_fits_the_api_servers_openapi():
    """These kinds have no CRD. Their schema exists only as generated Go."""
    generated = source("pkg/apiserver/openapi/openapi_generated.go")

    def check(value, version, name):
        body = re.search(rf"^func schema_pkg_apis_core_{version}_{name}\(.*?^}}", generated, re.M | re.S)[0]
        fields = dict(re.findall(r'^\t{5}"(\w+)": {(.*?)^\t{5}}', body, re.M | re.S))
        required = re.findall(r"\w+", "".join(re.findall(r"^\t{4}Required: \[\]string{(.*)}", body, re.M)))
        assert set(required) <= value.keys() <= fields.keys(), name
        for key, part in value.items():
            assert isinstance(part, list) == ('Type: []string{"array"}' in re.sub(" +", " ", fields[key])), key
            nested = re.search(rf"ref\((?:core)?{version}\.(\w+){{}}", fields[key])
            if nested and key != "values":
                for item in part if isinstance(part, list) else [part]:
                    yield from check(item, version, nested[1])
        yield name

    documents = yaml.safe_load_all((REGISTRATION / "controller-registration.yaml").read_text())
    checked = {name for each in documents for name in check(each, each["apiVersion"].partition("/")[2], each["kind"])}
    assert {"OCIRepository", "ControllerResource", "DeploymentRef"} <= checked
