"""A machine's images, with crictl and ctr. It has every image until the action `remove_images` takes some away."""

from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Machine
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.simulators._kubeadm_output import images_of

ORDER = 0


def register(registry: Registry) -> None:
    registry.programs |= {"crictl": _crictl, "ctr": _ctr}
    registry.probes += ["crictl", "ctr", "kubeadm config images"]
    registry.actions["remove_images"] = remove_images
    registry.fault_kinds["missing-image"] = (
        "the registry lacks an image; --step has its name, such as pause, or its tag"
    )


async def remove_images(world: World, node: str, names: list[str]) -> None:
    _absent(world.machine(node)).update(names)


def _absent(machine: Machine) -> set[str]:
    names: set[str] = machine.state.setdefault("absent-images", set())
    return names


def _name(image: str) -> str:
    return image.rpartition("/")[2].partition(":")[0]


def _names(image: str) -> set[str]:
    """An image is taken away by its name, or by its name and tag."""
    return {_name(image), image.rpartition("/")[2]}


def _pull(machine: Machine, image: str) -> None:
    if fault := machine.world.faults.take("missing-image", machine.name, [_name(image), image.rpartition(":")[2]]):
        raise Exit(f'failed to pull and unpack image "{image}": {fault.output or "not found"}')
    _absent(machine).difference_update(_names(image))
    machine.state.setdefault("known-images", set()).add(image)


def kubeadm_images(call: Call, verb: str, cluster: Json) -> None:
    images = images_of(call.version or call.machine.first_version)
    if tag := dig(cluster, "etcd", "local", "imageTag"):
        images["etcd"] = f"{images['etcd'].rpartition(':')[0]}:{tag}"
    for image in images.values():
        call.machine.state.setdefault("known-images", set()).add(image)
        if verb == "pull":
            _pull(call.machine, image)
        call.print(image if verb == "list" else f"[config/images] Pulled {image}")


async def _crictl(call: Call) -> None:
    match parse_flags(call.args, switches=["--quiet"]).words:
        case ["inspecti", image]:
            if _names(image) & _absent(call.machine):
                raise Exit(f'no such image "{image}" present')
        case ["pull", image]:
            _pull(call.machine, image)
        case _:
            raise Exit("the simulated crictl knows only inspecti and pull")


async def _ctr(call: Call) -> None:
    flags = parse_flags(call.args, switches=["--quiet"], options=["--namespace"])
    if flags.words != ["images", "list"] or flags.value("--namespace") != "k8s.io":
        raise Exit("the simulated ctr knows only: --namespace k8s.io images list")
    known = call.machine.state.get("known-images", ())
    call.print("\n".join(sorted(image for image in known if not _names(image) & _absent(call.machine))))
