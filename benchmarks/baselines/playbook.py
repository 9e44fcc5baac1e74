"""Ansible `serial` playbooks with pipelining on and no fact gathering. They pay for no ssh connection."""

import json
import sys
from pathlib import Path

from slipway_operator.lab.handle import Lab


def roll(lab: Lab, nodes: list[str], width: int = 1, playbook: str = "command", **more: str) -> None:
    """Control planes must come first among the nodes, and go one at a time."""
    control_planes = [node for node in lab.fleet.control_plane_names if node in nodes]
    variables = more | {
        "batches": [1] * len(control_planes) + [width],
        "control_planes": control_planes,
        "machines": lab.home.machines_url,
        "releases": lab.home.release_url,
        "root": f"{lab.home.roots}/{{{{ inventory_hostname }}}}",
        "ansible_python_interpreter": sys.executable,
    }
    program, file = Path(sys.executable).with_name("ansible-playbook"), Path(__file__).parent / "playbooks" / playbook
    options = ["-i", ",".join(nodes) + ",", "-e", json.dumps(variables), f"--forks={width}"]
    env = {"ANSIBLE_PIPELINING": "true", "ANSIBLE_HOME": str(lab.home.state / "ansible"), "LC_ALL": "C.UTF-8"}
    done = lab.run(program, *options, f"{file}.yaml", env=env, timeout=1800)
    if done.exit_code:
        raise SystemExit(done.output)
