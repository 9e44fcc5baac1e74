"""Has kubeadm write this node's manifests into a scratch folder, and compares them with those that run."""

import shutil
from functools import partial

import yaml

from agent import certificates, kubeadm_files, kubelet, static_pods
from agent.host import USUAL_PATH
from agent.work import ActionFailed, Work
from resources.kubeadm import hand_edits
from resources.kubeadm.actions import Preflight
from resources.kubeadm.certificates import LEAVES, MANIFESTS
from resources.kubeadm.cluster import COMPONENTS, mapping_in, pod_version
from resources.kubeadm.findings import Finding
from resources.kubeadm.removals import is_refused
from resources.model import Json
from resources.objects import dig
from resources.text import last_lines
from resources.versions import Version

_ENDPOINT = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"


def check_kubelet_config(action: Preflight, work: Work) -> list[Finding]:
    file = work.host.path(kubelet.CONFIG)
    if not action.kubelet_config or not file.exists():
        return []
    patched = hand_edits.patched_kubelet_fields(action.patches)
    actual = mapping_in(file.read_text())
    return list(hand_edits.check_kubelet_config(action.node, actual, action.kubelet_config, patched, _refusal(action)))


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
    """The installed kubeadm does it, because a newer one would differ in ways of its own."""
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
        requested = hand_edits.requested_for(name, action.cluster_config, action.patches)
        found += hand_edits.check_manifest(
            action.node, name, pod, rendered[name], same_kubeadm=same, requested=requested, is_refused=_refusal(action)
        )
    return found


def _refusal(action: Preflight) -> hand_edits.IsRefused:
    return partial(is_refused, [*map(Version.parse, action.versions)], action.images)


async def _render(action: Preflight, work: Work, actual: dict[str, Json], running: Version) -> dict[str, Json]:
    host, folder = work.host, work.note_file("render")
    cluster = action.cluster_config | {"kubernetesVersion": str(running)}
    init: Json = {
        "apiVersion": cluster["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": _endpoint(actual["kube-apiserver"]),
        # Naming a socket keeps kubeadm from looking for one. No manifest mentions it.
        "nodeRegistration": {"name": action.node, "criSocket": "unix:///run/unused.sock"},
    }
    try:
        _, patches_dir = kubeadm_files.write(action, host, folder)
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
    """An upgrade takes it from this annotation too."""
    address, _, port = dig(api_server, "metadata", "annotations", _ENDPOINT, default="").rpartition(":")
    if not port.isdigit():
        raise ActionFailed(f"kube-apiserver.yaml lacks the annotation {_ENDPOINT}")
    return {"advertiseAddress": address.strip("[]"), "bindPort": int(port)}
