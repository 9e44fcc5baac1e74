"""The stages of an upgrade, by kubeadm's documentation and the version-skew policy."""

from collections.abc import Mapping, Sequence

from slipway_operator.activities.kubeadm.actions import RELEASED
from slipway_operator.activities.kubeadm.addons import COREDNS, KUBE_PROXY
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.commands import (
    KubeadmEnvironment,
    PrePostSteps,
    check_versions,
    control_plane_ready,
    moves_control_plane,
    verify,
)
from slipway_operator.activities.kubeadm.etcd import finding_for, moves
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.kubeadm.models import GroupSpec, Upgrade
from slipway_operator.activities.kubeadm.rules import Trait, has, most_minors_behind, rules_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL, is_control_plane, kubelet_version
from slipway_operator.core.objects import dig, name_of
from slipway_operator.core.plan import Stage
from slipway_operator.core.text import count, some
from slipway_operator.core.versions import Version, is_minor, suffix_of

MOST_MINORS = 20
_FIELD, _VIA = "spec.upgrade.kubernetesVersion", "slipway.dev/via"


def open_minors(upgrade: Upgrade, running: Version, via: Sequence[str]) -> list[int]:
    """Those for which nobody has named a patch release, so that the mirror is asked."""
    text = upgrade.kubernetes_version
    last = int(text.split(".")[1])
    if upgrade.local or last - running.minor > MOST_MINORS:
        return []
    named = {version.minor for version in map(Version.find, via) if version}
    return [m for m in range(running.minor + 1, last) if m not in named] + ([last] if is_minor(text) else [])


def choose_target(upgrade: Upgrade, latest: Mapping[int, Version]) -> Version:
    text = upgrade.kubernetes_version
    if not is_minor(text):
        return _plain(_FIELD, text)
    found = latest.get(int(text.split(".")[1]))
    if found is None or not str(found).startswith(f"{text}."):
        why = "local asks no mirror" if upgrade.local else f"the mirror serves no stable-{text[1:]}.txt"
        raise BadInput(f"{_FIELD}: cannot tell the latest patch of {text}, since {why}. Name it, as in {text}.3.")
    return found


def choose_hops(
    running: Version, target: Version, via: Sequence[str], latest: Mapping[int, Version], warnings: list[str]
) -> list[Version]:
    """One release for each minor after the running one, ending with the target."""
    named = {version.minor: version for version in (_plain(_VIA, text) for text in via)}
    if stray := [str(version) for version in named.values() if not running.minor <= version.minor < target.minor]:
        raise BadInput(f"{_VIA}: {some(stray)} is not between {running} and {target}. Remove it.")
    known, between = {**latest, **named}, range(running.minor + 1, target.minor)
    guessed = {m: Version(target.major, m, rules_of(m).default_patch) for m in between if m not in known}
    if guessed:
        warnings.append(
            f"The mirror names no latest patch, so this goes by way of {some(map(str, guessed.values()))}, whose "
            f"faults later patches mend. Name better ones with --via or {_VIA}."
        )
    return [*((known | guessed)[minor] for minor in between), target]


def fewest_kubelets(running: Version, hops: Sequence[Version]) -> list[Version]:
    """The hops that must replace a kubelet: the last, and each without which the next would be too far ahead."""
    stops = []
    for hop, following in zip(hops, [*hops[1:], None], strict=True):
        if hop > running and (following is None or following.minor - running.minor > _lag_allowed(following)):
            stops.append(running := hop)
    return stops


def _lag_allowed(version: Version) -> int:
    return most_minors_behind(version) if has(version, Trait.KUBEADM_LONG_SKEW) else 1


def _plain(field: str, text: str) -> Version:
    try:
        version = Version.parse(text)
    except ValueError as error:
        raise BadInput(f"{field}: {error}.") from None
    if suffix := suffix_of(text):
        raise BadInput(
            f"{field}: Slipway cannot order releases by a suffix such as {suffix}, so it does not upgrade to one. "
            f"Use {version}, from a mirror that serves your build under that name, or write a custom workflow."
        )
    return version


