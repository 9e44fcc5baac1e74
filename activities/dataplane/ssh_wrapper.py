"""Stands in for `ssh` on a playbook's PATH, so that ssh asks the playbook's process about each host key.

It runs for every call of ssh, in a Python without site packages, so it imports little and only the standard library.
"""

import json
import os
import shlex
import socket
import subprocess
import sys

SOCKET = "socket"
SETUP = "setup.json"
ASK = "ask"
REFUSED = "refused"
_SOURCES = ("userknownhostsfile", "globalknownhostsfile", "knownhostscommand")
_STRICT = ["-oStrictHostKeyChecking=yes"]


def settings_of(ssh: str, args: list[str]) -> dict[str, str]:
    """What ssh would go by, from its arguments and its configuration files. It connects to nothing."""
    said = subprocess.run([ssh, "-G", *args], stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    return {key: value for key, _, value in (line.partition(" ") for line in said.splitlines())}


def known_name(host: str, port: object) -> str:
    """A host's name in a known_hosts file."""
    return host.lower() if str(port) == "22" else f"[{host.lower()}]:{port}"


def _is_listed(name: str, files: list[str]) -> bool:
    commands = (["ssh-keygen", "-F", name, "-f", file] for file in files if os.path.isfile(file))
    return any(subprocess.run(each, stdin=subprocess.DEVNULL, capture_output=True).stdout for each in commands)


def _options(folder: str, given: dict[str, str], defaults: dict[str, str], strict: bool) -> list[str]:
    """Whoever has chosen how keys are checked keeps that choice. Nobody could answer a prompt, so none is shown."""
    checking = given.get("stricthostkeychecking")
    if checking not in ("ask", "accept-new"):
        return []
    name = given.get("hostkeyalias") or known_name(given["hostname"], given["port"])
    has_own = any(given.get(key, "none") not in (defaults.get(key), "none", os.devnull) for key in _SOURCES)
    if strict or has_own or _is_listed(name, " ".join(given.get(key, "") for key in _SOURCES).split()):
        return _STRICT if checking == "ask" else []
    command = shlex.join([os.path.join(folder, ASK), name.replace("%", "%%"), "%I", "%t", "%K"])
    return [*_STRICT, f"-oKnownHostsCommand={command}", "-oUpdateHostKeys=no", "-oCheckHostIP=no"]


def _ssh(folder: str, args: list[str]) -> None:
    with open(os.path.join(folder, SETUP)) as file:
        setup = json.load(file)
    options = _options(folder, settings_of(setup["ssh"], args), setup["defaults"], setup["strict"])
    # ssh reaches a jump host by running its own name, which without a folder leads here again.
    os.execv(setup["ssh"], ["ssh", *options, *args])


def _ask(folder: str, args: list[str]) -> None:
    """ssh ends the connection, before it has logged in, if this fails."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.path.join(folder, SOCKET))
        connection.sendall(json.dumps(args).encode() + b"\n")
        answer = json.loads(connection.makefile().readline())
    if answer == REFUSED:
        sys.exit("Slipway refused the host's key.")
    print(f"* {answer}" if answer else "")


if __name__ == "__main__":
    (_ask if sys.argv[2] == ASK else _ssh)(sys.argv[1], sys.argv[3:])
