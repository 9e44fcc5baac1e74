"""What people changed in the files that `kubeadm upgrade` rewrites. Values may be secret, so only names are told."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import yaml

from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.certificates import LEAVES, MANIFESTS, RESTARTED
from slipway_operator.activities.kubeadm.cluster import COMPONENTS, flags_of, mapping_in, pod_version
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.removals import (
    FLAG,
    KUBELET,
    SECTIONS,
    Setting,
    in_configuration,
    in_words,
    is_refused,
    patches_in,
)
from slipway_operator.agent import kubelet, static_pods
from slipway_operator.agent.actions import certificates
from slipway_operator.agent.actions.kubeadm import write_files
from slipway_operator.agent.host import USUAL_PATH
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import last_lines, some
from slipway_operator.core.versions import Version

_ONLY_AT_JOIN = ("--initial-cluster", "--initial-cluster-state")
_KUBEADMS_CHOICE = (
    *("livenessProbe", "readinessProbe", "startupProbe", "ports", "the volume flexvolume-dir"),
    *("--experimental-initial-corrupt-check", "--experimental-watch-progress-notify-interval"),
)
"""These differ between releases of kubeadm, so only the one that wrote a manifest can judge them."""
_CA_FOLDERS = ("the volume etc-ca-", "the volume etc-pki", "the volume usr-")
"""kubeadm mounts those that the node has at the time."""
_ALWAYS_WRITTEN = (
    *("authentication", "authorization", "cgroupDriver", "clusterDNS", "clusterDomain", "healthzBindAddress"),
    *("healthzPort", "rotateCertificates", "staticPodPath"),
)
"""kubeadm gives every kubelet these, so a node that lacks one has had it removed."""
_SET_FOR_EACH_NODE = ("apiVersion", "kind", "containerRuntimeEndpoint")
_SYSTEMD_RESOLVED = "/run/systemd/resolve/resolv.conf"
_ENDPOINT = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"
_MOST_NAMED = 20
_PATCHES = "slipway.dev/kubeadm-patches"

_PodSettings = dict[tuple[str, str], object]
"""By the ClusterConfiguration's field that can hold a setting (none if it takes a patch), and the setting's name."""
IsRefused = Callable[[Setting], bool]
"""Whether a release on the way refuses the setting. Nobody can keep such a setting, so its loss only warns."""


def requested_for(component: str, cluster: Json, patches: Mapping[str, str]) -> set[str]:
    """The words of the user's own settings for a component. What they name is no default of kubeadm's."""
    texts = [text for name, text in patches.items() if name.startswith(component)]
    return set(re.findall(r"\w[\w.-]*", " ".join([str(dig(cluster, *SECTIONS[component].split("."))), *texts])))


def check_manifest(
    node: str,
    component: str,
    actual: Json,
    rendered: Json,
    *,
    same_kubeadm: bool,
    requested: Collection[str] = (),
    is_refused: IsRefused = lambda _: False,
) -> Iterator[Finding]:
    """`rendered` is what kubeadm writes from the cluster's configuration and the Operation's patches."""
    have = _settings(component, actual)
    want = _settings(component, rendered)
    same_kubeadm = same_kubeadm and _image(actual) == _image(rendered)
    ignored = {*_ONLY_AT_JOIN, *(() if same_kubeadm else _KUBEADMS_CHOICE)}
    lost = [key for key, value in have.items() if value != want.get(key) and key[1] not in ignored]
    subject = f"{node}/{component}"
    fixes = []
    if refused := [key for key in lost if _loses_only(is_refused, component, key[1], have[key], want.get(key))]:
        lost = [key for key in lost if key not in refused]
        yield _dropping(subject, [name for _, name in refused], f"{component} on {node}")
    for field in sorted({field for field, _ in lost}):
        names = some((name for each, name in lost if each == field), _MOST_NAMED)
        place = f"{field} in the ConfigMap kube-system/kubeadm-config"
        fixes.append(f"{names}: set in {place if field else f'a patch {component}.yaml in {_PATCHES}'}")
    added = {name for _, name in want.keys() - have.keys() if not name.startswith(_CA_FOLDERS)} - ignored
    # Only the kubeadm that wrote the manifest can tell that one of its defaults was taken out.
    removed = {name for name in added if same_kubeadm and _word(name) not in requested}
    if removed:
        fixes.append(f"{some(removed, _MOST_NAMED)} out: remove in a patch {component}_json.yaml in {_PATCHES}")
    if fixes:
        text = f"kubeadm will discard edits to {component}.yaml on {node}. To keep {'; to keep '.join(fixes)}."
        yield Finding(check="hand-edits", subject=subject, text=text)
    if added - removed:
        text = f"kubeadm will add {some(added - removed, _MOST_NAMED)} to {component} on {node}, which runs without."
        yield Finding(check="hand-edits", subject=subject, text=text, blocking=False)


def _loses_only(is_refused: IsRefused, component: str, flag: str, have: Any, want: Any) -> bool:
    if not flag.startswith("-"):
        return False
    before, after = ({*in_words(component, "", [f"{flag}={each}" for each in values or ()])} for values in (have, want))
    # A flag that holds a list, as --feature-gates does, goes with the last of its items.
    gone = {each for each in before - after if each.kind != FLAG} or before - after
    return bool(gone) and all(map(is_refused, gone))


def _dropping(subject: str, names: Iterable[str], where: str) -> Finding:
    text = f"kubeadm will take out of {where} what the new release refuses, in {some(names, _MOST_NAMED)}."
    return Finding(check="hand-edits", subject=subject, text=text, blocking=False)


def _word(name: str) -> str:
    """A setting's name as a configuration or a patch spells it."""
    return re.split("[ /]", name)[-1].lstrip("-").removeprefix("spec.")


