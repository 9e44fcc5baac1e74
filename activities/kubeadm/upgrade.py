"""Plans an upgrade, by kubeadm's documentation and the version-skew policy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slipway_operator.activities.kubeadm import steps
from slipway_operator.activities.kubeadm.actions import RELEASED, Preflight
from slipway_operator.activities.kubeadm.addons import COREDNS, KUBE_PROXY
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.etcd import finding_for, moves
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.kubeadm.models import Upgrade
from slipway_operator.activities.kubeadm.rules import Trait, has, most_minors_behind, rules_of
from slipway_operator.activities.kubeadm.steps import (
    CONTROL_PLANE_BEFORE,
    CONTROL_PLANES,
    WORKERS,
    KubeadmEnvironment,
    KubeadmStep,
    group_of,
    prepared_ahead,
    stage_of,
)
from slipway_operator.activities.kubeadm.trial import refuse_if_committed, why_committed
from slipway_operator.activities.kubeadm.way_back import switch_back
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL, architecture_of, is_control_plane, kubelet_version
from slipway_operator.core.objects import dig, name_of
from slipway_operator.core.plan import Blueprint, Stage, Trial
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.text import count, format_duration, some
from slipway_operator.core.versions import Version, is_minor, suffix_of

MOST_MINORS = 20
_FIELD = "spec.upgrade.kubernetesVersion"
_VIA = "slipway.dev/via"
PREFLIGHT_STAGE = "00-preflight"
TRIAL_STAGE = "00-trial"
RECHECK_STAGE = "00-commit-preflight"
ETCD_STAGE = "00-upgrade-etcd"
APPLY_STAGE = "01-upgrade-apply"
FOLLOW_STAGE = "02-upgrade-cp"


def stage_named(plan: Blueprint, version: Version, name: str) -> Stage | None:
    return next((stage for stage in plan.stages if stage.name == f"{version}-{name}"), None)


class Hop(NamedTuple):
    """One release on the way to the target, and the nodes that need each part of it."""

    version: Version
    applying: list[Json]
    """The control plane that runs `upgrade apply`, if one must."""
    following: list[Json]
    """The control planes that run `upgrade node`."""
    kube_proxy: list[Json]
    """The control plane that upgrades a kube-proxy which was put off."""
    control_plane_kubelets: list[Json]
    workers_keeping_kubelets: list[Json]
    workers: list[Json]

    @property
    def nodes(self) -> list[Json]:
        control_planes = [*self.applying, *self.following, *self.kube_proxy, *self.control_plane_kubelets]
        return [*control_planes, *self.workers_keeping_kubelets, *self.workers]


class UpgradePlanner:
    def __init__(
        self,
        upgrade: Upgrade,
        environment: KubeadmEnvironment,
        everyone: Sequence[Json],
        chosen: Sequence[Json],
        control_plane: ControlPlane,
    ) -> None:
        self._upgrade = upgrade
        self._environment = environment
        self._chosen = chosen
        self._control_plane = control_plane
        self._masters = control_planes(everyone)
        self._workers = [node for node in chosen if not is_control_plane(node)]
        self._target = _choose_target(upgrade, environment.latest)
        self._kubelets = {name_of(node): _known(kubelet_version(node), node, "kubelet") for node in everyone}
        self._components = {
            name_of(node): _known(control_plane.version_on(name_of(node)), node, "control-plane pods")
            for node in self._masters
        }
        self._newest = max(control_plane.versions())
        self._warnings: list[str] = []

    def plan(self) -> Blueprint:
        self._refuse_the_impossible()
        self._warn_of_suffixes()
        releases = self._releases()
        stops = self._kubelet_stops(releases)
        hops = [hop for version in releases if (hop := self._hop(version, stops)).nodes]
        etcd = self._etcd_patches([hop.version for hop in hops if hop.applying or hop.following])
        trials = self._trials(hops)
        stages = list(self._undo_trial(hops))
        notes = {}
        for hop in hops:
            patch = etcd.get(hop.version)
            stages.append(self._preflight(PREFLIGHT_STAGE, hop, hops, etcd))
            if hop in trials:
                # A trial can last for days, in which files are edited and the kubelet deletes unused images.
                stages += [self._trial(hop.version), self._preflight(RECHECK_STAGE, hop, hops, etcd)]
            if patch:
                stages.append(self._patch_etcd(hop.version, patch))
            stages += self._upgrade_nodes(hop, was_on_trial=hop in trials)
            notes[f"Files and images for {hop.version}, fetched before the first cordon"] = self._files(
                hop.version, patch
            )
        if trials:
            notes["Trials"] = [self._trial_in_words(hop.version) for hop in trials]
        detail = {
            "target": str(self._target),
            CONTROL_PLANE_BEFORE: str(min(self._components.values())),
            "notes": notes,
        }
        return Blueprint(
            goal=f"Upgrade to {self._target}", nodes={}, stages=stages, warnings=self._warnings, detail=detail
        )

    def _trials(self, hops: Sequence[Hop]) -> list[Hop]:
        """Each minor that no API server has run in earnest gets one."""
        options = self._environment.options
        if not (options.reversible or options.trial):
            return []
        trials = [
            hop
            for hop in hops
            if (hop.applying or hop.following)
            and not why_committed(self._control_plane, self._masters, hop.version.minor_before)
        ]
        if unable := [hop.version for hop in trials if not has(hop.version, Trait.EMULATES)]:
            raise BadInput(
                f"reversible: {some(map(str, unable))} cannot emulate an earlier minor, so there can be no trial. "
                f"First upgrade to {unable[-1]} without this option."
            )
        if hops and not trials:
            self._warnings.append(
                f"There is no trial, since the control plane has reached {self._target.minor_text} already. "
                "A patch needs none: slipway rollback --control-plane takes it back."
            )
        return trials

    def _trial(self, version: Version) -> Stage:
        stage = self._stage(
            f"{version}-{TRIAL_STAGE}",
            self._masters,
            steps.CheckVersions(part="trial", version=str(version)),
            steps.SnapshotEtcdOnce(before=f"trial-{version}"),
            steps.BeginTrial(version=str(version)),
        )
        return stage.but(trial=Trial(release=str(version), length=self._environment.options.trial))

    def _trial_in_words(self, version: Version) -> str:
        length = self._environment.options.trial
        end = f"it has been healthy for {format_duration(length)}, or you approve" if length else "you approve"
        return f"{version} emulates {version.minor_before.minor_text}, and can go back, until {end}."

    def _undo_trial(self, hops: Sequence[Hop]) -> Iterator[Stage]:
        """A trial that was left behind is taken back, unless kubeadm's next run is for its minor."""
        plane = self._control_plane
        tried = [node for node in self._chosen if name_of(node) in plane.trials]
        following = next((hop.version for hop in hops if hop.applying or hop.following), self._target)
        if tried and following.minor < max(plane.trials.values()).minor:
            refuse_if_committed(plane, self._masters, self._newest)
            self._warnings.append(f"This first takes the trial back, to {self._newest}.")
            yield switch_back(f"{self._newest}-00-undo-trial", self._newest, tried, plane, self._environment)

    def _preflight(self, name: str, hop: Hop, hops: Sequence[Hop], etcd: Mapping[Version, Version]) -> Stage:
        """The first preflight fetches every release onto every node. A later one checks the control planes again."""
        environment = self._environment
        involved = {name_of(node) for each in hops for node in each.nodes}
        involved |= {name_of(node) for patch in etcd.values() for node in self._with_older_etcd(patch)}
        masters = [node for node in self._masters if name_of(node) in involved]
        workers = [node for node in self._workers if name_of(node) in involved]
        is_first = hop is hops[0] and name == PREFLIGHT_STAGE
        staged = [each.version for each in hops] if is_first else [hop.version]
        action = Preflight(
            **environment.from_mirror(local=self._upgrade.local),
            versions=list(map(str, staged)),
            next_version=str(hop.version),
            images=environment.images,
            etcd_patches={str(each): environment.etcd_tag(etcd[each]) for each in staged if each in etcd},
            certificates_dir=environment.certificates_dir,
        )
        procedure = [steps.RunPreflight(version=str(hop.version), action=action)]
        nodes = [*masters, *workers] if is_first or not masters else masters
        group = group_of(procedure, LabelSelector())
        return stage_of(f"{hop.version}-{name}", nodes, procedure, group, environment)

    def _patch_etcd(self, version: Version, patch: Version) -> Stage:
        tag = self._environment.etcd_tag(patch)
        return self._stage(
            f"{version}-{ETCD_STAGE}",
            self._with_older_etcd(patch),
            steps.CheckEtcdVersion(version=str(version), patch=str(patch)),
            steps.SnapshotEtcdOnce(before=f"etcd-{tag}"),
            steps.PatchEtcd(tag=tag),
            steps.AwaitEtcd(version=str(version), patch=str(patch)),
        )

    def _upgrade_nodes(self, hop: Hop, *, was_on_trial: bool) -> Iterator[Stage]:
        """Every API server reaches the release before any kubelet does."""
        version = str(hop.version)
        defer = self._upgrade.upgrade_kube_proxy_at_last
        dns_is_up = any(addon.name == COREDNS and addon.is_rolled_out for addon in self._environment.addons)
        verify = steps.VerifyCluster(version=version, dns_was_up=dns_is_up)
        kubeadm = steps.ReplaceKubeadm(version=version, local=self._upgrade.local)
        kubelet = steps.ReplaceKubelet(version=version, local=self._upgrade.local)
        check_kubelet = steps.CheckVersions(part="kubelet", version=version)
        if hop.applying:
            is_applied = self._control_plane.is_applied(hop.version)
            yield self._stage(
                f"{version}-{APPLY_STAGE}",
                hop.applying,
                steps.CheckVersions(part="addons" if is_applied else "cluster", version=version),
                steps.BackUpWithEtcd(version=version),
                *([steps.ConfirmTrial(version=version)] if was_on_trial else []),
                kubeadm,
                steps.RunUpgradeApply(version=version, defer_kube_proxy=defer),
                steps.AwaitControlPlane(version=version),
                *([] if hop.following or hop.kube_proxy else [verify]),
                node_filter="Head",
            )
        if hop.following:
            yield self._stage(
                f"{version}-{FOLLOW_STAGE}",
                hop.following,
                steps.CheckVersions(part="control-plane", version=version),
                steps.BackUpFiles(version=version),
                kubeadm,
                steps.RunUpgradeNode(can_skip_addons=has(hop.version, Trait.PHASES), defer_kube_proxy=defer),
                steps.AwaitControlPlane(version=version),
                *([] if hop.kube_proxy else [verify]),
                node_filter="Tail" if hop.applying else "All",
            )
        if hop.control_plane_kubelets:
            yield self._stage(
                f"{version}-02-upgrade-cp-kubelet",
                hop.control_plane_kubelets,
                check_kubelet,
                steps.DrainNode(),
                kubelet,
                steps.UncordonNode(),
            )
        if hop.kube_proxy:
            yield self._stage(
                f"{version}-03-upgrade-kube-proxy",
                hop.kube_proxy,
                steps.UpgradeKubeProxy(version=version),
                verify,
                node_filter="Head",
            )
        # kubeadm may cross only one minor at a time, so it also runs on a worker that keeps its kubelet for now.
        if hop.workers_keeping_kubelets:
            yield self._stage(
                f"{version}-04-upgrade-worker-kubeadm",
                hop.workers_keeping_kubelets,
                check_kubelet,
                kubeadm,
                steps.RunUpgradeNode(),
            )
        if hop.workers:
            yield self._stage(
                f"{version}-04-upgrade-worker",
                hop.workers,
                check_kubelet,
                kubeadm,
                steps.RunUpgradeNode(),
                steps.DrainNode(),
                kubelet,
                steps.UncordonNode(),
            )

    def _stage(self, name: str, nodes: Sequence[Json], *procedure: KubeadmStep, node_filter: str = "All") -> Stage:
        role = CONTROL_PLANES if all(map(is_control_plane, nodes)) else WORKERS
        stage = stage_of(name, nodes, procedure, group_of(procedure, role, node_filter), self._environment)
        return prepared_ahead(stage) if role is WORKERS else stage

    def _releases(self) -> list[Version]:
        """One for each minor. If the minor that the control plane has reached is unfinished, that comes first."""
        newest = self._newest
        releases = [*self._releases_between(), self._target]
        running = [*self._components.values(), *(self._kubelets[name_of(node)] for node in self._chosen)]
        running.append(self._control_plane.configured or newest)
        if min(version.minor for version in running) < newest.minor < self._target.minor:
            releases.insert(0, newest)
        if self._upgrade.local and len(releases) > 1:
            raise BadInput(
                f"spec.upgrade.local: a node holds one version's binaries, but this needs {some(map(str, releases))}. "
                f"Upgrade to {releases[0]} first, or drop local."
            )
        if self._upgrade.upgrade_kube_proxy_at_last and not has(releases[0], Trait.PHASES):
            self._warnings.append("Before v1.32 kubeadm cannot put off kube-proxy, and upgrades it when it sees fit.")
        return releases

    def _releases_between(self) -> list[Version]:
        running = self._newest
        target = self._target
        named = {version.minor: version for version in (_plain(_VIA, text) for text in self._environment.options.via)}
        if stray := [str(version) for version in named.values() if not running.minor <= version.minor < target.minor]:
            raise BadInput(f"{_VIA}: {some(stray)} is not between {running} and {target}. Remove it.")
        known = {**self._environment.latest, **named}
        between = range(running.minor + 1, target.minor)
        guessed = {m: Version(target.major, m, rules_of(m).default_patch) for m in between if m not in known}
        if guessed:
            self._warnings.append(
                f"The mirror names no latest patch, so this goes by way of {some(map(str, guessed.values()))}, whose "
                f"faults later patches mend. Name better ones with --via or {_VIA}."
            )
        return [(known | guessed)[minor] for minor in between]

    def _hop(self, version: Version, stops: Mapping[str, Sequence[Version]]) -> Hop:
        """kubeadm replaces the pods first, and may fail before the kubelet's files or the addons.

        So it runs again on a control plane whose kubelet is still old, and for addons that are behind.
        """
        masters = [node for node in self._chosen if is_control_plane(node)]
        furthest = sorted(masters, key=lambda node: self._components[name_of(node)] < version)[:1]
        old_pods = [node for node in masters if self._components[name_of(node)] < version]
        old_kubelets = [node for node in masters if self._kubelets[name_of(node)] < version]
        old_workers = [node for node in self._workers if self._kubelets[name_of(node)] < version]
        stale = {addon.name for addon in self._environment.addons if addon.is_behind(version)}
        unmanaged = {addon.name for addon in self._environment.addons if not addon.is_managed}
        defer = self._upgrade.upgrade_kube_proxy_at_last and KUBE_PROXY not in unmanaged
        left_to_apply = stale - {KUBE_PROXY} if defer and has(version, Trait.PHASES) else stale
        again = left_to_apply and not (old_pods and has(version, Trait.ADDONS_LAST))
        applying = furthest if again or not self._control_plane.is_applied(version) else []
        following = [node for node in masters if node in (*old_pods, *old_kubelets) and node not in applying]
        return Hop(
            version=version,
            applying=applying,
            following=following,
            kube_proxy=furthest if defer and (applying or following or stale) else [],
            control_plane_kubelets=old_kubelets,
            workers_keeping_kubelets=[node for node in old_workers if version not in stops[name_of(node)]],
            workers=[node for node in old_workers if version in stops[name_of(node)]],
        )

    def _with_older_etcd(self, patch: Version) -> list[Json]:
        behind = self._control_plane.etcd_behind(patch)
        nodes = [node for node in self._masters if name_of(node) in behind]
        if left_out := [name_of(node) for node in nodes if node not in self._chosen]:
            raise BadInput(f"exclude: etcd on {some(left_out)} must reach {patch} first. Include every control plane.")
        return nodes

    def _etcd_patches(self, hops: Sequence[Version]) -> dict[Version, Version]:
        """The hops that move etcd to a minor for which it needs a later patch first, each with that patch."""
        running = self._control_plane.oldest_etcd
        path = [(hop, self._environment.images.etcd_of(hop)) for hop in hops]
        return {
            move.release: move.patch
            for move in (moves(running, path) if running else ())
            if move.patch and not is_ignored(finding_for(move.patch), self._environment.options.ignore_findings)
        }

    def _kubelet_stops(self, hops: Sequence[Version]) -> dict[str, list[Version]]:
        """For each worker, the hops at which it is drained and gets a new kubelet."""
        running = {name_of(node): self._kubelets[name_of(node)] for node in self._workers}
        every = {node: [hop for hop in hops if hop > version] for node, version in running.items()}
        fewest = {node: _fewest_kubelets(version, hops) for node, version in running.items()}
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
            f"{n} ({text})" for n, text in reported.items() if suffix_of(text) and self._kubelets[n] == self._target
        ]:
            self._warnings.append(
                f"Slipway counts {some(same)} as {self._target} already. Use a later patch to move on."
            )

    def _files(self, version: Version, etcd: Version | None) -> list[str]:
        environment = self._environment
        if self._upgrade.local:
            files = [f"{name}, already on each node" for name in RELEASED]
        else:
            kinds = {architecture_of(node) for node in self._chosen}
            folders = [f"{environment.release_url}/{version}/bin/linux/{kind}" for kind in sorted(kinds)]
            files = [f"{folder}/{name} and its .sha256" for folder in folders for name in RELEASED]
            if environment.uses_packages:
                source = environment.options.package_repository or "the node's own repository"
                files.append(f"instead, where apt or dnf installed the kubelet: those three packages, from {source}")
        return [*files, *environment.images.describe(str(version), environment.etcd_tag(etcd) if etcd else "")]

    def _refuse_the_impossible(self) -> None:
        target = self._target
        options = self._environment.options
        running = [(self._newest, "the control plane")]
        running += [(version, f"the kubelet on {node}") for node, version in self._kubelets.items()]
        newest, who = max(running, key=lambda each: each[0])
        if newest > target:
            raise BadInput(
                f"{_FIELD}: {target} would be a downgrade, since {who} runs {newest}. Use {newest} or later."
            )
        if target.major != newest.major or target.minor - newest.minor > MOST_MINORS:
            raise BadInput(f"{_FIELD}: {target} is too far from {newest}, which the cluster runs. Check the version.")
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


