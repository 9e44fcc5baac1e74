"""A control plane on trial: there and back, changed meanwhile, and committed."""

import time
from collections.abc import Callable, Mapping

from labs.driver.commands import T, expect, say
from labs.driver.slipway import slipway, start_worker
from labs.real.cluster import Cluster
from labs.real.hosts import wait_for
from labs.real.layout import API_PORT, RELEASES, TARGET
from labs.real.reconfigure import api_server_with, config_maps, files_of, in_force, reconfigure_command
from labs.real.upgrade import upgrading
from labs.real.writer import writing
from slipway_operator.agent.static_pods import manifest_of
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.core.status import Phase, Summary, summary_of
from slipway_operator.core.trial import COMPONENTS, EMULATION
from slipway_operator.core.versions import Version
from slipway_operator.lab.errors import LabError

_OLD = RELEASES[-2]
_WAY_BACK = "rollback-control-plane"
_HEADER = "max-age=600"
_NEW_FLAG = "coordinated-leadership-lease-duration"
"""The newest API server has it, and the one before does not."""


def trial(cluster: Cluster) -> None:
    """In place of `upgrade`: on trial, back, on trial again, and through the commit. The worker is killed in each."""
    _require_the_last_minor(cluster, "trial")
    first, last = cluster.control_planes[0], cluster.control_planes[-1]
    with upgrading(cluster):
        before, rest = files_of(cluster), _what_a_trial_leaves(cluster)
        has_stopped = _stopping(cluster, first.name)
        _begin(cluster, "first-try")
        _kill_worker(cluster, "the first API server stops", has_stopped)
        _await_trial(cluster, "first-try")
        expect("changed besides the manifests", _changes(rest, _what_a_trial_leaves(cluster)), {})
        _kill_worker(cluster, "the control plane is on trial", lambda: True)

        has_stopped = _stopping(cluster, last.name)
        slipway(cluster, "rollback", "first-try", "--control-plane", "--cancel", "--yes")
        _kill_worker(cluster, "the last API server stops", has_stopped)
        _await_the_way_back(cluster)
        expect("changed under /etc", list(_changes(before, files_of(cluster))), [])
        expect("changed besides the manifests", _changes(rest, _what_a_trial_leaves(cluster)), {})

        has_stopped = _stopping(cluster, last.name)
        _begin(cluster, "upgrade")
        _kill_worker(cluster, "the last API server stops", has_stopped)
        _await_trial(cluster, "upgrade")
        approved = time.time()
        slipway(cluster, "approve", "upgrade")
        _kill_worker(
            cluster,
            "kubeadm commits",
            lambda: any("upgrade apply" in each.subject for each in first.events(approved)),
        )
        wait_for("kubeadm's end", lambda: first.exit_codes("upgrade apply", approved))
        slipway(cluster, "rollback", "upgrade", "--control-plane", "--cancel", "--yes", exits=2)
        _await(cluster, "upgrade", lambda summary: summary.finished)
    expect("what the API servers run and emulate", _served(cluster), {(TARGET, _minor(TARGET))})
    expect("components that emulate", _emulating(cluster), 0)


def changes_on_trial(cluster: Cluster) -> None:
    """A renewal and a reconfiguration keep the emulation, and survive the way back."""
    _require_the_last_minor(cluster, "changes-on-trial")
    with writing(cluster):
        _begin(cluster, "changing")
        _await_trial(cluster, "changing")
        serials = cluster.serials(API_PORT)
        slipway(cluster, "renew-certs", "--name", "on-trial", "--wait")
        renewed = cluster.serials(API_PORT)
        expect("API servers that still present the old certificate", renewed & serials, set())
        header = {"strict-transport-security-directives": _HEADER}
        slipway(cluster, *reconfigure_command("too-new", api_server_with(header | {_NEW_FLAG: "20s"})), exits=1)
        slipway(cluster, "cancel", "reconfiguration/too-new", "--wait")
        slipway(cluster, *reconfigure_command("on-trial", api_server_with(header)))
        _await_trial(cluster, "changing")

        slipway(cluster, "rollback", "changing", "--control-plane", "--cancel", "--yes")
        _await_the_way_back(cluster)
    expect("the header and the certificates", (in_force(cluster)[0], cluster.serials(API_PORT)), ({_HEADER}, renewed))


def _require_the_last_minor(cluster: Cluster, check: str) -> None:
    if cluster.layout.first_version != _OLD or cluster.api_server_versions() != {_OLD}:
        raise LabError(f"The check `{check}` needs --from {_OLD}, and a cluster that has not been upgraded.")


def _begin(cluster: Cluster, name: str) -> None:
    slipway(cluster, *cluster.upgrade_command(name), "--reversible", "--yes")


def _await_trial(cluster: Cluster, name: str) -> None:
    _await(cluster, name, lambda summary: f"approval of the commit to {TARGET}" in summary.waiting_for)
    expect("what the API servers run and emulate", _served(cluster), {(TARGET, _minor(_OLD))})
    expect("components that emulate", _emulating(cluster), len(COMPONENTS) * len(cluster.control_planes))


def _await_the_way_back(cluster: Cluster) -> None:
    _await(cluster, _WAY_BACK, lambda summary: summary.finished)
    expect("what the API servers run and emulate", _served(cluster), {(_OLD, _minor(_OLD))})
    expect("components that emulate", _emulating(cluster), 0)
    cluster.kubectl("delete", f"operation/{_WAY_BACK}")


def _await(cluster: Cluster, name: str, condition: Callable[[Summary], bool]) -> None:
    def settled() -> Summary | None:
        summary = summary_of(cluster.get(f"operation/{name}"))
        return summary if summary.phase == Phase.FAILED or condition(summary) else None

    if (summary := wait_for(f"operation/{name}", settled)) and summary.phase == Phase.FAILED:
        raise LabError(f"operation/{name} failed: {summary.message}")


def _stopping(cluster: Cluster, node: str) -> Callable[[], bool]:
    """Call this before the command. On a busy machine, the API server can stop before the command has exited."""
    since, wanted = time.time(), ("container stopping", "kube-apiserver")
    return lambda: any((each.what, each.subject) == wanted for each in cluster.hosts[node].events(since))


def _kill_worker(cluster: Cluster, moment: str, has_come: Callable[[], bool]) -> None:
    wait_for(f"the moment at which {moment}", has_come)
    say(f"Killing the worker as {moment}")
    cluster.processes.stop("worker")
    start_worker(cluster)


def _served(cluster: Cluster) -> set[tuple[str, str]]:
    return {(each["gitVersion"], each["emulationMinor"]) for each in cluster.api_server_reports()}


def _emulating(cluster: Cluster) -> int:
    files = (host.path(manifest_of(name)) for host in cluster.control_planes for name in COMPONENTS)
    return sum(f"{EMULATION}=1.{_minor(_OLD)}" in file.read_text() for file in files)


def _what_a_trial_leaves(cluster: Cluster) -> Json:
    programs = ("/usr/bin/kubeadm", "/usr/bin/kubelet")
    addons = cluster.get("daemonsets,deployments", "--namespace=kube-system")["items"]
    return {
        **{name: host.run("sha256sum", *programs) for name, host in cluster.hosts.items()},
        **{name_of(each): each["metadata"]["generation"] for each in addons},
        "ConfigMaps": config_maps(cluster),
        "etcd": cluster.etcd_members(),
    }


def _changes(before: Mapping[T, object], after: Mapping[T, object]) -> dict[T, object]:
    pairs = {key: (before.get(key), after.get(key)) for key in {*before, *after}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _minor(release: str) -> str:
    return str(Version.parse(release).minor)
