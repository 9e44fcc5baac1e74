"""`systemctl reboot`: units and all pods die, /run's request for a reboot goes, and the node returns with a new ID."""

import re
import time
import uuid

from slipway_operator.core.kinds import NODE
from slipway_operator.core.objects import annotations_of, controller_of, dig, full_name, is_true
from slipway_operator.lab.machines.machine import Call, Machine
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.simulators import containerd, kubelet, static_pods
from slipway_operator.lab.simulators.systemd import units_of

REBOOT_REQUIRED = "/run/reboot-required"
_KERNEL = "6.1.0-37-amd64"


def register(registry: Registry) -> None:
    otherwise = registry.programs["systemctl"]

    async def systemctl(call: Call) -> None:
        if call.args != ["reboot"]:
            await otherwise(call)
        elif not call.world.faults.take("ignored-reboot", call.machine.name):
            call.world.spawn(_reboot(call.machine))

    registry.programs["systemctl"] = systemctl
    registry.files.append(_write_files)
    registry.fault_kinds["ignored-reboot"] = "systemctl reboot succeeds, and the node stays up"
    registry.fault_kinds["stuck-boot"] = "a node that reboots stays down until the fault is cleared"


def _write_files(machine: Machine) -> None:
    """The node boots this kernel every time, whichever others are put there, unless it has real packages."""
    machine.write(f"/boot/vmlinuz-{_KERNEL}", "")
    machine.write("/proc/sys/kernel/osrelease", f"{_KERNEL}\n")
    _note_boot_time(machine)


def kernels_of(machine: Machine) -> list[str]:
    """Oldest first."""
    releases = [file.name.removeprefix("vmlinuz-") for file in machine.path("/boot").glob("vmlinuz-*")]
    return sorted(releases, key=lambda release: [int(number) for number in re.findall(r"\d+", release)])


async def boot_newest_kernel(machine: Machine) -> None:
    """Now, and at every boot from now on."""
    machine.state["boots-newest"] = True
    release = kernels_of(machine)[-1]
    machine.write("/proc/sys/kernel/osrelease", f"{release}\n")
    _note_boot_time(machine)
    await machine.world.patch(NODE, machine.name, {"status": {"nodeInfo": {"kernelVersion": release}}}, status=True)


def _note_boot_time(machine: Machine) -> None:
    machine.write("/proc/stat", f"btime {int(time.time())}\n")


async def _reboot(machine: Machine) -> None:
    world = machine.world
    await world.pause(0.25)
    kubelet.stop(machine)
    static_pods.stop(machine, static_pods.COMPONENTS, "reboot")
    _restart_pods(machine)
    while units_of(machine):
        units_of(machine).popitem()[1].run.cancel()
    await world.pause()
    await static_pods.report(machine)  # As the node controller does, once it misses the kubelet.
    await world.pause(2)
    if fault := world.faults.take("stuck-boot", machine.name):
        await fault.cleared.wait()
    machine.boot_id = str(uuid.uuid4())
    machine.write("/proc/sys/kernel/random/boot_id", f"{machine.boot_id}\n")
    _note_boot_time(machine)
    machine.path(REBOOT_REQUIRED).unlink(missing_ok=True)
    if machine.state.get("boots-newest"):
        await boot_newest_kernel(machine)
        await containerd.start(machine)
    kubelet.restart(machine)
    await machine.kubelet_up.wait()
    await world.pause(3)  # Pods can be running again before the Node tells of the new boot.
    await world.patch(NODE, machine.name, {"status": {"nodeInfo": {"bootID": machine.boot_id}}}, status=True)
    if machine.control_plane:
        if fault := world.faults.take("static-pod-stuck", machine.name, static_pods.COMPONENTS):
            world.spawn(static_pods.keep_down(machine, fault, "reboot"))
        await world.pause(3)
        static_pods.start(machine, static_pods.COMPONENTS, "reboot")
        await static_pods.report(machine)


def _restart_pods(machine: Machine) -> None:
    """Each starts again when the kubelet is back."""
    pods = machine.world.state["pods"]
    for pod, _ in list(pods.known.values()):
        if pod.machine is machine and static_pods.MIRROR not in annotations_of(pod.object):
            if (
                pod.uid not in pods.ending
                and dig(controller_of(pod.object), "kind") != "DaemonSet"
                and is_true(pod.object, "Ready")
            ):
                machine.world.note("pod-killed", node=machine.name, name=full_name(pod.object))
            pods.forget(pod.uid)
            pods.update(pod.object)
