"""The one comparison of what a node runs with what its kubeadm would write. Preflight and adoption both use it."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from slipway_operator.activities.kubeadm.adopted import ADOPTED_FOLDER
from slipway_operator.activities.kubeadm.certificates import RESTARTED
from slipway_operator.activities.kubeadm.cluster import mapping_in, with_tag
from slipway_operator.activities.kubeadm.removals import KUBELET, SECTIONS, patches_in
from slipway_operator.agent import adopted, kubelet, static_pods, trial
from slipway_operator.agent.adopted import Patches
from slipway_operator.agent.host import Host
from slipway_operator.agent.rendering import Renderer
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, dig, patched
from slipway_operator.core.text import parse_duration
from slipway_operator.core.trial import COMPONENTS, pod_version

IMAGE = "the image"
PROGRAM = "the program"
PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
ONLY_AT_JOIN = ("--initial-cluster", "--initial-cluster-state")
KUBEADMS_CHOICE = (
    *(*PROBES, "ports", "the volume flexvolume-dir"),
    *("--experimental-initial-corrupt-check", "--experimental-watch-progress-notify-interval"),
)
"""These differ between releases of kubeadm, so only the one that wrote a manifest can judge them."""
CA_FOLDERS = ("the volume etc-ca-", "the volume etc-pki", "the volume usr-")
"""kubeadm mounts those that the node has at the time."""
_ALWAYS_WRITTEN = (
    *("authentication", "authorization", "cgroupDriver", "clusterDNS", "clusterDomain", "healthzBindAddress"),
    *("healthzPort", "rotateCertificates", "staticPodPath"),
)
"""kubeadm gives every kubelet these, so a node that lacks one has had it removed."""
_RESPELT = "respelt"
_ZERO_BY_DEFAULT = ("evictionMaxPodGracePeriod", "podsPerCore", "readOnlyPort")
_SET_FOR_EACH_NODE = ("apiVersion", "kind", "containerRuntimeEndpoint")
SYSTEMD_RESOLVED = "/run/systemd/resolve/resolv.conf"


@dataclass(frozen=True)
class Edit:
    """One setting in which a node differs. Values may be secret, so only names are ever told."""

    component: str
    name: str
    have: Any = field(repr=False)
    want: Any = field(repr=False)
    """None stands for a setting that is absent."""
    pending: bool = False
    """Nothing shows that someone changed it on the node. The new value may be there for an upgrade to apply."""


def _word(name: str) -> str:
    """A setting's name as a configuration or a patch spells it."""
    return re.split("[ /]", name)[-1].lstrip("-").removeprefix("spec.")


def running_pods(host: Host) -> dict[str, Json]:
    """By component, and off trial. Empty without an API server, since kubeadm renders by its version and address."""
    pods = {name: static_pods.read(host, static_pods.manifest_of(name)) for name in (*COMPONENTS, "etcd")}
    pods = {name: trial.off_trial(pod) for name, pod in pods.items() if pod}
    return pods if "kube-apiserver" in pods and pod_version(pods["kube-apiserver"]) else {}


def running_kubelet(host: Host) -> Json:
    return mapping_in(kubelet.read_optional(host, kubelet.CONFIG))


async def render(renderer: Renderer, pods: Mapping[str, Json]) -> dict[str, Json]:
    has_adopted = bool(adopted.documents_in(renderer.patches))
    try:
        return await renderer.manifests(pods) if pods else {}
    except ActionFailed as error:
        if has_adopted and "the following patch of type" in error.output:  # kubeadm goes on to quote it.
            raise ActionFailed(f"kubeadm cannot apply one of the patches, perhaps one in {ADOPTED_FOLDER}") from None
        raise


