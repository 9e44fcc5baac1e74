import socket
import subprocess
import sys

import pytest

from slipway_operator.lab.ports import PORTS, free_port
from slipway_operator.lab.processes import environment


@pytest.fixture(autouse=True)
def last_port(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIPWAY_CACHE_DIR", str(tmp_path))
    return tmp_path / "last-port"


def test_labs_that_start_together_get_no_port_in_common():
    argv = [
        sys.executable,
        "-c",
        "from slipway_operator.lab.ports import free_port; print(*(free_port() for _ in range(500)))",
    ]
    askers = [subprocess.Popen(argv, env=environment(), stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert len({port for asker in askers for port in asker.communicate()[0].split()}) == 1000


def test_the_round_wraps_and_passes_over_a_port_in_use(last_port):
    last_port.write_text(str(PORTS[-1]))
    first = free_port()
    assert first in PORTS[:1000]
    last_port.write_text(str(PORTS[-1]))
    with socket.create_server(("127.0.0.1", first)):
        assert free_port() in range(first + 1, PORTS[1000])