def group_by_role(commands: list[Json], *, control_plane: bool, node_filter: str = "All") -> GroupSpec:
    role = {"key": CONTROL_PLANE_LABEL, "operator": "Exists" if control_plane else "DoesNotExist"}
    template = {"spec": {"commands": commands}}
    return GroupSpec.model_validate(
        {"nodeSelector": {"matchExpressions": [role]}, "nodeFilter": node_filter, "template": template}
    )


def control_planes(nodes: Sequence[Json]) -> list[Json]:
    if found := [node for node in nodes if is_control_plane(node)]:
        return found
    raise BadInput(f"No node matches: none has the label {CONTROL_PLANE_LABEL}, or all that do are excluded.")


class UpgradePlanner:
    def __init__(
        self,
        upgrade: Upgrade,
        environment: KubeadmEnvironment,
        everyone: Sequence[Json],
        chosen: Sequence[Json],
        control_plane: ControlPlane,
        warnings: list[str],
    ) -> None:
        self._upgrade, self._environment, self._chosen, self._warnings = upgrade, environment, chosen, warnings
        self._control_plane, self._masters = control_plane, control_planes(everyone)
        self.target = choose_target(upgrade, environment.latest)
        self._kubelets = {name_of(node): _known(kubelet_version(node), node, "kubelet") for node in everyone}
        self._components = {
            name_of(node): _known(control_plane.version_on(name_of(node)), node, "control-plane pods")
            for node in self._masters
        }
        self._newest = max(control_plane.versions())
        self.notes: dict[str, list[str]] = {}

    def stages(self) -> list[Stage]:
        self._refuse_the_impossible()
        self._warn_of_suffixes()
        hops = self._hops()
        if self._upgrade.local and len(hops) > 1:
            raise BadInput(
                f"spec.upgrade.local: a node holds one version's binaries, but this needs {some(map(str, hops))}. "
                f"Upgrade to {hops[0]} first, or drop local."
            )
        if self._upgrade.upgrade_kube_proxy_at_last and not has(hops[0], Trait.PHASES):
            self._warnings.append("Before v1.32 kubeadm cannot put off kube-proxy, and upgrades it when it sees fit.")
        stops = self._kubelet_stops(hops)
        work = {version: stages for version in hops if (stages := self._hop(version, stops))}
        etcd = self._etcd_patches([version for version, stages in work.items() if moves_control_plane(stages, version)])
        for version, patch in etcd.items():
            work[version].insert(0, self._etcd_stage(version, patch))
        involved = {node for stages in work.values() for stage in stages for node in stage.nodes}
        masters = [name for name in self._components if name in involved]
        everyone = [*masters, *sorted(involved - set(masters))]
        result: list[Stage] = []
        for version, stages in work.items():
            # The first preflight fetches every minor's files. Later ones look again at what the control planes need.
            staged, nodes = ([version], masters or everyone) if result else (list(work), everyone)
            result += [self._environment.preflight(version, staged, nodes, etcd, local=self._upgrade.local), *stages]
            files = self._files(version, etcd.get(version))
            self.notes[f"Files and images for {version}, fetched before the first cordon"] = files
        return result

    def _etcd_patches(self, hops: Sequence[Version]) -> dict[Version, Version]:
        """The hops that move etcd to a minor for which it needs a later patch first, each with that patch."""
        running, environment = self._control_plane.oldest_etcd, self._environment
        path = [(hop, environment.images.etcd_of(hop)) for hop in hops]
        return {
            move.release: move.patch
            for move in (moves(running, path) if running else ())
            if move.patch and not is_ignored(finding_for(move.patch), environment.options.ignore_findings)
        }

    def _etcd_stage(self, version: Version, patch: Version) -> Stage:
        behind = {node for node, (running, _) in self._control_plane.etcd.items() if running < patch}
        # Upstream has no command for this work, so its tasks show the one that stands for nothing.
        group = group_by_role([{"pass": {}}], control_plane=True)
        nodes = [node for node in self._masters if name_of(node) in behind]
        return self._environment.upgrade_etcd(version, patch, group, nodes)

    def _kubelet_stops(self, hops: Sequence[Version]) -> dict[str, list[Version]]:
        """For each worker, the hops at which it is drained and gets a new kubelet."""
        running = {name_of(node): self._kubelets[name_of(node)] for node in self._chosen if not is_control_plane(node)}
        every = {node: [hop for hop in hops if hop > version] for node, version in running.items()}
        fewest = {node: fewest_kubelets(version, hops) for node, version in running.items()}
        if jumping := [node for node, stops in every.items() if stops and stops[0].minor - running[node].minor > 1]:
            self._warnings.append(
                f"The control plane is several minors ahead of {some(jumping)}, so kubeadm may have to skip some "
                "there. Its skew policy does not promise that this works. Try one node first, with --canary 1."
            )
        if self._environment.options.drain_once:
            return fewest
        drains, least = (sum(map(len, stops.values())) for stops in (every, fewest))
        if least < drains:
            self._warnings.append(
                f"This drains workers at every minor, {count(drains, 'time')} in all. "
                f"With --drain-once, or slipway.dev/drain-once, it would be {count(least, 'time')}."
            )
        return every

    def _warn_of_suffixes(self) -> None:
        reported = {name_of(node): dig(node, "status", "nodeInfo", "kubeletVersion") for node in self._chosen}
        if same := [
            f"{n} ({text})" for n, text in reported.items() if suffix_of(text) and self._kubelets[n] == self.target
        ]:
            self._warnings.append(
                f"Slipway counts {some(same)} as {self.target} already. Use a later patch to move on."
            )

    def _files(self, version: Version, etcd: Version | None) -> list[str]:
        environment = self._environment
        if self._upgrade.local:
            files = [f"{name}, already on each node" for name in RELEASED]
        else:
            kinds = {dig(node, "status", "nodeInfo", "architecture", default="amd64") for node in self._chosen}
            folders = [f"{environment.release_url}/{version}/bin/linux/{kind}" for kind in sorted(kinds)]
            files = [f"{folder}/{name} and its .sha256" for folder in folders for name in RELEASED]
            if environment.uses_packages:
                source = environment.options.package_repository or "the node's own repository"
                files.append(f"instead, where apt or dnf installed the kubelet: those three packages, from {source}")
        return [*files, *environment.images.describe(str(version), environment.etcd_tag(etcd) if etcd else "")]

    def _refuse_the_impossible(self) -> None:
        field, target, options = "spec.upgrade.kubernetesVersion", self.target, self._environment.options
        running = [(self._newest, "the control plane")]
        running += [(version, f"the kubelet on {node}") for node, version in self._kubelets.items()]
        newest, who = max(running, key=lambda each: each[0])
        if newest > target:
            raise BadInput(f"{field}: {target} would be a downgrade, since {who} runs {newest}. Use {newest} or later.")
        if target.major != newest.major or target.minor - newest.minor > MOST_MINORS:
            raise BadInput(f"{field}: {target} is too far from {newest}, which the cluster runs. Check the version.")
        left_out = self._kubelets.keys() - {name_of(node) for node in self._chosen}
        if masters := [node for node in self._components if node in left_out and self._components[node] < target]:
            if options.selector:
                raise BadInput(
                    f"selector: the control plane {some(masters)} must reach {target} before any worker. "
                    "Upgrade it first, with --control-plane-only."
                )
            raise BadInput(f"exclude: the control plane {some(masters)} cannot be left behind. Exclude only workers.")
        allowed = most_minors_behind(target)
        if behind := [node for node in left_out if target.minor - self._kubelets[node].minor > allowed]:
            option = (
                "control-plane-only" if options.control_plane_only else "selector" if options.selector else "exclude"
            )
            raise BadInput(f"{option}: {some(behind)} would be over {allowed} minors behind {target}. Include them.")

    def _hops(self) -> list[Version]:
        """One minor at a time, starting by finishing the minor that the control plane has reached."""
        newest, target = self._newest, self.target
        hops = choose_hops(newest, target, self._environment.options.via, self._environment.latest, self._warnings)
        lagging = [*self._components.values(), *(self._kubelets[name_of(node)] for node in self._chosen)]
        unfinished = any(version.minor < newest.minor for version in lagging)
        unfinished = unfinished or (self._control_plane.configured or newest).minor < newest.minor
        return [newest, *hops] if unfinished and newest.minor < target.minor else hops

    def _hop(self, version: Version, stops: Mapping[str, Sequence[Version]]) -> list[Stage]:
        """Every API server reaches a version before any kubelet does.

        kubeadm runs at every minor even on a worker that keeps its kubelet, since it may cross only one at a time.
        """
        defer = self._upgrade.upgrade_kube_proxy_at_last
        at = {"kubernetesVersion": str(version)}
        kubeadm = {"upgradeKubeadm": at | {"local": self._upgrade.local}}
        apply = {"kubeadmUpgradeApply": at | {"skipKubePorxy": defer}}
        join: Json = {"kubeadmUpgradeNode": {}}
        kubelet: list[Json] = [
            {"kubectlDrain": {}},
            {"upgradeKubeletAndKubeactl": at | {"local": self._upgrade.local}},
            {"kubectlUncordon": {}},
        ]
        first, others, proxy = self._to_run_kubeadm(version)
        behind = [node for node in self._chosen if self._kubelets[name_of(node)] < version]
        masters = [node for node in behind if is_control_plane(node)]
        workers = [node for node in behind if version in stops.get(name_of(node), ())]
        staying = [node for node in behind if name_of(node) in stops and version not in stops[name_of(node)]]
        ready = [control_plane_ready(version)]
        dns_is_up = any(addon.name == COREDNS and addon.is_rolled_out for addon in self._environment.addons)
        done = [verify(version, dns_is_up=dns_is_up)]
        part = "addons" if self._control_plane.is_applied(version) else "cluster"
        applying = PrePostSteps(
            [check_versions(part, version), self._environment.back_up(version, etcd=True)],
            ready if others or proxy else ready + done,
        )
        joining = PrePostSteps(
            [check_versions("control-plane", version), self._environment.back_up(version, etcd=False)],
            ready if proxy else ready + done,
            skips_addons=has(version, Trait.PHASES),
            defer_kube_proxy=defer,
        )
        restarting = PrePostSteps([check_versions("kubelet", version)])
        groups: list[tuple[str, str, list[Json], list[Json], PrePostSteps]] = [
            ("01", "upgrade-apply", first, [kubeadm, apply], applying),
            ("02", "upgrade-cp", others, [kubeadm, join], joining),
            ("02", "upgrade-cp-kubelet", masters, kubelet, restarting),
            ("03", "upgrade-kube-proxy", proxy, [{"kubeadmUpgradeKubeProxy": at}], PrePostSteps(after=done)),
            ("04", "upgrade-worker-kubeadm", staying, [kubeadm, join], restarting),
            ("04", "upgrade-worker", workers, [kubeadm, join, *kubelet], restarting),
        ]
        stages = []
        for order, step, nodes, commands, extra in groups:
            if nodes:
                node_filter = "Head" if order in ("01", "03") else "Tail" if step == "upgrade-cp" and first else "All"
                group = group_by_role(commands, control_plane=order != "04", node_filter=node_filter)
                stages.append(self._environment.stage(f"{version}-{order}", step, group, nodes, extra=extra))
        return stages

    def _to_run_kubeadm(self, version: Version) -> tuple[list[Json], list[Json], list[Json]]:
        """The control planes for `upgrade apply`, for `upgrade node`, and for a kube-proxy that was put off.

        kubeadm replaces the pods first, and may fail before the kubelet's files or the addons. So it runs again
        where the kubelet is still old, and for addons that are behind.
        """
        masters = [node for node in self._chosen if is_control_plane(node)]
        furthest = sorted(masters, key=lambda node: self._components[name_of(node)] < version)[:1]
        lagging = [node for node in masters if self._components[name_of(node)] < version]
        unfinished = [node for node in masters if node in lagging or self._kubelets[name_of(node)] < version]
        stale = {addon.name for addon in self._environment.addons if addon.is_behind(version)}
        unmanaged = {addon.name for addon in self._environment.addons if not addon.is_managed}
        defer = self._upgrade.upgrade_kube_proxy_at_last and KUBE_PROXY not in unmanaged
        left_to_apply = stale - {KUBE_PROXY} if defer and has(version, Trait.PHASES) else stale
        again = left_to_apply and not (lagging and has(version, Trait.ADDONS_LAST))
        first = furthest if again or not self._control_plane.is_applied(version) else []
        others = [node for node in unfinished if node not in first]
        return first, others, furthest if defer and (first or others or stale) else []


def _known(version: Version | None, node: Json, what: str) -> Version:
    if version is None:
        raise BadInput(f"Cannot tell the version of the {what} on {name_of(node)}. Repair or remove that node first.")
    return version