async def manifest_edits(renderer: Renderer, pods: Mapping[str, Json]) -> list[Edit]:
    """The renderer has the installed kubeadm, since a newer one would differ by itself, and the adopted patches."""
    if not pods:
        return []
    own = await renderer.version()
    running = pod_version(pods["kube-apiserver"])
    same_kubeadm = bool(own and running and own.minor == running.minor)
    rendered = await render(renderer, pods)
    of_user = adopted.apart_from(renderer.patches)

    def compared(actual: Mapping[str, Json]) -> list[Edit]:
        return [
            edit
            for name, pod in actual.items()
            for edit in pod_edits(
                name,
                pod,
                rendered[name],
                same_kubeadm=same_kubeadm,
                requested=requested_for(name, renderer.cluster, of_user),
                kept=adopted.settings_in(renderer.patches, name),
            )
        ]

    found = compared(pods) and compared(await as_kubeadm_spells(renderer, pods))
    if not of_user or all(each.pending for each in found):
        return found
    # A user's patch may be new. A node that still has what kubeadm writes without it has not been edited.
    others = {name: text for name, text in renderer.patches.items() if name not in of_user}
    plain = await render(replace(renderer, patches=others), pods)
    before = {name: pod_settings(name, plain[name]) for name in pods}
    return [replace(each, pending=each.pending or each.have == before[each.component].get(each.name)) for each in found]


async def as_kubeadm_spells(renderer: Renderer, pods: Mapping[str, Json]) -> Mapping[str, Json]:
    """It writes `cpu: 0.5` as 500m, and leaves out `readOnly: false` and fields that a pod does not have."""
    patches = {}
    for name, pod in pods.items():
        marked = patched(pod, annotate({RESTARTED: _RESPELT}))
        whole = [{"op": "replace", "path": f"/{key}", "value": marked[key]} for key in ("metadata", "spec")]
        # kubeadm silently drops a last line that lacks its line feed and has a multiple of 4,096 bytes.
        patches[f"{name}+json.json"] = json.dumps(whole, default=str) + "\n"
    with suppress(ActionFailed):  # The pod is not valid, and kubeadm's complaint would quote it.
        spelt = await render(replace(renderer, patches=patches), pods)
        # Had kubeadm ignored a patch, its own pod would hide every edit.
        if all(annotations_of(spelt[name]).get(RESTARTED) == _RESPELT for name in pods):
            return {name: spelt[name] for name in pods}
    return pods


def requested_for(component: str, cluster: Json, patches: Patches) -> set[str]:
    """The words of the user's own settings for a component. What they name is no default of kubeadm's."""
    texts = [text for name, text in patches.items() if name.startswith(component)]
    return set(re.findall(r"\w[\w.-]*", " ".join([str(dig(cluster, *SECTIONS[component].split("."))), *texts])))


def pod_edits(
    component: str,
    actual: Json,
    rendered: Json,
    *,
    same_kubeadm: bool,
    requested: Collection[str] = (),
    kept: Collection[str] = (),
) -> list[Edit]:
    """`kept` names the settings of the node's adopted patches."""
    have = pod_settings(component, actual)
    want = pod_settings(component, rendered)
    same_kubeadm = same_kubeadm and pod_version(actual) == pod_version(rendered)
    ignored = {*ONLY_AT_JOIN, *(() if same_kubeadm else KUBEADMS_CHOICE)}
    found = []
    for name in sorted((have.keys() | want.keys()) - ignored):
        if have.get(name) == want.get(name) or (name not in have and name.startswith(CA_FOLDERS)):
            continue
        # Only the kubeadm that wrote the manifest can tell that one of its defaults was taken out.
        is_edit = name in have or name in kept or (same_kubeadm and _word(name) not in requested)
        found.append(Edit(component, name, have.get(name), want.get(name), pending=not is_edit))
    return found


def pod_settings(component: str, pod: Json) -> Json:
    """By the names that people are told."""
    spec = dict(pod["spec"])
    first, *sidecars = spec.pop("containers")
    container = dict(first)
    found: Json = _grouped([*(container.pop("command", None) or ()), *(container.pop("args", None) or ())])
    found[IMAGE] = with_tag(str(container.pop("image", "")), "").removesuffix(":")  # The tag is kubeadm's to change.
    found |= {f"the variable {each['name']}": each for each in container.pop("env", None) or ()}
    mounts = container.pop("volumeMounts", None) or ()
    for volume in spec.pop("volumes", None) or ():
        # kubeadm gives an empty type to a path that has none.
        plain = patched(volume, {"hostPath": {"type": None}}) if dig(volume, "hostPath", "type") == "" else volume
        found[f"the volume {volume['name']}"] = [plain, *(m for m in mounts if m["name"] == volume["name"])]
    found |= {f"the container {each['name']}": each for each in sidecars}
    found |= container
    found |= {f"spec.{key}": value for key, value in spec.items()}
    for kind in ("label", "annotation"):
        marks = dig(pod, "metadata", f"{kind}s", default={})
        found |= {f"the {kind} {key}": value for key, value in marks.items() if key != RESTARTED}
    return {name: value for name, value in found.items() if value not in (None, {}, [])}


