"""The agent's actions on a lab machine that has packages."""

import asyncio
import uuid

from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import Finished, Host
from slipway_operator.core.node_task import NodeTaskSpec
from tests.support import wait_until


def test_a_machine_gets_a_kernel_and_a_runtime_and_its_node_says_so(make_lab):
    lab = make_lab(worker=False, workers=1)
    lab.call("real_packages")
    lab.add_node("late")
    owner = uuid.uuid4()

    async def execute(argv):
        return Finished(**lab.call("execute", node="late", argv=list(argv)))

    def do(action, attempt=1, **arguments):
        spec = NodeTaskSpec(node_name="", action=action, arguments=arguments, step=f"{owner}-{action}", attempt=attempt)
        return asyncio.run(perform(Host(lab.root("late"), execute), spec))

    def reported(key):
        return lab.get("Node", "late")["status"]["nodeInfo"][key]

    first = lab.call("installed", node="late")
    lab.call("publish", packages={"containerd": "2.0.0-1"}, flaw="refuses-config")
    assert "invalid plugin key" in do("fetch-packages", wanted=["all"]).message

    lab.call("publish", packages={"containerd": "2.0.1-1"}, flaw="crashes", drop_old=True)
    assert do("fetch-packages", wanted=["containerd"]).result["runtime"] == "containerd://2.0.1"
    assert do("install-packages").message.endswith("containerd 1.7.24-1 was put back, and containerd is running")
    assert lab.call("installed", node="late") == first
    assert reported("containerRuntimeVersion") == "containerd://1.7.24"
    assert do("check-reboot").result == {"rebootRequired": False}

    owner = uuid.uuid4()
    lab.call("publish", packages={"containerd": "2.1.4-1", "curl": "8.0.2-1"})
    lab.call("publish", packages={"linux-image-amd64": "6.1.40-1"}, security=True)
    assert do("fetch-packages", wanted=["security", "containerd"]).message == ""
    lab.fault("fail", "late", "apt-get install --yes", output="E: disk full")
    assert do("install-packages").message == "apt could not install the packages: E: disk full"
    assert do("install-packages", 2).result["runtime"] == reported("containerRuntimeVersion") == "containerd://2.1.4"
    kernel = {"linux-image-amd64": "6.1.40-1", "linux-image-6.1.0-40-amd64": "6.1.40-1"}
    assert lab.call("installed", node="late") == first | kernel | {"containerd": "2.1.4-1"}
    assert lab.call("installed", node="worker-1") == first
    assert do("check-reboot").result == {"rebootRequired": True}
    lab.execute("late", "systemctl", "reboot")
    wait_until(lambda: reported("kernelVersion") == "6.1.0-40-amd64")
    assert do("check-reboot").result == {"rebootRequired": False}

    for word in ("--option=DPkg::Pre-Invoke::=true", "../a.deb"):
        assert lab.execute("late", "apt-get", "install", word).output.startswith("E: the lab ")