def open_minors(upgrade: Upgrade, running: Version, via: Sequence[str]) -> list[int]:
    """The minors for which nobody has named a patch release, so that the mirror must be asked."""
    text = upgrade.kubernetes_version
    last = int(text.split(".")[1])
    if upgrade.local or last - running.minor > MOST_MINORS:
        return []
    named = {version.minor for version in map(Version.find, via) if version}
    return [m for m in range(running.minor + 1, last) if m not in named] + ([last] if is_minor(text) else [])


def _choose_target(upgrade: Upgrade, latest: Mapping[int, Version]) -> Version:
    text = upgrade.kubernetes_version
    if not is_minor(text):
        return _plain(_FIELD, text)
    found = latest.get(int(text.split(".")[1]))
    if found is None or not str(found).startswith(f"{text}."):
        why = "local asks no mirror" if upgrade.local else f"the mirror serves no stable-{text[1:]}.txt"
        raise BadInput(f"{_FIELD}: cannot tell the latest patch of {text}, since {why}. Name it, as in {text}.3.")
    return found


def _fewest_kubelets(running: Version, hops: Sequence[Version]) -> list[Version]:
    """The hops that must replace a kubelet: the last, and each after which the control plane would be too far ahead."""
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


def control_planes(nodes: Sequence[Json]) -> list[Json]:
    if found := [node for node in nodes if is_control_plane(node)]:
        return found
    raise BadInput(f"No node matches: none has the label {CONTROL_PLANE_LABEL}, or all that do are excluded.")


def _known(version: Version | None, node: Json, what: str) -> Version:
    if version is None:
        raise BadInput(f"Cannot tell the version of the {what} on {name_of(node)}. Repair or remove that node first.")
    return version
