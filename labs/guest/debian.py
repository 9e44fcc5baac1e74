"""The Debian system that every guest starts from."""

from pathlib import Path

from labs.driver.commands import run
from labs.driver.debian import debian_mirror
from labs.guest.host import Cache

SUITE = "trixie"
PYTHON = "3.13"
PACKAGES = (
    "systemd,systemd-sysv,dbus,udev,kmod,procps,iproute2,iptables,nftables,conntrack,containerd,runc,"
    "containernetworking-plugins,etcd-server,busybox-static,openssh-server,python3,linux-image-cloud-amd64"
)


def bootstrap(entry: Path, packages: str, mirror: str | None) -> None:
    """Into the folder `root`, in namespaces of its own: no mount and no process of a package can outlive it."""
    confined = ("unshare", "--mount", "--pid", "--uts", "--ipc", "--kill-child", "--mount-proc")
    options = ("--variant=minbase", f"--include={packages}")
    run("nice", *confined, "debootstrap", *options, SUITE, entry / "root", mirror or debian_mirror())


def root_filesystem(cache: Cache, mirror: str | None) -> Path:
    return cache.built("debian", (SUITE, PACKAGES), lambda entry: bootstrap(entry, PACKAGES, mirror)) / "root"


def with_libraries(root: Path, *programs: str) -> dict[str, Path]:
    """Map each program, and each shared library that it loads, from its path in Debian to its file on the host."""
    listing = run("chroot", root, "ldd", *programs)
    libraries = [word for line in listing.splitlines() if "(0x" in line for word in line.split() if word[0] == "/"]
    paths = [*programs, *sorted(set(libraries))]
    targets = run("chroot", root, "realpath", *paths).splitlines()
    return {path: root / target.lstrip("/") for path, target in zip(paths, targets, strict=True)}
