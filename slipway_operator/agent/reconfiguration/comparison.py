"""What this node's kubeadm makes of a new configuration, beside what the node runs."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from slipway_operator.activities.kubeadm.adopted import edit_name
from slipway_operator.activities.kubeadm.certificates import AUTHORITIES, LEAVES
from slipway_operator.activities.kubeadm.cluster import with_tag
from slipway_operator.activities.kubeadm.findings import Finding, is_ignored
from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.activities.reconfigure.actions import CERTIFICATES, Change, Configuration, OnConfiguration
from slipway_operator.activities.reconfigure.showing import change_text
from slipway_operator.agent import adopted, edits
from slipway_operator.agent.actions.certificates import parse_certificate, read_certificate
from slipway_operator.agent.checks.hand_edits import tell_overridden
from slipway_operator.agent.edit_patches import overridden, refitted, unpatched
from slipway_operator.agent.reconfiguration.names import SANS, adopted_for, configured
from slipway_operator.agent.rendering import Renderer, certificates_dir
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, merged
from slipway_operator.core.text import some
from slipway_operator.core.trial import pod_version

_PLAIN = ("-", "the volume ", "the label ", "resources", "ports", "spec.priority")
"""The settings of a pod whose values may be shown. A variable, a probe or a sidecar can hold anything."""
_AT_JOIN = tuple(f"{flag}=" for flag in edits.ONLY_AT_JOIN)


class Reissue(NamedTuple):
    names: frozenset[str]
    expires: datetime
    """That of the present certificate."""


@dataclass
class Comparison:
    work: Work
    action: OnConfiguration
    running: dict[str, Json] = field(init=False)
    """The static pods as they are."""
    changes: dict[str, list[Change]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    adopted: dict[str, dict[str, str]] = field(default_factory=dict)
    """What becomes of adopted patches, by component and setting."""
    kept: dict[str, str] | None = None
    """The adopted patches afterwards, if they change."""
    # What is to be, for the components that change.
    pods: dict[str, Json] = field(default_factory=dict)
    kubelet: Json = field(default_factory=dict)
    certificates: dict[str, Reissue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.running = edits.running_pods(self.work.host) if self.action.control_plane else {}
        if dig(self.action.new.cluster, "etcd", "external"):  # A static pod of that name is then not kubeadm's.
            self.running.pop("etcd", None)

    def renderer(self, configuration: Configuration) -> Renderer:
        cluster = configuration.cluster
        if "etcd" in self.running:  # etcd has a version of its own, by which kubeadm chooses its flags.
            tag = _image(self.running["etcd"]).partition("@")[0].rpartition("/")[2].partition(":")[2]
            cluster = merged(cluster, {"etcd": {"local": {"imageTag": tag}}})
        return Renderer(self.work, self.action.binary("kubeadm"), self.action.node, cluster, configuration.patches)

    async def compare(self) -> None:
        await self._add_adopted_patches()
        new = self.action.new
        wanted = set(self.action.components)
        if self.action.control_plane and wanted - {KUBELET}:
            await self._require_control_plane()
        # A worker node's kubeadm may be too old to know all of kube-proxy's fields.
        proxy = new.proxy if self.running else {}
        await self.renderer(new).validate(self.running, _without_blanks(new.kubelet), proxy)
        if wanted & self.running.keys():
            await self._compare_pods(wanted)
        if CERTIFICATES in wanted and self.running:
            await self._compare_certificates()
        if KUBELET in wanted:
            await self._compare_kubelet()

    async def _add_adopted_patches(self) -> None:
        """The new configuration gets those that are not dropped, fitted to any value that they now override."""
        action = self.action
        stored = adopted.read(self.work.host)
        documents = []
        for each in adopted.documents_in(stored):
            name = edit_name(each.component, each.setting)
            is_named = is_ignored(name, action.drop_edits) or is_ignored(f"{action.node}/{name}", action.drop_edits)
            if is_named and each.component in action.components:
                self.adopted.setdefault(each.component, {})[each.setting] = "its adopted patch is dropped"
            else:
                documents.append(each)
        relevant = adopted.files_of(each for each in documents if each.component in action.components)
        renderer = self.renderer(action.new.but(patches=action.new.patches | relevant))
        if held_back := await overridden(renderer, self.running, action.new.kubelet, action.asked):
            written = await unpatched(renderer, self.running, action.new.kubelet)
            stale = [each for each in documents if (each.component, each.setting) in held_back]
            documents = [each for each in documents if each not in stale] + refitted(stale, written)
        for component, setting in held_back:
            self.adopted.setdefault(component, {})[setting] = "keeps the value of its adopted patch"
        self.findings = list(tell_overridden(action.node, held_back))
        self.kept = adopted.files_of(documents) if self.adopted else None
        self.action = action.but(
            old=action.old.but(patches=action.old.patches | stored),
            new=action.new.but(patches=action.new.patches | (stored if self.kept is None else self.kept)),
        )

    async def _require_control_plane(self) -> None:
        if not self.running:
            raise ActionFailed("kube-apiserver.yaml is missing, or its image's tag names no version")
        own = await self.renderer(self.action.new).version()
        version = pod_version(self.running["kube-apiserver"])
        if not own or not version or own.minor != version.minor:
            raise ActionFailed(
                f"kubeadm is {own} here, and would not write the right files for a control plane at {version}. "
                "Finish the upgrade, or install the control plane's own kubeadm"
            )

    async def _compare_pods(self, wanted: set[str]) -> None:
        renderer = self.renderer(self.action.new)
        written = await edits.render(renderer, self.running)
        rendered = {name: _for_this_node(written[name], pod) for name, pod in self.running.items()}
        self.warnings += [
            f"{name} keeps its image. The next upgrade takes it from {with_tag(_image(written[name]), '')[:-1]}."
            for name, pod in self.running.items()
            if name in wanted and with_tag(_image(pod), "") != with_tag(_image(written[name]), "")
        ]

        def compared(pods: Mapping[str, Json]) -> dict[str, list[edits.Edit]]:
            each = {name: edits.pod_edits(name, pod, rendered[name], same_kubeadm=True) for name, pod in pods.items()}
            return {name: differences for name, differences in each.items() if differences and name in wanted}

        found = compared(self.running)
        if any(each.have and not each.name.startswith("-") for differences in found.values() for each in differences):
            found = compared(await edits.as_kubeadm_spells(renderer, self.running))
        by_hand = await edits.manifest_edits(self.renderer(self.action.old), self.running) if found else []
        edited = {(each.component, each.name) for each in by_hand if not each.pending}
        for name, differences in found.items():
            self.changes[name] = [_pod_change(each, (name, each.name) in edited) for each in differences]
            self.pods[name] = rendered[name]

    async def _compare_kubelet(self) -> None:
        old = self.action.old
        new = self.action.new
        actual = edits.running_kubelet(self.work.host)
        if not actual or not new.kubelet:
            raise ActionFailed("the kubelet's config.yaml, or the ConfigMap kubelet-config, holds no configuration")
        rendered = await self.renderer(new).kubelet_config(_without_blanks(new.kubelet))
        # An older kubelet does not know all the fields that a newer kubeadm spells out.
        rendered = _without_blanks(rendered) | {key: value for key, value in rendered.items() if key in actual}
        resolvers = {each.get("resolvConf") for each in (actual, rendered)}
        if resolvers == {None, edits.SYSTEMD_RESOLVED} and "resolvConf" not in old.kubelet | new.kubelet:
            # kubeadm chose this by what the node ran when it joined.
            rendered = {key: value for key, value in rendered.items() if key != "resolvConf"}
            rendered |= {key: value for key, value in actual.items() if key == "resolvConf"}
        patch = edits.kubelet_patch(actual, rendered)
        by_hand = edits.kubelet_edits(actual, old.kubelet, self.renderer(old).patches)
        edited = {each.name for each in by_hand if not each.pending}
        if patch:
            self.kubelet = rendered
            self.changes[KUBELET] = [
                Change(
                    setting=path[0],
                    text=change_text(".".join(path), dig(actual, *path), dig(rendered, *path)),
                    hand_edit=path[0] in edited,
                )
                for path in _paths(patch)
            ]

    async def _compare_certificates(self) -> None:
        """A name that was added by hand outlives every renewal, so it stays unless the ConfigMap is being enforced."""
        host = self.work.host
        folder = certificates_dir(self.action.new.cluster)
        is_enforced = self.action.old == self.action.new and not self.action.from_a_file
        after = await configured(self.renderer(self.action.new), self.running)
        before = after
        if self.action.old.cluster != self.action.new.cluster:
            before = await configured(self.renderer(self.action.old), self.running)
        for name in (name for name in SANS if LEAVES[name].reader in self.running):
            stem, authority, _ = LEAVES[name]
            present = read_certificate(host, f"{folder}/{stem}.crt")
            by_hand = present.names - before[stem] - adopted_for(name, self.action.old.patches)
            kept = present.names & adopted_for(name, self.action.new.patches)
            names = after[stem] | kept | (frozenset() if is_enforced else by_hand)
            if names == present.names:
                continue
            if not host.path(key := f"{folder}/{AUTHORITIES[authority]}.key").exists():
                if asked := after[stem] - before[stem] - present.names:
                    raise ActionFailed(
                        f"an external CA signs {name}, since there is no {key}. Have that CA issue a certificate that "
                        f"also names {some(asked)}, and put it in {folder}/{stem}.crt first"
                    )
                self.warnings.append(f"{name} differs in {some(names ^ present.names)}, but an external CA signs it.")
                continue
            self.certificates[name] = Reissue(names, present.expires)
            self.changes.setdefault(CERTIFICATES, []).extend(
                Change(
                    setting=each,
                    text=f"{name}: {'gains' if each in names else 'loses'} {each}",
                    hand_edit=each in by_hand,
                )
                for each in sorted(names ^ present.names)
            )

    async def issue(self, name: str) -> dict[str, bytes]:
        """The key and the certificate, by file. One that was long-lived stays so."""
        renderer = self.renderer(self.action.new)
        stem, authority, _ = LEAVES[name]
        names, expires = self.certificates[name]
        setting: Any = sorted(names)
        for key in reversed(SANS[name]):
            setting = {key: setting}
        renderer = replace(renderer, cluster=merged(renderer.cluster, setting))
        certificate, private = (await renderer.certificates(self.running, name, AUTHORITIES[authority]))[stem]
        if parse_certificate(certificate).expires < expires - timedelta(days=1):
            if "certificateValidityPeriod" not in renderer.cluster:
                raise ActionFailed(f"kubeadm cannot issue {name} for as long as it has left, until {expires:%Y-%m-%d}")
            left = {"certificateValidityPeriod": f"{(expires - datetime.now(UTC)) // timedelta(hours=1) + 1}h"}
            renderer = replace(renderer, cluster=renderer.cluster | left)
            certificate, private = (await renderer.certificates(self.running, name, AUTHORITIES[authority]))[stem]
        folder = certificates_dir(renderer.cluster)
        return {f"{folder}/{stem}.key": private, f"{folder}/{stem}.crt": certificate}


def _image(pod: Json) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def _for_this_node(rendered: Json, running: Json) -> Json:
    """The pod keeps its image, and etcd keeps the flags with which it joined."""
    pod = deepcopy(rendered)
    new = pod["spec"]["containers"][0]
    old = running["spec"]["containers"][0]
    new["image"] = old["image"]
    if joined := [word for word in old.get("command", ()) if str(word).startswith(_AT_JOIN)]:
        place = next((at for at, word in enumerate(new["command"]) if word.startswith(_AT_JOIN)), len(new["command"]))
        new["command"] = [word for word in new["command"] if not word.startswith(_AT_JOIN)]
        new["command"][place:place] = joined
    return pod


def _pod_change(edit: edits.Edit, hand_edit: bool) -> Change:
    def shown(value: Any) -> Any:
        if value is None or not edit.name.startswith("-"):
            return value
        return " and ".join(word.partition("=")[2] if "=" in word else "true" for word in value)

    secret = not edit.name.startswith(_PLAIN)
    text = change_text(edit.name, shown(edit.have), shown(edit.want), secret=secret)
    return Change(setting=edit.name.removeprefix("the variable "), text=text, hand_edit=hand_edit)


def _without_blanks(config: Json) -> Json:
    """kubeadm spells out unset fields so. Only an empty resolvConf means something."""
    return {key: value for key, value in config.items() if value not in ("", "0s", {}) or key == "resolvConf"}


def _paths(patch: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in sorted(patch.items()):
        yield from ((key, *path) for path in _paths(value)) if isinstance(value, dict) else [(key,)]
