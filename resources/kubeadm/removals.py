"""What a release would die of: settings that it has removed, and gates that it has locked to the other value."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from resources.kubeadm.findings import Finding
from resources.kubeadm.images import Images
from resources.kubeadm.refused import ETCD_FLAGS, REFUSED, Refused
from resources.kubeadm.rules import MINORS, rules_of
from resources.kubeadm.settings import API, FLAG, GATE, PLUGIN, Setting
from resources.model import Json
from resources.text import some
from resources.versions import Version


def check_releases(hops: Sequence[Version], cluster: Json) -> list[Finding]:
    """`cluster` is the ClusterConfiguration."""
    found, gates = [], cluster.get("featureGates")
    for hop in hops:
        for gate in rules_of(hop.minor).removed_gates:
            if isinstance(gates, dict) and gate in gates:
                text = (
                    f"kubeadm {hop} refuses the feature gate {gate}. "
                    "Remove it from featureGates in the ConfigMap kube-system/kubeadm-config."
                )
                found.append(Finding(check="kubeadm", subject=gate, text=text))
    if hops[-1].minor > max(MINORS):
        text = (
            f"This Slipway knows the rules of releases up to v1.{max(MINORS)}, so it cannot tell what {hops[-1]} "
            "refuses. Use a newer Slipway, or read the later release notes and accept this finding."
        )
        found.append(Finding(check="release", subject=str(hops[-1]), text=text))
    return found


def check_settings(
    settings: Iterable[Setting], hops: Sequence[Version], images: Images, *, node: str = ""
) -> list[Finding]:
    """`hops` are the releases still to come. `node` is given for settings that are in that node's own files."""
    places: dict[tuple[Setting, Version], set[str]] = {}
    for setting in settings:
        if hop := next((hop for hop in hops if _refuses(hop, setting, images)), None):
            places.setdefault((setting._replace(place="", on=None), hop), set()).add(setting.place)
    found = []
    for (setting, hop), where in places.items():
        is_etcd = setting.component == "etcd"
        program = f"The etcd that {hop} brings" if is_etcd else f"{setting.component} {hop}"
        name = f"--{setting.name}" if setting.kind == FLAG else setting.name
        text = f"{program} does not start with the {setting.kind} {name} in {some(where)}."
        if not _refuses(hop, setting, images):  # The setting has no value here, so a gate that is only locked passes.
            text += " That release locks the gate to the other value."
        # An etcd flag may stay until its own hop, since an earlier etcd may not know its successor.
        blocking = not is_etcd or hop == hops[0]
        text += " Remove or replace it" if is_etcd else " Remove it"
        text += " there." if blocking else f" there when the upgrade stops for it, before {hop}."
        subject = f"{node or setting.component}/{setting.name}"
        found.append(Finding(check="removed-settings", subject=subject, text=text, blocking=blocking))
    return found


def is_refused(hops: Sequence[Version], images: Images, setting: Setting) -> bool:
    return any(_refuses(hop, setting, images) for hop in hops)


def _refuses(release: Version, setting: Setting, images: Images) -> bool:
    if setting.component == "etcd":
        etcd = images.etcd_of(release)
        lists = [names for line, names in ETCD_FLAGS.items() if etcd and etcd[:2] >= line and setting.kind == FLAG]
    else:
        lists = [_names(refused, setting) for minor, refused in REFUSED.items() if minor <= release.minor]
    return any(fnmatchcase(setting.name, name) for names in lists for name in names.split())


def _names(refused: Refused, setting: Setting) -> str:
    if setting.kind == GATE:
        locked = {True: refused.locked_off, False: refused.locked_on, None: ""}[setting.on]
        return f"{refused.gates} {locked}"
    return {
        ("kube-apiserver", FLAG): refused.api_server_flags,
        ("kube-apiserver", PLUGIN): refused.plugins,
        ("kube-apiserver", API): refused.apis,
        ("kube-controller-manager", FLAG): refused.controller_manager_flags,
    }.get((setting.component, setting.kind), "")
