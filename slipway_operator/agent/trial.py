"""A static pod on trial, and the same pod as it would be without. A manifest holds all that its way back needs.

The node also keeps each manifest as it would go back, for a person to copy when no API server is left.
"""

import re
import shutil
from copy import deepcopy
from pathlib import PurePosixPath

from slipway_operator.activities.kubeadm.certificates import RESTARTED
from slipway_operator.activities.kubeadm.cluster import flags_of, mapping_in, yaml_of
from slipway_operator.agent import static_pods
from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, patched
from slipway_operator.core.text import some
from slipway_operator.core.trial import COMPONENTS, EMULATION, TRIAL, emulated, pod_version

FOLDER = f"{STATE}/trial"


def image_of(pod: Json) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def with_image(pod: Json, image: str) -> Json:
    pod = deepcopy(pod)
    pod["spec"]["containers"][0]["image"] = image
    return pod


def on_trial(pod: Json, image: str) -> Json:
    """The flag must reach the program. Without it the new release would store what the old one cannot read."""
    name = pod["metadata"]["name"]
    old = pod_version(pod)
    command = pod["spec"]["containers"][0].get("command") or [""]
    if not old or PurePosixPath(str(command[0])).name != name or {"--", EMULATION} & flags_of(pod).keys():
        raise ActionFailed(
            f"{name}.yaml must name a version, run {name} itself, and leave {EMULATION} to the trial. Correct that"
        )
    tried = with_image(patched(pod, annotate({TRIAL: image_of(pod)})), image)
    tried["spec"]["containers"][0]["command"].append(f"{EMULATION}={old.major}.{old.minor}")
    return tried


def off_trial(pod: Json) -> Json:
    if not (old := emulated(pod)):
        return pod
    plain = with_image(patched(pod, annotate({TRIAL: None})), annotations_of(pod)[TRIAL])
    container = plain["spec"]["containers"][0]
    container["command"] = [word for word in container["command"] if word != f"{EMULATION}={old.major}.{old.minor}"]
    return plain if annotations_of(plain) else patched(plain, {"metadata": {"annotations": None}})


def way_back(host: Host, component: str) -> str:
    """The manifest off trial. Unless a setting has changed since, that is the text from before, comments and all."""
    file = static_pods.manifest_of(component)
    pod = static_pods.read(host, file)
    if not emulated(pod):
        return host.path(file).read_bytes().decode()
    wanted = off_trial(pod)
    before = (host.read(_copy_of(component)) or b"").decode()
    if mapping_in(before) not in ({}, wanted) and (mark := annotations_of(pod).get(RESTARTED)):
        before = static_pods.with_value(before, ("metadata", "annotations", RESTARTED), mark)
    return before if mapping_in(before) == wanted else yaml_of(wanted)


def keep_way_back(host: Host, component: str) -> None:
    host.write(_copy_of(component), way_back(host, component).encode())


def refresh_way_back(host: Host) -> None:
    for component in COMPONENTS:
        if emulated(static_pods.read(host, static_pods.manifest_of(component))):
            keep_way_back(host, component)


def forget(host: Host) -> None:
    shutil.rmtree(host.path(FOLDER), ignore_errors=True)


def keep_flags(host: Host, component: str, manual: str) -> None:
    """`manual` is what the old release prints for --help."""
    host.write(_flags_of(component), "\n".join(re.findall(r"(?m)^ +(?:-\w, )?(--[\w.-]+)", manual)).encode())


def still_on_trial(host: Host, component: str, pod: Json) -> Json:
    """What a reconfiguration writes for that pod. It must suit both releases, and only the new one can be asked."""
    running = static_pods.read(host, static_pods.manifest_of(component))
    if not (old := emulated(running)):
        return pod
    known = (host.read(_flags_of(component)) or b"").decode().split()
    if known and (new := flags_of(pod).keys() - flags_of(running).keys() - {*known}):
        raise ActionFailed(
            f"{component} is on trial, and could not go back to {old}, which has no {some(new)}. Commit first"
        )
    return on_trial(pod, image_of(running))


def _copy_of(component: str) -> str:
    return f"{FOLDER}/{component}.yaml"


def _flags_of(component: str) -> str:
    return f"{FOLDER}/{component}.flags"
