"""The built-in Temporal is its owner's alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3

from slipway_operator.lab.install import install
from slipway_operator.worker import built_in_temporal, enclosure
from slipway_operator.worker.enclosure import is_from_own_page

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
# Another account may be unable to run this Python, which can be under root's home.
ASK = r"""
exec 3<>"/dev/tcp/127.0.0.1/$0" || exit
printf 'GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n' >&3
head -c 12 <&3 | tr -c '[:print:]' .
"""


def family(pid):
    children = [each for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]
    return [pid, *(each for child in children for each in family(child))]


def ports_of(pids, seen_by):
    """Those on which the processes listen, in the network namespace of the process `seen_by`."""
    sockets = {os.path.realpath(fd).rpartition("[")[2][:-1] for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [file.read_text() for file in Path(f"/proc/{seen_by}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A" and row[9] in sockets}


def answer(port, *account):
    return subprocess.run([*account, "bash", "-c", ASK, str(port)], capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
async def server(tmp_path):
    if not built_in_temporal.can_be_private():
        pytest.skip("this system allows no network namespace")
    tmp_path.chmod(0o755)
    with (tmp_path / "lock").open("w") as lock:
        program = install([built_in_temporal.PACKAGE]) / "temporal"
        async with built_in_temporal.running(program, tmp_path, lock.fileno(), "test") as server:
            yield server


@pytest.mark.e2e
def test_only_its_owner_gets_through_any_port_or_to_any_file(server, tmp_path):
    patience = urllib3.Retry(total=12, backoff_factor=0.1, status_forcelist=[503])
    url = f"{server.ui}/api/v1/namespaces/default"
    assert urllib3.request("GET", url, retries=patience).json()["namespaceInfo"]["name"] == "default"
    assert urllib3.request("GET", url, headers={"Origin": "http://127.0.0.1:1"}).status == 403
    assert not any(each.stat().st_mode & 0o077 for each in (tmp_path, *tmp_path.glob("*.db*")))
    pids = family(server.process.pid)
    doors = ports_of(pids, "self")
    assert len(doors) == 2 < len(ports_of(pids, server.process.pid))

    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to act as a second account")
    assert answer(urllib3.util.parse_url(server.ui).port) == "HTTP/1.1 200"
    assert [answer(port, *AS_NOBODY) for port in doors] == ["HTTP/1.1 403"] * 2


def test_an_account_without_privileges_gets_a_namespace_too():
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to act as a second account")
    # It keeps one right, to read the files of this Python.
    reader = [*AS_NOBODY, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    if subprocess.run([*reader, "unshare", "--map-root-user", "--net", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no user namespace")
    assert subprocess.run([*reader, sys.executable, "-I", "-S", enclosure.__file__]).returncode == 0


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ("Host: 127.0.0.1:80", True),
        ("Host: localhost:9|Origin: http://localhost:9|Sec-Fetch-Site: same-origin", True),
        ("Host: localhost:9|Sec-Fetch-Site: cross-site|Sec-Fetch-Mode: navigate|Sec-Fetch-Dest: document", True),
        ("Host: localhost:9|Sec-Fetch-Site: same-site|Sec-Fetch-Mode: navigate|Sec-Fetch-Dest: iframe", False),
        ("Host: localhost:9|Sec-Fetch-Site: same-site|Sec-Fetch-Mode: no-cors", False),
        ("Host: localhost:9|Origin: http://localhost:10", False),
        ("Host: localhost.example.com:9", False),
        ("Accept: */*", False),
    ],
)
def test_a_page_from_elsewhere_cannot_use_the_owners_browser(headers, allowed):
    assert is_from_own_page("\r\n".join(["GET / HTTP/1.1", *headers.split("|"), "", ""]).encode()) == allowed