def _image(pod: Json) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def _settings(component: str, pod: Json) -> _PodSettings:
    section = SECTIONS[component]
    spec = dict(pod["spec"])
    first, *sidecars = spec.pop("containers")
    container = {key: value for key, value in first.items() if key not in ("command", "args", "image")}
    found: _PodSettings = {(f"{section}.extraArgs", name): values for name, values in flags_of(pod).items()}
    # The tag is kubeadm's to change.
    repository = _image(pod).partition("@")[0].rpartition("/")[0]
    found["etcd.local.imageRepository" if component == "etcd" else "imageRepository", "the image"] = repository
    for variable in container.pop("env", None) or ():
        found[f"{section}.extraEnvs", variable["name"]] = variable
    mounts = container.pop("volumeMounts", None) or ()
    for volume in spec.pop("volumes", None) or ():
        field = f"{section}.extraVolumes" if component != "etcd" and "hostPath" in volume else ""
        found[field, f"the volume {volume['name']}"] = volume, [m for m in mounts if m["name"] == volume["name"]]
    found |= {("", f"the container {each['name']}"): each for each in sidecars}
    found |= {("", key): value for key, value in container.items()}
    found |= {("", f"spec.{key}"): value for key, value in spec.items()}
    for kind in ("label", "annotation"):
        marks = dig(pod, "metadata", f"{kind}s", default={})
        found |= {("", f"the {kind} {key}"): value for key, value in marks.items() if key != RESTARTED}
    return {key: value for key, value in found.items() if value not in (None, {}, [])}


def patched_kubelet_fields(patches: Mapping[str, str]) -> Json:
    """The top-level fields of the KubeletConfiguration that patches touch, with the values given for them."""
    found: Json = {}
    for name, text in sorted(patches.items()):
        for patch in patches_in(text) if name.startswith("kubeletconfiguration") else ():
            if isinstance(patch, list):
                found |= {f"{dig(each, 'path')}/".split("/")[1]: dig(each, "value") for each in patch}
            elif isinstance(patch, dict):
                found |= patch
    return found


def check_kubelet_config(
    node: str, actual: Json, shared: Json, patched: Iterable[str], is_refused: IsRefused = lambda _: False
) -> Iterator[Finding]:
    """`shared` is the ConfigMap's. kubeadm writes out unset fields as zeros, and adds more of them in each release."""
    own = {*_SET_FOR_EACH_NODE, *patched}
    if actual.get("resolvConf") == _SYSTEMD_RESOLVED:
        own.add("resolvConf")
    where = f"/var/lib/kubelet/config.yaml on {node}"
    subject = f"{node}/kubelet"
    gone = {*in_configuration(KUBELET, "", actual)} - {*in_configuration(KUBELET, "", shared)}
    if "featureGates" not in own and gone and all(map(is_refused, gone)):
        own.add("featureGates")
        yield _dropping(subject, ["featureGates"], where)
    lost = [key for key, value in actual.items() if key not in own and _differs(value, shared.get(key))]
    absent = [key for key, value in shared.items() if key not in own and _is_missing(value, actual.get(key))]
    lost += [key for key in absent if key in _ALWAYS_WRITTEN and key not in lost]
    if lost:
        text = (
            f"kubeadm will replace {some(lost, _MOST_NAMED)} in {where} by what the ConfigMap "
            f"kube-system/kubelet-config says. To keep that, set it there, or in a patch kubeletconfiguration.yaml in "
            f"{_PATCHES}."
        )
        yield Finding(check="hand-edits", subject=subject, text=text)
    # Someone may have taken these out of the node's file, or put them into the ConfigMap for this upgrade to apply.
    if added := set(absent) - set(lost):
        text = f"kubeadm will add {some(added, _MOST_NAMED)} to {where}, from the ConfigMap kube-system/kubelet-config."
        yield Finding(check="hand-edits", subject=subject, text=text, blocking=False)


def _is_missing(shared: Any, actual: Any) -> bool:
    if isinstance(shared, dict):
        return any(_is_missing(value, dig(actual, key)) for key, value in shared.items())
    return actual is None and _differs(shared, None)


def _differs(actual: Any, shared: Any) -> bool:
    if isinstance(actual, dict):
        return any(_differs(value, dig(shared, key)) for key, value in actual.items())
    # False is no zero here: failSwapOn and its like default to true.
    is_zero = actual is not False and actual in (None, 0, "0", "0s", "", [])
    return bool(actual != shared) and not (is_zero and shared is None)


