"""The upgrade planner, over generated clusters, and the CRDs."""

from collections import Counter
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.kubeadm.actions import UPSTREAM_RELEASES, KubeadmUpgrade
from slipway_operator.activities.kubeadm.addons import Addon
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.models import GROUP, KubeadmOptions, crds, spec_of
from slipway_operator.activities.kubeadm.plan import plan_operation
from slipway_operator.activities.kubeadm.steps import KubeadmEnvironment
from slipway_operator.core.errors import BadInput
from slipway_operator.core.trial import COMPONENTS
from slipway_operator.core.versions import Version
from tests.support.crds import assert_matches_upstream
from tests.support.upstream import upstream


def plan(servers, kubelets, target, *, spec=None, environment=None, trials=None, **options):
    def node(name, version):
        labels = {"node-role.kubernetes.io/control-plane": ""} if name in servers else {}
        labels |= {"pool": name}
        labels |= {"kubernetes.io/os": "windows"} if name == "windows" else {}
        return {
            "metadata": {"name": name, "uid": name, "labels": labels},
            "status": {"nodeInfo": {"kubeletVersion": str(version)}},
        }

    pods = {name: dict.fromkeys(COMPONENTS, (version, True)) for name, version in servers.items()}
    spec = spec_of({"spec": {"upgrade": {"kubernetesVersion": str(target), **(spec or {})}}})
    nodes = [node(*each) for each in kubelets.items()]
    environment = KubeadmEnvironment(KubeadmOptions(**options), **{"release_url": "https://r"} | (environment or {}))
    return plan_operation(spec, environment, nodes, ControlPlane(pods, max(servers.values()), trials=trials or {}))


def actions(plan, name):
    """Each node with the arguments of each step that has its agent do this."""
    steps = [(node, step) for stage in plan.stages for node in stage.nodes for step in stage.steps]
    return [(node, step.arguments) for node, step in steps if getattr(step, "action", "") == name]


def kubeadm_runs(plan):
    lines = [
        (node, KubeadmUpgrade.model_validate(each).argv("c", "p")) for node, each in actions(plan, "kubeadm-upgrade")
    ]
    return [" ".join([node, *argv[2:]]) for node, argv in lines]


def addon(name, tag, config=""):
    workload = {
        "spec": {"template": {"spec": {"containers": [{"name": name, "image": f"registry:5000/{name}:{tag}"}]}}}
    }
    return Addon.read(name, workload, {"data": {}}, {}, config)


@settings(derandomize=True, deadline=None, database=None)
@given(
    ahead=st.lists(st.booleans(), min_size=1, max_size=3),
    lags=st.lists(st.integers(0, 2), max_size=4),
    climb=st.integers(1, 6),
    drain_once=st.booleans(),
)
def test_every_plan_keeps_the_skew_policy_at_every_step_and_reaches_the_target(ahead, lags, climb, drain_once):
    servers = {f"cp{index}": Version(1, 30 + each, 1) for index, each in enumerate(ahead)}
    kubelets = dict.fromkeys(servers, Version(1, 30, 1)) | {
        f"w{i}": Version(1, 30 - lag, 0) for i, lag in enumerate(lags)
    }
    target, applied = Version(1, 30 + climb, 2), max(servers.values())
    drains, began = Counter(), dict(kubelets)
    managed = {node: max(version, min(servers.values())) for node, version in kubelets.items()}

    for stage in plan(servers, kubelets, target, drain_once=drain_once).stages:
        for node in stage.nodes:
            kubeadm, drained = None, False
            for step in stage.steps:
                action, arguments = getattr(step, "action", step.type), getattr(step, "arguments", {})
                drained = action == "drain" or (drained and action != "uncordon")
                if action == "install-kubeadm":
                    kubeadm = Version.parse(arguments["version"])
                elif action == "kubeadm-upgrade":
                    if "apply" in arguments:
                        assert Version.parse(arguments["apply"]).minor - min(servers.values()).minor <= 1
                        applied = Version.parse(arguments["apply"])
                    assert kubeadm == applied and not drained and kubeadm.minor - managed[node].minor <= 1
                    managed[node] = kubeadm
                    servers |= {node: applied} if node in servers else {}
                elif action == "upgrade-kubelet":
                    kubelets[node] = Version.parse(arguments["version"])
                    drains[node] += 1
                    assert drained and kubelets[node] <= min(servers.values())
                assert max(servers.values()).minor - min(kubelets.values()).minor <= 3
            assert not drained

    assert {*servers.values(), *kubelets.values()} == {target}
    assert plan(servers, kubelets, target).stages == []
    for node in kubelets.keys() - servers.keys() if drain_once else ():
        assert drains[node] == ceil((target.minor - began[node].minor) / 3)


