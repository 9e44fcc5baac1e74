"""Stands in for nsenter on an agent's PATH, and hands the command to the machines process.

It starts once for each command, so it imports as little as it can.
"""

import json
import socket
import sys

_ENTER_THE_HOST = ["--target", "1", "--mount", "--uts", "--ipc", "--net", "--pid", "--"]


def main(port: str, node: str, *args: str) -> int:
    options, argv = list(args[: len(_ENTER_THE_HOST)]), args[len(_ENTER_THE_HOST) :]
    if options != _ENTER_THE_HOST or not argv:
        print(f"nsenter: the lab expects {' '.join(_ENTER_THE_HOST)} PROGRAM", file=sys.stderr)
        return 1
    body = json.dumps({"node": node, "argv": argv}).encode()
    with socket.create_connection(("127.0.0.1", int(port))) as connection:
        connection.sendall(b"POST /actions/execute HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        outcome = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    sys.stdout.write(outcome["output"])
    return int(outcome["exit_code"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
