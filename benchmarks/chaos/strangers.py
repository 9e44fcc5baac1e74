"""What someone without rights tries on the Temporal servers that the round has started, and on no other."""

import os
import socket
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random

from benchmarks.chaos.mishaps import TIME_TO_ERR
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.seams import await_the_gate
from benchmarks.chaos.terminal import FORKS
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.payloads import NodeJob
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import OWNER_UID
from slipway_operator.core.plan import StepOutline
from slipway_operator.core.progress import NodeState
from slipway_operator.core.steps import Drain
from slipway_operator.workflows.base import GENERATION, GENERATION_MEMO

_NOBODY = 65534
_LISTENING = "0A"
_REQUESTS = {
    "HTTP": b"GET /api/v1/namespaces/default/workflows HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n",
    "gRPC": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0",
}


def send_unsigned_work(current: Round, chance: Random) -> bool:
    """A node's own workflow, just as a worker would start it, for a rollout that nobody has approved."""
    resource = await_the_gate(current, chance, "reboot")
    node = min(act.node for act in current.person.notes if act.what == "expects" and act.owner == resource.uid)
    owner = Ref.to(NODE_ROLLOUT, resource.obj)
    steps = [StepOutline(type=Drain().type, title="drain")]
    job = NodeJob(owner=owner, stage=0, wave=0, node_state=NodeState(node=node), steps=steps)
    current.note("sent unsigned work", about=resource)
    started = current.lab.run(
        *("temporal", "workflow", "start", "--type=MaintainNode", "--task-queue=slipway"),
        *(
            f"--workflow-id=unsigned-{owner.uid}",
            f"--memo={GENERATION_MEMO}={GENERATION}",
            "--input",
            job.model_dump_json(),
        ),
    )
    signal = ("temporal", "workflow", "signal", f"--workflow-id={owner.workflow_id}", "--name=changed", "--input=1")
    if chance.random() < 0.5:
        current.lab.run(*signal)

    def look_and_approve() -> None:
        """The node may have to wait for its lock, but its record is made at once."""
        if current.lab.list("RolloutRecord", labels=f"{OWNER_UID}={owner.uid}"):
            current.note("saw a record", node, resource)
        resource.approves_from = 0

    current.later(2 * TIME_TO_ERR, look_and_approve)
    return not started.exit_code


def try_as_another_account(current: Round, _: Random) -> bool:
    """It counts only if the same requests get in for the account that runs the command."""

    def ports() -> list[int]:
        return [port for each in current.person.commands if each.is_running for port in _ports_of(each.pid)]

    if not current.until("the built-in Temporal", lambda: _admitted(ports())):
        return False
    with ProcessPoolExecutor(1, FORKS, initializer=os.setuid, initargs=(_NOBODY,)) as stranger:
        for way in stranger.submit(_admitted, ports()).result():
            current.note("got in as another account", detail=way)
    return bool(_admitted(ports()))


def _admitted(ports: list[int]) -> list[str]:
    """A gRPC server greets whoever it lets in with a frame of settings."""
    ways = []
    for port in ports:
        for way, request in _REQUESTS.items():
            with suppress(OSError), socket.socket() as connection:
                connection.settimeout(2)
                connection.connect(("127.0.0.1", port))
                connection.sendall(request)
                reply = connection.recv(64)
                if reply.startswith(b"HTTP/1.1 200") or reply[3:4] == b"\4":
                    ways.append(f"{way} on port {port}")
    return ways


def _ports_of(pid: int) -> list[int]:
    """Those on which it and its descendants listen in this network namespace."""
    family = [pid]
    files = set()
    for member in family:
        with suppress(OSError):
            for task in Path(f"/proc/{member}/task").iterdir():
                family += map(int, (task / "children").read_text().split())
            for descriptor in Path(f"/proc/{member}/fd").iterdir():
                with suppress(OSError):
                    files.add(os.readlink(descriptor))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == _LISTENING and f"socket:[{row[9]}]" in files]