@settings(derandomize=True, deadline=None, database=None)
@given(on_trial=st.lists(st.booleans(), min_size=1, max_size=3), climb=st.integers(0, 3), reversible=st.booleans())
def test_kubeadm_reaches_a_minor_only_through_its_whole_trial_and_none_is_left(on_trial, climb, reversible):
    old = Version(1, 33, 1)
    servers = {f"cp{index}": old for index in range(len(on_trial))}
    trials = {node: Version(1, 34, 0) for node, is_tried in zip(servers, on_trial, strict=True) if is_tried}
    made = plan(servers, servers, Version(1, 33 + climb, 1), trials=dict(trials), reversible=reversible)
    watched = []
    for stage in made.stages:
        for node, step in ((node, step) for node in stage.nodes for step in stage.steps):
            action, arguments = getattr(step, "action", ""), getattr(step, "arguments", {})
            if action == "switch-control-plane" and arguments.get("onTrial"):
                trials[node] = Version.parse(arguments["version"])
                assert trials[node].minor == servers[node].minor + 1
            elif action == "switch-control-plane":
                assert Version.parse(arguments["version"]) == servers[node] and trials.pop(node)
            elif action == "install-kubeadm" and (version := Version.parse(arguments["version"])) > servers[node]:
                assert not reversible or (watched[-1], trials[node]) == (version, version)
                servers[node] = version
                trials.pop(node, None)
        if stage.trial:
            watched.append(Version.parse(stage.trial.release))
            assert trials == dict.fromkeys(servers, watched[-1])
    assert (trials, [each.minor for each in watched]) == ({}, [*range(34, 34 + climb * reversible)])


def test_a_release_that_cannot_emulate_is_refused_and_a_patch_has_no_trial():
    now = {"cp": Version(1, 31, 4)}
    with pytest.raises(BadInput, match=r"reversible: v1\.32\.3 cannot emulate .* First upgrade to v1\.32\.3"):
        plan(now, now, "v1.33.4", via=["v1.32.3"], trial="24h")
    patch = plan(now, now, "v1.31.5", reversible=True)
    assert not any(stage.trial for stage in patch.stages) and "A patch needs none" in patch.warnings[0]


def test_a_plan_that_drains_workers_more_often_than_it_must_names_the_flag():
    now = {"cp": Version(1, 31, 4), "a": Version(1, 31, 4), "b": Version(1, 31, 4)}
    via = ["v1.32.3", "v1.33.4"]
    (warning,) = plan({"cp": now["cp"]}, now, "v1.34.3", via=via).warnings
    assert "6 times in all. With --drain-once" in warning and "would be 2 times" in warning
    assert plan({"cp": now["cp"]}, now, "v1.34.3", via=via, drain_once=True).warnings == []
    # Before v1.29, kubeadm refuses a cluster whose kubelets would be two minors behind.
    old = dict.fromkeys(now, Version(1, 26, 0))
    made = plan({"cp": old["cp"]}, old, "v1.29.0", drain_once=True)
    assert [each["version"] for node, each in actions(made, "upgrade-kubelet") if node == "a"] == ["v1.27.0", "v1.29.0"]


def test_the_control_plane_can_go_first_and_a_pool_later():
    old, new = Version(1, 32, 3), Version(1, 34, 3)
    kubelets = dict.fromkeys(["cp", "a", "b"], old)
    assert plan({"cp": old}, kubelets, new, control_plane_only=True).nodes.keys() == {"cp"}
    later = plan({"cp": new}, kubelets | {"cp": new}, new, selector="pool=a")
    assert (kubeadm_runs(later), "may have to skip" in later.warnings[0]) == (["a node"], True)


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("v1.30.0", {}, "would be a downgrade"),
        ("v2.0.0", {}, "too far"),
        ("v1.31.0", {"exclude": ["cp"]}, "cannot be left behind"),
        ("v1.34.0", {"exclude": ["w"]}, "would be over 3 minors behind"),
        ("v1.34.0", {"control_plane_only": True}, "control-plane-only: w would be over 3 minors behind"),
        ("v1.31.0", {"selector": "pool=w"}, "Upgrade it first, with --control-plane-only"),
        ("v1.31.0", {"selector": "pool=x"}, "no node matches"),
        ("v1.31.0", {"selector": "pool=w", "control_plane_only": True}, "cannot be combined"),
        ("v1.31.0", {"exclude": ["x"]}, "x is not among"),
        ("v1.32.0", {"via": ["v1.35.1"]}, "is not between"),
        ("v1.31.3-vendor.1", {}, "a suffix such as -vendor.1"),
        ("v1.31.3+fips.0", {}, "Use v1.31.3"),
        ("v1.32.3", {"via": ["v1.31.0-rc.1"]}, "via: .* a suffix such as -rc.1"),
        ("v1.31", {}, "the mirror serves no stable-1.31.txt"),
    ],
)
def test_what_cannot_work_is_refused(target, options, words):
    now = Version(1, 30, 1)
    with pytest.raises(BadInput, match=words):
        plan({"cp": now}, {"cp": now, "w": now}, target, **options)