def field_of(component: str, name: str) -> str:
    """The ClusterConfiguration's field for a pod's setting. Empty if only a patch can hold it."""
    is_etcd = component == "etcd"
    if name == IMAGE:
        return "etcd.local.imageRepository" if is_etcd else "imageRepository"
    fields = {"--": "extraArgs", "the variable ": "extraEnvs"} | ({} if is_etcd else {"the volume ": "extraVolumes"})
    return next((f"{SECTIONS[component]}.{field}" for start, field in fields.items() if name.startswith(start)), "")


def _grouped(words: list[object]) -> dict[str, list[str]]:
    """The words by their flag's name, with `--v 2` as `--v=2`. Those before the first flag are the program."""
    found: dict[str, list[str]] = {}
    name = PROGRAM
    for word in map(str, words):
        if word.startswith("-"):
            name = word.partition("=")[0]
        elif name != PROGRAM and "=" not in found[name][-1]:
            word = f"{found[name].pop()}={word}"
        found.setdefault(name, []).append(word)
    return found


def patched_kubelet_fields(patches: Patches) -> Json:
    """The top-level fields of the KubeletConfiguration that patches touch, with the values given for them."""
    found: Json = {}
    for name, text in sorted(patches.items()):
        for patch in patches_in(text) if name.startswith("kubeletconfiguration") else ():
            if isinstance(patch, list):
                found |= {f"{dig(each, 'path')}/".split("/")[1]: dig(each, "value") for each in patch}
            elif isinstance(patch, dict):
                found |= patch
    return found


def kubelet_edits(actual: Json, shared: Json, patches: Patches) -> list[Edit]:
    """`shared` is the ConfigMap's. The fields that a user's patches set are left out."""
    if not actual or not shared:
        return []
    own = {*_SET_FOR_EACH_NODE, *patched_kubelet_fields(adopted.apart_from(patches))}
    if actual.get("resolvConf") == SYSTEMD_RESOLVED:
        own.add("resolvConf")
    kept = adopted.settings_in(patches, KUBELET)
    want = with_adopted(shared, patches)
    found = []
    patch = kubelet_patch(want, actual)
    for name in sorted(patch.keys() - own):
        is_edit = name in (*_ALWAYS_WRITTEN, *kept) or _sets_something(patch[name])
        found.append(Edit(KUBELET, name, actual.get(name), want.get(name), pending=not is_edit))
    return found


def with_adopted(kubelet_config: Json, patches: Patches) -> Json:
    for each in adopted.documents_in(patches):
        kubelet_config = patched(kubelet_config, each.body) if each.component == KUBELET else kubelet_config
    return kubelet_config


def kubelet_patch(written: Json, actual: Json, *, zero_is_unset: bool = False) -> Json:
    """The least merge patch that gives `actual`. kubeadm spells out unset fields as zeros, and more in each release."""
    found: Json = {}
    for key in written.keys() | actual.keys():
        old = written.get(key)
        new = actual.get(key)
        if isinstance(new, dict) or (new is None and isinstance(old, dict)):
            before = old if isinstance(old, dict) else {}
            if inner := kubelet_patch(before, new or {}, zero_is_unset=zero_is_unset or key == "logging"):
                found[key] = None if new is None else inner
        elif not _is_same(old, new, zero_is_unset=zero_is_unset or key in _ZERO_BY_DEFAULT):
            found[key] = new
    return found


def _is_same(one: Any, other: Any, *, zero_is_unset: bool) -> bool:
    if one is None or other is None:
        # Elsewhere 0 is a setting, as in eventRecordQPS. So is false, since failSwapOn and its like default to true.
        unset: tuple[object, ...] = (None, "0s", "", [], *((0, "0") if zero_is_unset else ()))
        return all(each is not False and each in unset for each in (one, other))
    with suppress(ValueError):
        return parse_duration(one) == parse_duration(other)  # kubeadm spells 5m as 5m0s.
    return bool(one == other)


def _sets_something(patch: Any) -> bool:
    return any(map(_sets_something, patch.values())) if isinstance(patch, dict) else patch is not None
