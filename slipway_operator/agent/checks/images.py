"""Pulls a release's images, and names those that cannot be had."""

import asyncio
import re
from collections.abc import Sequence

from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.text import last_lines, some

_NOT_FOUND = 127
_WANTS_LOGIN = re.compile(r"unauthorized|denied|forbidden|authoriz|authenticat|no basic auth", re.IGNORECASE)


async def needed_images(action: Preflight, work: Work, kubeadm: str, version: str) -> list[str]:
    listing = await work.probe(*await _images_command(action, work, kubeadm, version, "list"))
    return action.images.needed(listing, control_plane=action.control_plane)


async def fetch(work: Work, images: list[str], *, pull: bool, with_kubeadm: Sequence[str] = ()) -> str:
    """Returns those that the node still lacks, and why."""
    missing, cause = await _missing(work.host, images), "imagePullPolicy is Never"
    if missing and pull:
        work.tell(f"{some(missing, 2)} to be pulled")
        cause = await _pull(work.host, missing, with_kubeadm)
        missing = await _missing(work.host, missing)
    return f"{', '.join(missing)} ({cause})" if missing else ""


async def stage(action: Preflight, work: Work, kubeadm: str, version: str, needed: list[str]) -> list[Finding]:
    with_kubeadm = await _images_command(action, work, kubeadm, version, "pull")
    try:
        lack = await fetch(work, needed, pull=action.images.pull, with_kubeadm=with_kubeadm)
    except ActionFailed as error:
        return [Finding(check="images", subject=action.node, text=str(error))]
    if not lack:
        return []
    lacks = f"{action.node} lacks {lack}."
    # On a control plane kubeadm pulls as Slipway does, with no login, and stops if it cannot.
    kubeadm_stops = action.control_plane and not {"all", "imagepull"} & {
        *map(str.lower, action.ignore_preflight_errors)
    }
    if _WANTS_LOGIN.search(lack.partition("(")[2]) and not kubeadm_stops:
        text = f"{lacks} The kubelet will pull it, with a login that Slipway does not have. Make sure that it has one."
        return [Finding(check="images", subject=action.node, text=text, blocking=False)]
    text = f"{lacks} Add it to the registry, or load it on the node."
    return [Finding(check="images", subject=action.node, text=text)]


async def _images_command(action: Preflight, work: Work, kubeadm: str, version: str, verb: str) -> list[str]:
    name = f"images-{version}.yaml"
    await asyncio.to_thread(work.note, name, action.images.config_file(version))
    return action.images.argv(kubeadm, verb, work.note_file(name))


async def _missing(host: Host, images: list[str]) -> list[str]:
    codes = [(await host.execute(["crictl", "inspecti", "--quiet", image])).exit_code for image in images]
    if _NOT_FOUND not in codes:
        return [image for image, code in zip(images, codes, strict=True) if code]
    code, listing = await host.execute(["ctr", "--namespace=k8s.io", "images", "list", "--quiet"])
    if code:
        raise ActionFailed(f"Cannot list images without crictl or ctr ({last_lines(listing, 1, 200)}). Install one.")
    return [image for image in images if image not in listing.split()]


async def _pull(host: Host, images: list[str], with_kubeadm: Sequence[str]) -> str:
    """Both programs pull through the container runtime, with its mirrors and CAs. Returns the last complaint."""
    results = [await host.execute(["crictl", "pull", image]) for image in images]
    if results[0].exit_code == _NOT_FOUND and with_kubeadm:
        results = [await host.execute(with_kubeadm)]
    return " ".join(last_lines("".join(output for code, output in results if code), 2, 400).split())