def test_a_node_that_can_run_no_agent_must_be_excluded():
    now = Version(1, 30, 1)
    with pytest.raises(BadInput, match="leave out windows"):
        plan({"cp": now}, {"cp": now, "windows": now}, "v1.31.0")
    assert plan({"cp": now}, {"cp": now, "windows": now}, "v1.31.0", exclude=["windows"]).nodes.keys() == {"cp"}


def test_a_suffix_that_a_node_runs_is_not_passed_over_in_silence():
    (warning,) = plan({"cp": Version(1, 35, 0)}, {"cp": "v1.35.0-rc.1"}, "v1.35.0").warnings
    assert "counts cp (v1.35.0-rc.1) as v1.35.0" in warning


def test_each_minor_is_crossed_at_the_named_patch_or_the_latest_or_with_a_warning():
    now, latest = {"cp": Version(1, 30, 1)}, {31: Version(1, 31, 9), 32: Version(1, 32, 9), 34: Version(1, 34, 9)}
    made = plan(now, now, "1.34", via=["v1.31.4"], environment={"latest": latest})
    assert [line.split()[2] for line in kubeadm_runs(made)] == ["v1.31.4", "v1.32.9", "v1.33.0", "v1.34.9"]
    (warning,) = made.warnings
    assert ("by way of v1.33.0" in warning, "--via" in warning, made.goal) == (True, True, "Upgrade to v1.34.9")


@pytest.mark.parametrize(
    ("old_kubelets", "proxy", "dns", "last", "runs"),
    [
        ([], "v1.34.3", "v1.12.1", False, []),
        ([], "v1.33.5", "v1.12.1", False, ["a apply v1.34.3 --yes"]),
        ([], "v1.34.3", "v1.12.0", False, ["a apply v1.34.3 --yes"]),
        ([], "v1.33.5", "v1.12.1", True, ["a node phase addon kube-proxy"]),
        (["b"], "v1.34.3", "v1.12.1", False, ["b node"]),
    ],
)
def test_kubeadm_runs_again_where_it_may_have_stopped_after_the_pods(old_kubelets, proxy, dns, last, runs):
    servers = dict.fromkeys("ab", Version(1, 34, 3))
    kubelets = servers | dict.fromkeys(old_kubelets, Version(1, 33, 5))
    addons = [addon("kube-proxy", proxy), addon("coredns", dns)]
    made = plan(servers, kubelets, "v1.34.3", spec={"upgradeKubeProxyAtLast": last}, environment={"addons": addons})
    assert kubeadm_runs(made) == runs
    assert [getattr(step, "name", "") for stage in made.stages for step in stage.steps].count("verify") == len(runs)


def test_putting_off_kube_proxy_keeps_the_phases_that_the_user_skips():
    now = dict.fromkeys("ab", Version(1, 33, 5))
    config = "kind: UpgradeConfiguration\napply: {skipPhases: [addon/coredns]}\nnode: {skipPhases: [addon/coredns]}"
    made = plan(now, now, "v1.34.3", spec={"upgradeKubeProxyAtLast": True}, environment={"config": config})
    assert kubeadm_runs(made)[:2] == [
        "a apply v1.34.3 --yes --skip-phases=addon/coredns,addon/kube-proxy --config=c",
        "b node --skip-phases=addon/coredns,addon/kube-proxy --config=c",
    ]
    assert not addon("coredns", "v1.0.0", config).is_behind(Version(1, 34, 3))


@pytest.mark.parametrize(
    ("given", "packages", "follows"),
    [
        ({}, True, True),
        ({"binary_dir": "/usr/bin"}, False, False),
        ({"release_url": UPSTREAM_RELEASES}, False, True),
        ({"spec": {"local": True}, "package_repository": "https://r"}, False, True),
        ({"environment": {"release_url": "https://the-workers"}}, False, True),
        ({"environment": {"release_url": "https://the-workers"}, "package_repository": "https://r"}, True, True),
    ],
)
def test_packages_are_used_unless_somebody_chose_binaries(given, packages, follows):
    now = {"cp": Version(1, 33, 5)}
    made = plan(now, now, "v1.34.3", **{"environment": {"release_url": UPSTREAM_RELEASES}} | given)
    for _, arguments in actions(made, "install-kubeadm") + actions(made, "upgrade-kubelet"):
        assert (arguments.get("usePackages", False), arguments.get("followSystemd", False)) == (packages, follows)


@pytest.mark.parametrize("crd", crds(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_the_crds_match_upstreams(crd):
    if crd["spec"]["names"]["kind"] == "Operation":
        status = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"]
        for ours in ("observedGeneration", "conditions", "leftOut"):
            del status[ours]
    assert_matches_upstream(crd, upstream("kubeadm", "crds", f"{GROUP}_{crd['spec']['names']['plural']}.yaml"))
