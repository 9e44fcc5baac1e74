"""What the new kubeadm says of this node: its own checks, and how the manifests that it would write differ."""

import re
import shutil
from functools import partial

import yaml

from slipway_operator.activities.kubeadm import hand_edits
from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.certificates import LEAVES, MANIFESTS
from slipway_operator.activities.kubeadm.cluster import COMPONENTS, mapping_in, pod_version
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.removals import is_refused
from slipway_operator.agent import certificates, kubeadm_files, kubelet, static_pods
from slipway_operator.agent.host import USUAL_PATH
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import last_lines, some
from slipway_operator.core.versions import Version

_ERROR = re.compile(r"\[ERROR ([^\]]+)\]: (.{1,400})")
_WARNING = re.compile(r"\[WARNING ([^\]]+)\]: (.{1,600})")
_LOGGED_WARNING = re.compile(r"^W\d{4} \S+ +\d+ (\w+)\.go:\d+\] (.{1,600})", re.MULTILINE)
_ENDPOINT = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"


async def ask_kubeadm(action: Preflight, work: Work, kubeadm: str) -> list[Finding]:
    """Only for the next minor, since kubeadm refuses a cluster that is further behind."""
    config_file, _ = kubeadm_files.write(action, work.host, work.note_file("kubeadm"))
    found: dict[str, Finding] = {}
    for argv in action.kubeadm_checks(kubeadm, config_file):
        work.tell("kubeadm's own checks")
        code, output = await work.host.execute(argv)
        found |= {each.text: each for each in _warnings(action, output)}
        if code:
            return [_refusal(action, output), *found.values()]
    return list(found.values())


def _refusal(action: Preflight, output: str) -> Finding:
    errors = dict(_ERROR.findall(output))
    said = "; ".join(f"{name}: {text}" for name, text in errors.items()) or " ".join(last_lines(output, 4, 600).split())
    way = f", or add {some(errors)} to slipway.dev/ignore-preflight-errors" if errors else ""
    text = f"kubeadm {action.next_version} would refuse to upgrade {action.node} ({said}). Mend that{way}."
    return Finding(check="kubeadm", subject=action.node, text=text)


def _warnings(action: Preflight, output: str) -> list[Finding]:
    """kubeadm also warns of each error that it was told to ignore."""
    ignored = {name.lower() for name in action.ignored_errors}
    return [
        Finding(
            check="kubeadm",
            subject=f"{action.node}/{name}",
            text=f"kubeadm {action.next_version} warns: {text.strip()}",
            blocking=False,
        )
        for name, text in (*_WARNING.findall(output), *_LOGGED_WARNING.findall(output))
        if not {"all", name.lower()} & ignored
    ]


def check_kubelet_config(action: Preflight, work: Work) -> list[Finding]:
    file = work.host.path(kubelet.CONFIG)
    if not action.kubelet_config or not file.exists():
        return []
    patched = hand_edits.patched_kubelet_fields(action.patches)
    actual = mapping_in(file.read_text())
    return list(
        hand_edits.check_kubelet_config(action.node, actual, action.kubelet_config, patched, _edit_is_refused(action))
    )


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
            action.node,
            name,
            pod,
            rendered[name],
            same_kubeadm=same,
            requested=requested,
            is_refused=_edit_is_refused(action),
        )
    return found


def _edit_is_refused(action: Preflight) -> hand_edits.IsRefused:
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
