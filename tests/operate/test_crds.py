"""What `slipway crds --install` may change, and what it finds after an install that was cut off."""

from contextlib import suppress

import pytest

from slipway_operator.core.kinds import CRD
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker.install import install_crd

NAME = "widgets.example.org"


def widgets(*short_names):
    """The API server adds defaults to this, so what it stores is not what was sent."""
    schema = {"openAPIV3Schema": {"type": "object"}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": NAME},
        "spec": {
            "group": "example.org",
            "scope": "Cluster",
            "names": {"kind": "Widget", "plural": "widgets", "shortNames": list(short_names)},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class CutOff(Kube):
    """A real client whose process dies when the reply to its last request arrives."""

    requests_left = 0

    async def request(self, *args, **options):
        self.requests_left -= 1
        answer = await super().request(*args, **options)
        if self.requests_left <= 0:
            raise KubeError(0, "cut off")
        return answer


@pytest.fixture
def lab(make_lab):
    lab = make_lab(worker=False)
    yield lab
    lab.kubectl("delete", "crd", NAME, "--ignore-not-found")


@pytest.fixture
async def kube(lab):
    async with Kube(from_environment(str(lab.kubeconfig))) as kube:
        yield kube


async def test_an_install_that_is_cut_off_at_any_request_is_taken_up_again(lab, kube):
    for requests in (2, 3, 4):
        for release in (widgets(f"first{requests}"), widgets(f"second{requests}")):
            async with CutOff(from_environment(str(lab.kubeconfig))) as dying:
                dying.requests_left = requests
                with suppress(KubeError):
                    await install_crd(dying, release)
            assert await install_crd(kube, release) in ("created", "updated", "unchanged")
            assert (await kube.get(CRD, NAME))["spec"]["names"]["shortNames"] == release["spec"]["names"]["shortNames"]
        lab.kubectl("delete", "crd", NAME)


async def test_a_crd_is_upgraded_until_someone_else_changes_it(kube):
    outcomes = [await install_crd(kube, widgets(name)) for name in ("one", "one", "two")]
    assert outcomes == ["created", "unchanged", "updated"]
    await kube.apply(CRD, widgets("theirs"), manager="someone-else")
    assert await install_crd(kube, widgets("three")) == "left alone: not installed by Slipway"
    assert (await kube.get(CRD, NAME))["spec"]["names"]["shortNames"] == ["theirs"]
