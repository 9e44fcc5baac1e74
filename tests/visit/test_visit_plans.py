"""Where packages, reboots and whileDrained commands go in generated plans, and what a node is spared."""

import json
from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.kubeadm.findings import check_runtimes
from slipway_operator.activities.kubeadm.models import KubeadmOptions, OperationSpec, RenewCertificates
from slipway_operator.activities.kubeadm.plan import certificate_report_spec, plan_operation
from slipway_operator.activities.kubeadm.status import task_status
from slipway_operator.activities.kubeadm.steps import KubeadmEnvironment
from slipway_operator.activities.node_rollout.models import NodeRolloutSpec
from slipway_operator.activities.node_rollout.plan import plan_rollout
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK, NodeHookSpec, hooks_of, with_hooks
from slipway_operator.activities.rollout.visit.models import INSTALLED, PENDING, PackageNote, pack_pins, unpack_pins
from slipway_operator.activities.rollout.visit.plan import part_of, spared_steps, visiting_stage
from slipway_operator.activities.rollout.visit.report import package_remarks
from slipway_operator.core.errors import BadInput
from slipway_operator.core.packages import PackageChange, PackageUpdates
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Decision, NodeProgress, Outcome
from slipway_operator.core.status import with_options
from slipway_operator.core.versions import Version
from tests.kubeadm.test_planner import plan
from tests.support.node_rollouts import echo

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SEEDED = settings(derandomize=True, deadline=None, database=None)
HOOKS = {"h": NodeHookSpec(before=[echo("out")], while_drained=[echo("flash")], after=[echo("in")])}
ORDER = ["drain", "install-packages", "upgrade-kubelet", "flash", "reboot", "confirm-boot", "health-gate", "uncordon"]


def node(name, system="a"):
    labels = {"node-role.kubernetes.io/control-plane": ""} if name.startswith("cp") else {}
    info = {"kubeletVersion": "v1.33.5", "osImage": system}
    return {"metadata": {"name": name, "uid": name, "labels": labels}, "status": {"nodeInfo": info}}


def word(step):
    if getattr(step, "hook", None):
        return step.title.removeprefix("hook h: ")
    return getattr(step, "action", "") or getattr(step, "name", "") or step.type


def walk(stage, due):
    """The steps that a node performs, by the engine's own bookkeeping, if these parts are due."""
    progress = NodeProgress(node="n", stage=stage.name, titles=[step.title for step in stage.steps])
    while progress.step < len(stage.steps):
        step = stage.steps[progress.step]
        outcome = Outcome()
        if part_of(step) == "check":
            spared = spared_steps(stage, progress.step, due)
            outcome = Outcome(result="needless") if spared is None else Outcome(spares=spared)
        yield word(step)
        progress = progress.after(outcome, NOW)


def journey(made, name, due=("own", "install", "reboot")):
    visit = visiting_stage(made, name)
    return [
        each
        for stage in made.stages
        if name in stage.nodes
        for each in walk(with_hooks(stage, HOOKS, {}), set(due) if stage is visit else {"own"})
    ]


def drains_of(words):
    starts = [index for index, each in enumerate(words) if each == "drain"]
    return [words[start : words.index("uncordon", start) + 1] for start in starts]


