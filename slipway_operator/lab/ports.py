"""Loopback ports for labs that run side by side."""

import fcntl
import random
import socket

from slipway_operator.lab.errors import LabError
from slipway_operator.lab.install import cache_dir

# Below the ephemeral range, so that no outgoing connection takes a port while its server restarts.
PORTS = range(10_000, 32_000)


def free_port() -> int:
    """The next in a round that all of the user's labs share: a port is unbound while its server starts or restarts."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    with (cache_dir() / "last-port").open("a+") as last:
        fcntl.flock(last, fcntl.LOCK_EX)
        last.seek(0)
        recorded = last.read()
        start = int(recorded) + 1 if recorded.isdecimal() else random.SystemRandom().choice(PORTS)
        for number in range(start, start + len(PORTS)):
            port = PORTS[(number - PORTS.start) % len(PORTS)]
            if _is_unbound(port):
                last.truncate(0)
                last.write(str(port))
                return port
    raise LabError(f"No port from {PORTS[0]} to {PORTS[-1]} can be bound on 127.0.0.1.")


def _is_unbound(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True
