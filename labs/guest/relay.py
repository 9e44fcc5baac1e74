"""Join standard input and output to a loopback port. qemu runs this for each connection that a guest forwards."""

import os
import select
import socket
import sys


def relay(port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as server, open(1, "wb", closefd=False) as guest:
        while True:
            readable, _, _ = select.select([0, server.fileno()], [], [])
            for source in readable:
                if not (data := os.read(source, 1 << 16)):
                    return
                if source == 0:
                    server.sendall(data)
                else:
                    guest.write(data)
                    guest.flush()


if __name__ == "__main__":
    relay(int(sys.argv[1]))
