"""What a playbook's ssh gets from the playbook's process: its private keys, and a verdict on each host's key."""

import json
import os
import shlex
import shutil
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from slipway_operator.activities.dataplane import ssh_wrapper

Judge = Callable[[str, str], str | None]
"""Takes a host's name and the key that it shows, if it has shown one yet. Returns the key to trust, or None."""


def in_memory(text: str, cleanup: ExitStack, mode: int = 0o600) -> str:
    """A path from which ssh can read the text. No file system holds it, and it ends with this process."""
    file = cleanup.enter_context(os.fdopen(os.memfd_create("ssh"), "w"))
    os.fchmod(file.fileno(), mode)
    file.write(text.strip() + "\n")
    file.flush()
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def check_host_keys(folder: Path, judge: Judge, cleanup: ExitStack, *, strict: bool) -> None:
    """Makes the folder that must lead the playbook's PATH. With `strict`, only the user's known_hosts count."""
    folder.mkdir()
    ssh = shutil.which("ssh") or "ssh"
    setup = {"ssh": ssh, "defaults": ssh_wrapper.settings_of(ssh, ["-F", "none", "unused"]), "strict": strict}
    (folder / ssh_wrapper.SETUP).write_text(json.dumps(setup))
    wrapper = [sys.executable, "-IS", ssh_wrapper.__file__, str(folder)]
    programs = {name: [*wrapper, name] for name in ("ssh", ssh_wrapper.ASK)}
    # These two do not look for ssh on the PATH.
    programs |= {name: [path, "-S", str(folder / "ssh")] for name in ("scp", "sftp") if (path := shutil.which(name))}
    for name, argv in programs.items():
        # These are links, because a container's /dev/shm runs no programs.
        (folder / name).symlink_to(in_memory(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"', cleanup, 0o700))

    class Question(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            name, reason, *key = json.loads(self.rfile.readline())
            trusted = judge(name, "" if reason == "ORDER" else " ".join(key))
            self.wfile.write(json.dumps(ssh_wrapper.REFUSED if trusted is None else trusted).encode() + b"\n")

    server = cleanup.enter_context(socketserver.ThreadingUnixStreamServer(str(folder / ssh_wrapper.SOCKET), Question))
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    cleanup.callback(server.shutdown)


def close_connections(sockets: Path) -> None:
    for path in sockets.glob("*"):
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(["ssh", "-F", "none", "-S", path, "-O", "exit", "unused"], capture_output=True, timeout=5)
