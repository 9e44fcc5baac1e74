import pytest

from slipway_operator.core.agent_pods import AgentSettings, agent_daemon_set
from slipway_operator.core.node_task import NodeTaskSpec, new_task, task_status
from slipway_operator.core.nodes import set_agent
from slipway_operator.lab.settings import AGENT_IMAGE, NAMESPACE
from tests.support import stays, wait_until


def start_agent(lab):
    lab.apply(agent_daemon_set("agents", "owner", AgentSettings(namespace=NAMESPACE, image=AGENT_IMAGE)))
    lab.patch("Node", "worker-1", set_agent("owner", True))


def ask(lab, step):
    """Returns a check for an answer. Any agent that runs will answer, by refusing the action."""
    task = lab.apply(new_task(NodeTaskSpec(node_name="worker-1", action="unheard-of", step=step), "owner", NAMESPACE))
    return lambda: task_status(lab.get("NodeTask", task["metadata"]["name"], NAMESPACE)).ended


@pytest.mark.parametrize("agents", ["processes", "shared"])
def test_an_agent_lives_as_long_as_its_pod(make_lab, agents):
    lab = make_lab(worker=False, agents=agents)
    start_agent(lab)
    wait_until(ask(lab, "first"))
    nodes = wait_until(
        lambda: [entry["user"]["extra"]["authentication.kubernetes.io/node-name"] for entry in lab.audit()]
    )
    assert nodes[0] == ["worker-1"]

    assert lab.kill_agents() == 1
    wait_until(ask(lab, "after-the-kill"))

    lab.delete("DaemonSet", "agents", NAMESPACE)
    wait_until(lambda: not lab.list("Pod", NAMESPACE) and not lab.processes.running("agent-"))
    assert lab.kill_agents() == 0


def test_an_agent_stays_down_until_the_fault_is_cleared(make_lab):
    lab = make_lab(worker=False)
    lab.fault("agent-down", "worker-1")
    start_agent(lab)
    answered = ask(lab, "first")
    wait_until(lambda: lab.faults()[0]["struck"])
    stays(lambda: not answered(), seconds=0.5)
    lab.clear_faults()
    wait_until(answered)


def test_the_nsenter_of_an_agent_process_leads_to_its_simulated_machine(make_lab):
    lab = make_lab(worker=False, agents="processes")
    start_agent(lab)
    wait_until(lambda: lab.processes.running("agent-"))
    shim = lab.home.state / "shims/worker-1/nsenter"
    enter = (shim, "--target", "1", "--mount", "--uts", "--ipc", "--net", "--pid", "--")
    assert lab.run(*enter, "/usr/bin/kubelet", "--version").stdout == "Kubernetes v1.33.5\n"
    assert lab.run(*enter, "/usr/bin/absent").exit_code == 127
    assert {run.node for run in lab.ledger(probes=True)} == {"worker-1"}
