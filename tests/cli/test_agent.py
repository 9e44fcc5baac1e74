"""`slipway agent` outside a pod, where it connects with a kubeconfig."""

from slipway_operator.core.node_task import NodeTaskSpec, new_task, task_status
from slipway_operator.lab.settings import NAMESPACE
from tests.support import wait_until


def test_with_a_kubeconfig_it_runs_its_nodes_tasks_until_it_is_told_to_stop(make_lab, cli, background):
    lab = make_lab(workers=1, worker=False, agents="none")
    task = lab.apply(new_task(NodeTaskSpec(node_name="worker-1", action="rehearse", step="one"), "owner", NAMESPACE))
    root = f"--host-root={lab.root('worker-1')}"
    agent = background(lab, "agent", "--node=worker-1", "--owner=owner", root, f"--kubeconfig={lab.kubeconfig}")
    wait_until(lambda: task_status(lab.get("NodeTask", task["metadata"]["name"], NAMESPACE)).phase == "Succeeded")
    agent.process.terminate()
    assert agent.exit_code() == 0, agent.output