def check_kubelet_file(action: Preflight, work: Work) -> list[Finding]:
    file = work.host.path(kubelet.CONFIG)
    if not action.kubelet_config or not file.exists():
        return []
    patched = patched_kubelet_fields(action.patches)
    actual = mapping_in(file.read_text())
    return list(check_kubelet_config(action.node, actual, action.kubelet_config, patched, _edit_is_refused(action)))


def check_folder(action: Preflight, work: Work) -> list[Finding]:
    """kubeadm knows a component only by its file's name, and the kubelet only by what is in the file."""
    host = work.host
    ours = {name: static_pods.manifest_of(name) for name in (*COMPONENTS, "etcd")}
    rivals = static_pods.rivals(host, [*ours.values(), *certificates.other_readers(host, LEAVES).values()])
    texts = [f"On {action.node}, {each}. Move the copy out of {MANIFESTS}." for each in rivals]
    elsewhere = {pod["metadata"]["name"]: file for file, pod in static_pods.read_all(host).items()}
    for name, file in ours.items():
        if not static_pods.read(host, file) and (name in COMPONENTS or name in elsewhere):
            fix = f"Rename {elsewhere[name]}" if name in elsewhere else "Put it back"
            texts.append(f"kubeadm cannot upgrade {action.node} without a pod in {file}. {fix}.")
    return [Finding(check="manifests", subject=action.node, text=text) for text in texts]


async def check_manifests(action: Preflight, work: Work) -> list[Finding]:
    """Compares each manifest with what the installed kubeadm renders. A newer kubeadm would differ by itself."""
    actual = {name: static_pods.read(work.host, static_pods.manifest_of(name)) for name in (*COMPONENTS, "etcd")}
    actual = {name: pod for name, pod in actual.items() if pod}
    if "etcd" in action.images.unused:
        actual.pop("etcd", None)
    running = pod_version(actual["kube-apiserver"]) if "kube-apiserver" in actual else None
    if not running or not action.cluster_config:
        return []
    try:
        own = Version.find(await work.probe(action.binary("kubeadm"), "version", "-o", "short"))
        rendered = await _render(action, work, actual, running)
    except ActionFailed as error:
        why = last_lines(error.output, 2, 300) or str(error)
        text = f"Cannot look for hand edits on {action.node} ({why}). Compare with `kubeadm upgrade diff` yourself."
        return [Finding(check="hand-edits", subject=action.node, text=text, blocking=False)]
    found: list[Finding] = []
    for name, pod in actual.items():
        same = bool(own and own.minor == running.minor)
        requested = requested_for(name, action.cluster_config, action.patches)
        found += check_manifest(
            action.node,
            name,
            pod,
            rendered[name],
            same_kubeadm=same,
            requested=requested,
            is_refused=_edit_is_refused(action),
        )
    return found


def _edit_is_refused(action: Preflight) -> IsRefused:
    return partial(is_refused, [*map(Version.parse, action.versions)], action.images)


async def _render(action: Preflight, work: Work, actual: dict[str, Json], running: Version) -> dict[str, Json]:
    host = work.host
    folder = work.note_file("render")
    cluster = action.cluster_config | {"kubernetesVersion": str(running)}
    init: Json = {
        "apiVersion": cluster["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": _endpoint(actual["kube-apiserver"]),
        # Naming a socket keeps kubeadm from looking for one. No manifest mentions it.
        "nodeRegistration": {"name": action.node, "criSocket": "unix:///run/unused.sock"},
    }
    try:
        _, patches_dir = write_files(action, host, folder)
        init |= {"patches": {"directory": patches_dir}} if action.patches else {}
        host.write(f"{folder}/init.yaml", yaml.safe_dump_all([init, cluster]).encode())
        host.path(f"{folder}/out").mkdir(exist_ok=True)
        # kubeadm copies its own *_proxy variables into manifests, and the upgrade will not have the agent's.
        kubeadm = ("env", "-i", f"PATH={USUAL_PATH}", f"KUBEADM_INIT_DRYRUN_DIR={folder}/out", action.binary("kubeadm"))
        for phase in (("control-plane", "all"), *([("etcd", "local")] if "etcd" in actual else [])):
            await work.probe(*kubeadm, "init", "phase", *phase, "--dry-run", f"--config={folder}/init.yaml")
        # Older releases write into a folder of their own in there.
        found = {file.stem: mapping_in(file.read_text()) for file in host.path(f"{folder}/out").rglob("*.yaml")}
    finally:
        shutil.rmtree(host.path(folder), ignore_errors=True)
    if missing := actual.keys() - found.keys():
        raise ActionFailed(f"kubeadm wrote no {min(missing)}.yaml")
    return found


def _endpoint(api_server: Json) -> Json:
    """The API server's address, from the annotation in which an upgrade also finds it."""
    address, _, port = dig(api_server, "metadata", "annotations", _ENDPOINT, default="").rpartition(":")
    if not port.isdigit():
        raise ActionFailed(f"kube-apiserver.yaml lacks the annotation {_ENDPOINT}")
    return {"advertiseAddress": address.strip("[]"), "bindPort": int(port)}