@SEEDED
@given(
    masters=st.integers(1, 3),
    masters_done=st.booleans(),
    lags=st.lists(st.integers(-1, 2), max_size=5),
    climb=st.integers(0, 5),
    drain_once=st.booleans(),
    canary=st.integers(0, 2),
    packages=st.sampled_from([[], ["security"], ["all", "containerd=2.1.4-1"]]),
    reboot=st.sampled_from(["", "always", "if-required"]),
)
def test_an_upgrade_installs_and_reboots_once_in_each_nodes_first_drain_and_adds_no_second(
    masters, masters_done, lags, climb, drain_once, canary, packages, reboot
):
    target = Version(1, 30 + (0 if masters_done else climb), 2)
    servers = {f"cp{index}": Version(1, 30, 1 + masters_done) for index in range(masters)}
    workers = {f"w{i}": Version(1, 30 - lag, 0) if lag >= 0 else servers["cp0"] for i, lag in enumerate(lags)}
    options = {"drain_once": drain_once, "canary": canary}
    plain = plan(servers, servers | workers, target, **options)
    made = plan(servers, servers | workers, target, packages=packages, reboot=reboot, **options)
    if not (packages or reboot):
        assert made == plain
        return

    downloads = [stage for stage in made.stages if "fetch-packages" in map(word, stage.steps)]
    assert downloads == made.stages[: bool(packages)]
    assert all(each.non_disruptive and sorted(each.nodes) == sorted(servers | workers) for each in downloads)
    assert len({stage.name for stage in made.stages}) == len(made.stages)
    for name in servers | workers:
        words = journey(made, name)
        first, *later = drains_of(words)
        assert 1 + len(later) == max(1, sum(stage.drains and name in stage.nodes for stage in plain.stages))
        assert all(drain == [each for each in ORDER if each in drain] and "flash" in drain for drain in (first, *later))
        for action, wanted in (("install-packages", packages), ("reboot", reboot), ("confirm-boot", reboot)):
            assert words.count(action) == first.count(action) == bool(wanted)
        assert words.count("upgrade-kubelet") == journey(plain, name).count("upgrade-kubelet")
    for stage in made.stages:
        assert not {"drain", "install-packages", "reboot"} & set(map(word, stage.steps[: stage.preparing]))
        numbers = stage.detail["commands"]
        assert len(numbers) == len(stage.steps) and numbers == sorted(numbers)
        ended = NodeProgress(node="n", stage=stage.name, titles=[], step=len(stage.steps))
        assert task_status(stage, ended)["currentCommand"] == len(stage.detail["spec"]["template"]["spec"]["commands"])


@SEEDED
@given(
    drain=st.booleans(),
    steps=st.integers(0, 2),
    packages=st.sampled_from([[], ["all"]]),
    reboot=st.sampled_from(["Never", "Always", "IfRequired"]),
    systems=st.lists(st.sampled_from("abc"), min_size=1, max_size=8),
    canary=st.integers(0, 2),
)
def test_a_node_rollout_downloads_first_and_then_does_it_all_in_one_drain(
    drain, steps, packages, reboot, systems, canary
):
    steps = steps or int(not packages and reboot == "Never")
    nodes = {f"w{index}": system for index, system in enumerate(systems)}
    spec = NodeRolloutSpec(drain=drain, steps=[echo("own")] * steps, packages=packages, reboot=reboot)
    made = plan_rollout(spec, Policy(canary=canary), [node(*each) for each in nodes.items()])
    work = [*["install-packages"] * bool(packages), *["run-command"] * steps, *["flash"] * drain]
    work += [*["reboot", "confirm-boot"] * (reboot != "Never"), "health-gate"]
    wanted = [*["fetch-packages"] * bool(packages), "out", *(["drain", *work, "uncordon"] if drain else work), "in"]
    for name in nodes:
        assert [each for each in journey(made, name) if not each.startswith("check-")] == wanted
    if packages:
        first, *rest = made.stages[0].waves
        assert first.nodes == sorted(min(name for name in nodes if nodes[name] == each) for each in set(systems))
        assert sorted(made.stages[0].nodes) == sorted(nodes)
        assert set(sorted(nodes)[:canary]) <= {name for wave in (first, *rest[:1]) for name in wave.nodes}


def renewal(**options):
    spec = OperationSpec(renew_certificates=RenewCertificates())
    environment = KubeadmEnvironment(KubeadmOptions(**options), "https://r")
    return plan_operation(spec, environment, [node("cp"), node("w")], None)


def test_a_node_does_only_what_is_due_there():
    old, new = Version(1, 33, 5), Version(1, 34, 3)
    made = plan({"cp": new}, {"cp": new, "w": old}, new, packages=["all"], reboot="if-required")
    opening = ["fetch-packages", "preflight", "check-versions", "check-visit"]
    assert journey(made, "w", []) == opening
    assert journey(made, "w", ["reboot"]) == [*opening, "out", "drain", *ORDER[3:], "in"]
    assert Counter(journey(made, "w")) - Counter(journey(made, "w", ["own"])) == Counter(ORDER[1:2] + ORDER[4:6])

    renewing = renewal(packages=["security"], reboot="if-required")
    assert (renewing.goal, list(renewing.nodes)) == (
        "Renew certificates, update packages and reboot where required",
        ["cp"],
    )
    assert drains_of(journey(renewing, "cp")) == [[each for each in ORDER if each != "upgrade-kubelet"]]
    assert journey(renewing, "cp", ["own"])[-5:] == ["out", "renew-certificates", "new-containers", "health-gate", "in"]


