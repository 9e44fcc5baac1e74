"""Stands in for each of PROGRAMS, and hands its command line to the node's main process.

It starts once for each command, so it imports as little as it can.
"""

import json
import socket
import sys

PROGRAMS = ("systemctl", "systemd-run", "journalctl", "crictl")


def main(address: str, *argv: str) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(json.dumps(argv).encode() + b"\n")
        exit_code, output = json.loads(connection.makefile().read())
    sys.stdout.write(output)
    return int(exit_code)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
