"""A whole maintenance: what it changes, how long each part takes a node, and how each contender asks for it."""

from benchmarks.baselines import playbook
from benchmarks.harness import await_success, start_operation
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.objects import name_of
from slipway_operator.lab.handle import Lab

FIRST, MINORS = "v1.30.14", ("v1.31.14", "v1.32.11", "v1.33.7")
"""They stop short of etcd 3.6, before which Slipway would patch etcd and the others would not."""
RUNTIME, KERNEL = "containerd", "linux-image-amd64"
REPORTED = {
    "kubeletVersion": MINORS[-1],
    "containerRuntimeVersion": "containerd://2.1.4",
    "kernelVersion": "6.1.0-40-amd64",
}
IN_THE_DRAIN = {"packages": f"{RUNTIME},{KERNEL}", "reboot": "if-required"}
NAME = "up"

# Seconds, each a fifteenth of what a real node takes. They describe nodes, so no result is a reason to change one.
PACE = 1.0
KUBELET, REBOOT, STATIC_PODS = PACE, 7.25 * PACE, 3 * PACE
"""The lab's own: from a restart, and from a reboot, to the Node's report of it; and from that to a control plane."""
APPLY, FOLLOW, INSTALL_RUNTIME, INSTALL_KERNEL = 8.0, 6.0, 1.0, 4.0
INSTALL = r"\S+ apt-get (?!.*--simulate)(.* )?install "
_DURATIONS = {
    r"\S+ kubeadm upgrade apply": APPLY,
    r"cp-\S+ kubeadm upgrade node(?! phase)": FOLLOW,
    r"\S+ apt-get (.* )?update$": 0.5,
    f"{INSTALL}.*{RUNTIME}": INSTALL_RUNTIME,
    f"{INSTALL}.*{KERNEL}": INSTALL_KERNEL,
    r"\S+ systemctl restart containerd": 0.2,
}
VISIT = INSTALL_RUNTIME + INSTALL_KERNEL + REBOOT
"""The least time for which a node is empty. The reboot can start the new runtime and the new kubelet too."""


def publish(lab: Lab) -> None:
    lab.call("real_packages")
    lab.call("publish", packages={RUNTIME: "2.1.4-1", KERNEL: "6.1.40-1"})


def slow_down(lab: Lab) -> None:
    lab.call("set_durations", seconds=_DURATIONS)


def start_upgrade(lab: Lab, width: int, **options: str) -> None:
    spec = {"upgrade": {"kubernetesVersion": MINORS[-1]}}
    start_operation(lab, NAME, spec, drain_once="true", max_unavailable=width, **options)


def in_one_visit(lab: Lab, width: int) -> None:
    start_upgrade(lab, width, **IN_THE_DRAIN)
    await_success(lab, NAME)


def in_two_rollouts(lab: Lab, width: int) -> None:
    """The best that 0.2.0 can do. The reboot starts the new runtime."""
    start_upgrade(lab, width)
    await_success(lab, NAME)
    steps = [
        {"name": "update", "command": ["apt-get", "update"]},
        {"name": "install", "command": ["apt-get", "install", "--yes", RUNTIME, KERNEL]},
    ]
    spec = {"steps": steps, "reboot": "Always", "policy": {"maxUnavailable": width}}
    rollout = lab.apply(NODE_ROLLOUT.new("packages") | {"spec": spec})
    await_success(lab, name_of(rollout), kind=NODE_ROLLOUT.name)


def in_five_plays(lab: Lab, width: int) -> None:
    nodes = [*lab.fleet.control_plane_names, *lab.fleet.worker_names]
    for version in MINORS:
        playbook.roll(lab, nodes, width, "minor", version=version)
    playbook.roll(lab, nodes, width, "runtime", package=RUNTIME, reported=REPORTED["containerRuntimeVersion"])
    playbook.roll(lab, nodes, width, "kernel", package=KERNEL, reported=REPORTED["kernelVersion"])