def test_skipping_a_step_does_not_land_on_one_that_the_node_was_spared():
    progress = NodeProgress(node="n", stage="s", titles=list("abcde"), holding=True)
    failed = progress.after(Outcome(spares=[2, 3]), NOW).after(Outcome.failure("no"), NOW)
    assert failed.decided(Decision(verb="skip", attempt=1), NOW).step == 4


def test_control_planes_and_named_canaries_that_need_no_upgrade_still_go_first():
    old, new = Version(1, 33, 5), Version(1, 34, 3)
    made = plan({"cp": new}, {"cp": new, "a": new, "b": old, "c": new}, new, reboot="always", canary_nodes=["c"])
    assert [name for stage in made.stages if stage.drains for name in stage.nodes] == ["cp", "c", "b", "a"]


def test_what_cannot_be_visited_is_refused_by_name():
    def refusal(**options):
        with pytest.raises(BadInput) as error:
            environment = KubeadmEnvironment(KubeadmOptions.of(with_options(options)), "https://r")
            plan_operation(OperationSpec.model_validate(certificate_report_spec()), environment, [node("cp")], None)
        return str(error.value)

    assert refusal(reboot="always").startswith("slipway.dev/reboot: only an upgrade or a renewal")
    assert refusal(reboot="yes") == "slipway.dev/reboot: should be always or if-required."
    assert refusal(packages="all,kubelet").startswith("slipway.dev/packages: kubelet belongs to Kubernetes")
    assert refusal(**{"package-pins": "curl=1"}).startswith("slipway.dev/package-pins: only a FleetRollout")
    with pytest.raises(BadInput, match=r"nodehook/h: spec: whileDrained .* once"):
        hooks_of([NODE_HOOK.new("h") | {"spec": {"once": True, "whileDrained": [echo("x")]}}])


def test_a_visit_is_frozen_with_the_plan_and_its_absence_changes_no_signature():
    assert KubeadmOptions().planned() == {}
    asked = KubeadmOptions.of(with_options({"packages": " security, curl ,", "reboot": "always"}))
    assert asked.planned() == {"packages": ["curl", "security"], "reboot": "always"}


def test_an_old_runtime_blocks_unless_the_packages_may_replace_it():
    def finding(*packages):
        (found,) = check_runtimes(
            {"w": {"containerRuntimeVersion": "containerd://1.7.24"}}, [Version(1, 38, 0)], packages
        )
        return found

    assert finding().blocking and "--packages" in finding().text
    assert finding("security", "curl").blocking
    assert not finding("containerd.io=2.1.4-1").blocking and not finding("all").blocking


def test_records_and_the_closing_message_stay_small_with_5000_nodes_and_500_packages():
    changes = [PackageChange(name=f"libpackage-{n}", old="1.0-1", new=f"1:{n}.0.1-1+deb13u1") for n in range(500)]
    note = PackageNote.of(PackageUpdates(changes=changes, kept_back=["kubelet"], runtime="containerd://2.1.4")).wire()
    assert len(json.dumps(note)) < 1000
    reports = {f"w{n}": {PENDING: note, INSTALLED: note} for n in range(4999)} | {"late": {PENDING: note}, "down": {}}
    installed, runtime, left, kept = package_remarks(reports, reports)
    assert installed.startswith("Installed 500 packages (") and installed.endswith("and 490 more) on 4999 nodes.")
    assert ("2.1.4" in runtime, "were installed on down, late." in left, "kubelet" in kept) == (True, True, True)
    pins = {system: {each.name: each.new for each in changes} for system in "abc"}
    assert unpack_pins(pack_pins(pins)) == pins and len(pack_pins(pins)) < 20_000
