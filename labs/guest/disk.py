"""Turn the Debian system into the disk of a machine that is ready for Kubernetes' packages."""

import shutil
from pathlib import Path

from labs.driver.commands import run
from labs.guest.host import Cache
from labs.guest.images import PAUSE
from labs.guest.machine import FORWARDED_ADDRESS, FORWARDED_MAC, NODES
from labs.guest.packages import CNI_FOLDER

FILES = {
    "etc/containerd/config.toml": f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{CNI_FOLDER}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
""",
    # Under emulation each context switch empties qemu's caches, and Go programs nap for microseconds. Left as they
    # are, an idle control plane fills both processors. These two let wake-ups merge and let a program run for longer.
    "etc/systemd/system.conf.d/guest.conf": "[Manager]\nTimerSlackNSec=10ms\n",
    "usr/lib/systemd/system/long-slices.service": """\
[Unit]
Before=containerd.service
[Service]
Type=oneshot
ExecStart=sh -c "echo 30000000 >/sys/kernel/debug/sched/base_slice_ns"
ExecStart=sh -c "echo NO_WAKEUP_PREEMPTION >/sys/kernel/debug/sched/features"
""",
    "etc/sysctl.d/kubernetes.conf": "net.ipv4.ip_forward = 1\n",
    "etc/hosts": "127.0.0.1 localhost\n" + "".join(f"{node.address} {node.name}\n" for node in NODES),
    "etc/resolv.conf": "",
    "etc/apt/sources.list": "",
    "etc/machine-id": "",
    # The cheapest exchange to emulate: every command in a guest opens a connection.
    "etc/ssh/sshd_config.d/guest.conf": "KexAlgorithms curve25519-sha256\nUsePAM no\nPerSourcePenalties no\n",
    "etc/systemd/network/host.network": (
        f"[Match]\nMACAddress={FORWARDED_MAC}\n[Network]\nAddress={FORWARDED_ADDRESS}/24\n"
    ),
    **{
        # The default route leads nowhere, but a packet to a Service needs one before kube-proxy's rules see it.
        f"etc/systemd/network/{node.name}.network": (
            f"[Match]\nMACAddress={node.mac}\n[Network]\nAddress={node.address}/24\nGateway=192.0.2.1\n"
        )
        for node in NODES
    },
}
ENABLED = ("long-slices.service", "systemd-networkd.service")
MASKED = ("etcd.service", "apt-daily.timer", "apt-daily-upgrade.timer", "dpkg-db-backup.timer", "fstrim.timer")


def base_disk(cache: Cache, debian: Path) -> Path:
    """Return a folder with `disk.qcow2`, `vmlinuz`, `initrd` and the ssh `key` that root accepts."""

    def build(entry: Path) -> None:
        root = entry / "root"
        run("cp", "--archive", "--link", debian, root)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "guest", "-f", entry / "key")
        for name, text in {**FILES, "root/.ssh/authorized_keys": (entry / "key.pub").read_text()}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).unlink(missing_ok=True)  # It may be a hard link into the cached system.
            (root / name).write_text(text)
        for unit in ENABLED:
            (root / "etc/systemd/system/multi-user.target.wants" / unit).symlink_to(f"/usr/lib/systemd/system/{unit}")
        for unit in MASKED:
            (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
        shutil.copy(root / "vmlinuz", entry / "vmlinuz")
        shutil.copy(root / "initrd.img", entry / "initrd")
        run("nice", "mkfs.ext4", "-q", "-d", root, entry / "disk.raw", "16G")
        run("nice", "qemu-img", "convert", "-O", "qcow2", entry / "disk.raw", entry / "disk.qcow2")
        (entry / "disk.raw").unlink()
        shutil.rmtree(root)

    return cache.built("disk", (debian, FILES, ENABLED, MASKED), build)
