"""Runs a server in a network namespace of its own, with doors that let in only the account that started it.

Temporal's development server asks nobody who they are, and opens more ports than can be configured. In the namespace
none of them can be reached. A door is a loopback socket outside it, from which a thread relays to the same port inside.

This file is a script, and imports only the standard library. Its arguments are the descriptors of the gRPC door and of
the UI's, and then a Python script to run inside, with that one's arguments. With none, it exits 0 if it would work.
"""

import ctypes
import fcntl
import io
import os
import re
import runpy
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_LOOPBACK = "127.0.0.1"
_NEW_USER = 0x10000000
_NEW_NETWORK = 0x40000000
_SET_INTERFACE_FLAGS = 0x8914
_UP = 1
_ESTABLISHED = "01"
_CHUNK = 1 << 16
_OWN_HOST = re.compile(rb"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nOnly the account that runs slipway may open this.\n"


class _Door:
    """Make it before entering the namespace, so that it keeps the view of sockets and accounts from outside."""

    def __init__(self, listener: socket.socket, *, for_browsers: bool) -> None:
        listener.set_inheritable(False)
        self._listener = listener
        self._address = listener.getsockname()
        self._for_browsers = for_browsers
        self._owner = str(os.geteuid())
        self._sockets = io.FileIO("/proc/net/tcp")

    def is_owner(self, peer: tuple[str, int]) -> bool:
        """A socket that has been closed is listed as root's, so only one that is still connected counts."""
        ends = [
            f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:{port:04X}"
            for ip, port in (peer, self._address)
        ]
        self._sockets.seek(0)
        rows = (line.split() for line in self._sockets.readall().decode().splitlines() if ends[0] in line)
        return any(row[1:4] == [*ends, _ESTABLISHED] and row[7] == self._owner for row in rows)

    def serve(self) -> None:
        """It opens when the server does, so a client is refused until then, as it would be without a door."""
        while True:
            with suppress(OSError), socket.create_connection(self._address):
                break
            time.sleep(0.02)
        self._listener.listen()
        while True:
            with suppress(OSError):
                outside, peer = self._listener.accept()
                threading.Thread(target=self._relay, args=(outside, self.is_owner(peer)), daemon=True).start()

    def _relay(self, outside: socket.socket, is_owner: bool) -> None:
        with suppress(OSError), outside:
            head = _read_head(outside) if self._for_browsers else b""
            if not is_owner or (self._for_browsers and not is_from_own_page(head)):
                outside.sendall(_REFUSAL)
                return
            with socket.create_connection(self._address) as inside:
                # A browser shares connections between pages, so each carries only the request that was checked.
                inside.sendall(head.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
                requests = threading.Thread(target=_copy, args=(outside, inside), daemon=True)
                requests.start()
                _copy(inside, outside)
                requests.join()


def is_from_own_page(head: bytes) -> bool:
    """The owner's browser also runs other people's pages, from other ports or under names that lead to loopback."""
    lines = head.partition(b"\r\n\r\n")[0].lower().split(b"\r\n")[1:]
    headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    host = headers.get(b"host", b"")
    is_link = (headers.get(b"sec-fetch-mode"), headers.get(b"sec-fetch-dest")) == (b"navigate", b"document")
    return (
        bool(_OWN_HOST.fullmatch(host))
        and headers.get(b"origin") in (None, b"http://" + host)
        and (is_link or headers.get(b"sec-fetch-site") in (None, b"none", b"same-origin"))
    )


def _read_head(source: socket.socket) -> bytes:
    """It may go on into the body. It is empty if the head does not end."""
    source.settimeout(30)
    head = b""
    while b"\r\n\r\n" not in head:
        if len(head) > _CHUNK or not (more := source.recv(_CHUNK)):
            return b""
        head += more
    source.settimeout(None)
    return head


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_CHUNK):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _enter() -> None:
    """Root needs no user namespace, and in one would lose its rights over other accounts' files."""
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    uid, gid = os.geteuid(), os.getegid()
    if unshare(_NEW_NETWORK):
        if unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _would_work() -> bool:
    with suppress(OSError), socket.create_server((_LOOPBACK, 0)) as listener:
        door = _Door(listener, for_browsers=False)
        with socket.create_connection(listener.getsockname()) as own:
            _enter()
            return door.is_owner(own.getsockname())
    return False


def _main(arguments: list[str]) -> None:
    if not arguments:
        sys.exit(not (sys.platform == "linux" and _would_work()))
    grpc, ui = (socket.socket(fileno=int(each)) for each in arguments[:2])
    doors = _Door(grpc, for_browsers=False), _Door(ui, for_browsers=True)
    _enter()
    for door in doors:
        threading.Thread(target=door.serve, daemon=True).start()
    sys.argv = arguments[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
