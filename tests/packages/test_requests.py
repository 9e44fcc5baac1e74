"""What people may ask for."""

import pytest

from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import parse
from slipway_operator.core.packages import CheckPackages, named_in


def wanted(value):
    return parse(CheckPackages, {"wanted": value}).wanted


def test_a_request_has_one_spelling():
    words = ["NetworkManager", "containerd.io=2.1.4-1~debian.12~bookworm", "libstdc++", "security", "vim=2:9.0+b1"]
    assert wanted(" , ".join([*reversed(words), "security", ""])) == wanted(words) == words
    assert named_in(words[2:]) == {"libstdc++": "", "vim": "2:9.0+b1"}


@pytest.mark.parametrize(
    "word",
    [
        "-y",
        "curl-",
        "curl+",
        "linux-*",
        "?obsolete",
        "~i",
        "@core",
        "./a",
        "a.deb",
        "a.rpm",
        "curl/sid",
        "a b",
        "é",
        "",
        "curl=",
        "curl=1.*",
        "curl=1-",
        "curl=1+",
        "curl==1",
        "curl>=1",
        "curl=1\n",
        "ALL",
        "all=1",
    ],
)
def test_nothing_passes_that_a_package_manager_would_read_as_more_than_a_name(word):
    with pytest.raises(BadInput, match=r"^wanted: "):
        wanted([word])


@pytest.mark.parametrize("word", ["kubelet", "kubeadm=1.34.3-1.1", "cri-tools", "kubernetes-cni", "kubernetes1.34"])
def test_kubernetes_is_refused_with_the_fix(word):
    with pytest.raises(BadInput, match="slipway upgrade"):
        wanted(["all", word])


def test_two_versions_of_one_package_are_refused():
    with pytest.raises(BadInput, match="curl is named twice"):
        wanted("curl=1,curl=2")
