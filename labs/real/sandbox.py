"""bubblewrap's command lines for the three nested sandboxes: the hub, a node in it, and a container on a node.

Each starts from an empty root in memory, so the machine's /etc, /var, /run and /sys are in none of them.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from labs.real.layout import LAYOUT, LOGS, Layout

# Enough to make namespaces and to enter them. The kernel's modules, the clock and the devices stay out of reach.
_CAPABILITIES = "chown dac_override fowner kill net_admin setgid setpcap setuid sys_admin sys_chroot sys_ptrace"
_OWN_NAMESPACES = ("--unshare-net", "--unshare-pid", "--unshare-uts", "--unshare-ipc")
# The kernel's settings are the machine's, whichever /proc shows them.
_OWN_PROC = ("--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys")
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def hub(layout: Layout, layout_fd: int, logs: Path) -> list[str]:
    """It can write to the machine only in `logs`, and ends, with all that is in it, when its parent does."""
    return [
        *_start(layout, _read_only(["/usr"])),
        *(*_OWN_NAMESPACES, *_OWN_PROC, "--hostname", "hub", "--die-with-parent"),
        *("--cap-drop", "ALL"),
        *(word for name in _CAPABILITIES.split() for word in ("--cap-add", f"CAP_{name.upper()}")),
        *("--file", str(layout_fd), str(LAYOUT), "--bind", str(logs), str(LOGS)),
    ]


def node(layout: Layout, name: str) -> list[str]:
    """What it writes to /usr goes to an overlay in memory."""
    return [
        *_start(layout, ["--overlay-src", "/usr", "--tmp-overlay", "/usr"]),
        *(*_OWN_NAMESPACES, *_OWN_PROC, "--hostname", name),
        *_read_only([LAYOUT]),
        *("--bind", str(LOGS / name), "/var/log", "--dir", "/run", "--symlink", "../run", "/var/run"),
        # A disk of its own, as etcd's documentation advises.
        *(("--tmpfs", "/var/lib/etcd") if name in layout.control_planes else ()),
    ]


def container(layout: Layout) -> list[str]:
    """With the node's network and processes, and only those of its files that the caller adds."""
    return [*_start(layout, _read_only(["/usr", "/proc", "/etc/hosts"]))]


def _start(layout: Layout, system: list[str]) -> list[str]:
    argv = [str(layout.bwrap), *system, "--dev", "/dev", "--dir", "/tmp", "--dir", "/root", "--chdir", "/"]
    for folder in ("/bin", "/sbin", "/lib", "/lib64"):
        argv += ["--symlink", os.readlink(folder), folder] if os.path.islink(folder) else _read_only([folder])
    return [*argv, *_read_only(["/etc/alternatives", *layout.visible])]


def _read_only(paths: Iterable[str | Path]) -> list[str]:
    return [word for path in paths for word in ("--ro-bind-try", str(path), str(path))]
