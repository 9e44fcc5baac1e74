"""An Ansible `serial` playbook with pipelining on and no fact gathering. It pays for no ssh connection."""

import sys
from pathlib import Path

from slipway_operator.lab.handle import Lab


def roll(lab: Lab, nodes: list[str], width: int = 1) -> None:
    program, playbook = Path(sys.executable).with_name("ansible-playbook"), Path(__file__).with_suffix(".yaml")
    variables = [f"-emachines={lab.home.machines_url}", f"-eansible_python_interpreter={sys.executable}"]
    variables += [f"-ewidth={width}", f"--forks={width}"]
    env = {"ANSIBLE_PIPELINING": "true", "ANSIBLE_HOME": str(lab.home.state / "ansible"), "LC_ALL": "C.UTF-8"}
    done = lab.run(program, "-i", ",".join(nodes) + ",", *variables, playbook, env=env, timeout=1800)
    if done.exit_code:
        raise SystemExit(done.output)
