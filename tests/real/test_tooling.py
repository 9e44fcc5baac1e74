"""The parts of `./run real` that need no root."""

import pytest

from labs.real import launch
from labs.real.events import Event, most_down_at_once
from slipway_operator.core.errors import BadInput
from slipway_operator.lab.errors import LabError


def restart(container, stopping, ready):
    return [
        Event(time=stopping, what="container stopping", subject=container),
        Event(time=ready, what="container ready", subject=container),
    ]


@pytest.mark.parametrize(
    ("second_node", "most"),
    [(restart("etcd", 7, 8), 1), (restart("etcd", 5, 8), 2), (restart("kube-scheduler", 5, 8), 1)],
)
def test_a_control_plane_is_down_until_its_last_container_is_ready(second_node, most):
    first_node = restart("etcd", 1, 4) + restart("kube-apiserver", 2, 6)
    assert most_down_at_once([first_node, second_node], ("etcd", "kube-apiserver")) == most


def test_an_unknown_release_and_a_user_without_root_are_told_why(monkeypatch):
    with pytest.raises(BadInput, match=r"--from: .*v1\.30\.0.*v1\.31\.4"):
        launch.prepare("v1.30.0", 3, 2)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    with pytest.raises(LabError, match=r"needs (root|Linux)"):
        launch.prepare("v1.31.4", 3, 2)
