"""etcd as part of an upgrade: its patches, a member that does not come back, and an etcd outside the cluster."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.kubeadm.cluster import Images, with_tag
from slipway_operator.activities.kubeadm.etcd import check_path, moves
from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.core.errors import BadInput
from slipway_operator.core.etcd import Member, ailing
from slipway_operator.core.versions import Version
from tests.support import wait_until
from tests.support.node_rollouts import node_rollout
from tests.support.rollouts import TARGET, assert_nothing_left, kubelets, reasons, repeats, upgrade

MANIFEST, BACKUPS = "etc/kubernetes/manifests/etcd.yaml", "var/lib/slipway/backups"


def etcd_tags(lab):
    """Each change of a member's pod, in order."""
    return [(each.node, each.name[5:]) for each in lab.timeline("static-pod") if each.name.startswith("etcd:")]


def snapshots(lab, node):
    return sorted(file.parent.name.partition("-before-")[2] for file in (lab.root(node) / BACKUPS).glob("*/etcd.db"))


def path_of(minors, cluster=None):
    return [(hop, Images.of(cluster or {}, "").etcd_of(hop)) for hop in (Version(1, minor, 1) for minor in minors)]


def pinned(tag):
    return {"etcd": {"local": {"imageTag": tag}}}


def test_a_stock_1_33_reaches_1_37_with_one_command(make_lab):
    lab = make_lab(control_planes=2, workers=1, version="v1.33.4", pace=0.02)
    said = lab.slipway("upgrade", "--to", "v1.37", "--wait", timeout=400)
    assert said.exit_code == 0, said.output

    assert set(kubelets(lab).values()) == {"v1.37.1"}
    tags = ["3.5.32-0", "3.6.5-0", "3.6.6-0", "3.6.8-0", "3.6.11-0", "3.7.0-0"]
    assert etcd_tags(lab) == [(f"cp-{number}", tag) for tag in tags for number in (1, 2)]
    assert snapshots(lab, "cp-1") == ["etcd-3.5.32-0", "etcd-3.6.11-0", "v1.34.3", "v1.35.1", "v1.36.1", "v1.37.1"]
    assert snapshots(lab, "cp-2") == []
    assert "PreflightWarning" not in reasons(lab, "upgrade-v1-37")
    assert_nothing_left(lab)


def test_a_missing_image_is_found_first_and_a_lone_member_is_put_back_without_an_api_server(make_lab):
    lab = make_lab(workers=1, proxy=True, agents="processes")
    manifest = lab.root("cp-1") / MANIFEST
    manifest.write_text(original := f"# Ours\n{manifest.read_text()}")
    lab.call("remove_images", node="cp-1", names=["etcd:3.5.32-0"])
    lab.fault("missing-image", step="3.5.32-0", count=0)
    lab.fault("image-crashes", step="etcd 3.5.33-0")
    up = upgrade(lab, control_plane_only="true", ready_timeout="4s")
    message = up.until("Failed", "cp-1 lacks images.lab.invalid/etcd:3.5.32-0").message
    assert "slipway.dev/etcd-tag" in message
    assert (manifest.read_text(), snapshots(lab, "cp-1")) == (original, [])

    up.set(etcd_tag="3.5.33-0")
    up.answer("retry")
    wait_until(lambda: ("cp-1", "3.5.33-0") in etcd_tags(lab))
    assert lab.kill_agents("cp-1") == 1  # The next one cannot read its task.
    up.until("Failed", "The old manifest was put back, and 3.5.21 is running")
    assert (manifest.read_text(), lab.ledger()) == (original, [])

    up.set(ready_timeout="2m")
    up.answer("retry")
    up.until("Succeeded")
    assert [tag for _, tag in etcd_tags(lab)][-4:] == ["3.5.33-0", "3.5.21-0", "3.5.33-0", "3.6.5-0"]
    assert (snapshots(lab, "cp-1"), repeats(lab)) == (["etcd-3.5.32-0", TARGET], {})


def test_only_the_findings_name_lets_kubeadm_move_an_etcd_that_was_skipped(make_lab):
    lab = make_lab(workers=1)
    lab.fault("image-crashes", step="etcd")
    up = upgrade(lab, control_plane_only="true", ready_timeout="1s")
    up.until("Failed", "The old manifest was put back")
    up.set(ready_timeout="2m")
    up.answer("skip_node")
    up.until("Failed", "etcd on cp-1 is still older than v3.5.32")
    assert lab.ledger() == []
    up.set(ignore_findings="etcd-version/3.6")
    up.answer("retry")
    wait_until(lambda: lab.ledger("upgrade apply"))


def test_an_external_etcd_is_backed_up_and_no_control_plane_goes_down_while_another_member_is(make_lab):
    lab = make_lab(control_planes=3, workers=0, version="v1.34.1")
    lab.call("external_etcd")
    lab.fault("static-pod-down", "cp-3")
    reboot = node_rollout(lab, "reboot", reboot="Always")
    waiting = reboot.until(saying="the external etcd to be healthy: cp-3: ")
    assert "control-plane/cp-3" in waiting.message
    assert (lab.ledger(), lab.timeline("cordon")) == ([], [])

    lab.fault("static-pod-stuck", "cp-1")
    lab.clear_faults("static-pod-down")
    reboot.until(saying="the external etcd to be healthy: cp-1: ")
    assert [run.node for run in lab.ledger("reboot")] == ["cp-1"]
    lab.clear_faults()
    reboot.set(cancel="true")
    reboot.until("Cancelled")

    lab.fault("etcd-no-gateway", count=0)
    up = upgrade(lab, failure_budget="3")
    wait_until(lambda: len(up.summary.questions) == 3)
    assert "[backup/etcd] Slipway cannot take a snapshot" in up.summary.message
    lab.clear_faults()
    up.answer("retry")
    up.until("Succeeded")
    assert (snapshots(lab, "cp-1"), etcd_tags(lab)) == ([TARGET], [])
    assert_nothing_left(lab)


@pytest.mark.parametrize(
    ("etcd", "minors", "cluster", "patches"),
    [
        ("3.5.15", range(32, 34), {}, {}),
        ("3.5.15", range(32, 35), {}, {34: "v3.5.32"}),
        ("3.5.26", range(34, 38), {}, {34: "v3.5.32", 37: "v3.6.11"}),
        ("3.5.32", range(34, 37), {}, {}),
        ("3.6.12", range(35, 38), {}, {}),
        ("3.5.21", [34], pinned("3.5.21-0"), {}),
        ("3.5.21", [33], pinned("v3.6.4"), {33: "v3.5.32"}),
        ("3.5.21", [34], {"etcd": {"external": {"endpoints": ["https://etcd"]}}}, {}),
    ],
)
def test_the_patches_that_a_path_needs(etcd, minors, cluster, patches):
    found = moves(Version.parse(etcd), path_of(minors, cluster))
    assert {move.release.minor: str(move.patch) for move in found if move.patch} == patches


@pytest.mark.parametrize(
    ("etcd", "minors", "cluster", "found"),
    [
        ("3.5.21", range(34, 38), {}, {"etcd-version/3.6": True, "etcd-version/3.7": False}),
        ("3.5.32", [37], {}, {"etcd-version/3.7": True}),
        ("3.5.32", [35, 36], pinned("3.5.32-0"), {"etcd-version/pinned": True}),
        ("3.5.32", [35], pinned("3.5.32-0"), {}),
    ],
)
def test_a_plan_without_the_patch_blocks_only_at_the_hop_concerned(etcd, minors, cluster, found):
    findings = check_path(Version.parse(etcd), path_of(minors, cluster), prepared=[])
    assert {each.name: each.blocking for each in findings} == found


@settings(derandomize=True, deadline=None)
@given(st.integers(31, 36), st.integers(1, 6), st.integers(0, 40))
def test_no_planned_path_enters_a_minor_of_etcd_below_its_patch(start, minors, patch):
    running = Version(3, 5 if start < 34 else 6, patch)
    path = path_of(range(start + 1, min(start + minors, 37) + 1))
    patches = {move.release: move.patch for move in moves(running, path) if move.patch}
    assert check_path(running, path, patches) == []
    for release, brought in path:
        running = max(running, patches.get(release, running))
        if brought and brought.minor > running.minor:
            assert running.patch >= {5: 32, 6: 11}[running.minor]
        running = max(running, brought or running)


@pytest.mark.parametrize("tags", ["latest", "registry/etcd:3.5.32-0", "3.5.26-0", "3.7.1-0", "3.5.32-0,v3.5.33"])
def test_a_tag_that_would_not_prepare_etcd_is_refused(tags):
    with pytest.raises(BadInput, match=r"slipway\.dev/etcd-tag: "):
        KubeadmOptions.of({"metadata": {"annotations": {"slipway.dev/etcd-tag": tags}}})


def test_the_patch_comes_from_the_same_repository_in_its_own_spelling():
    assert with_tag("mirror:5000/k8s/etcd:3.5.21-0@sha256:ab", "3.5.32-0") == "mirror:5000/k8s/etcd:3.5.32-0"
    assert Images.of(pinned("v3.6.4"), "").etcd_tag(Version(3, 5, 32)) == "v3.5.32"


def test_a_member_goes_by_the_name_of_its_control_plane():
    nodes = {"cp-1": {"status": {"addresses": [{"address": "192.0.2.1"}]}}}
    members = [Member(name=f"etcd{n}", url=f"https://192.0.2.{n}:2379", ailment="down" * (n < 3)) for n in (1, 2, 3)]
    assert ailing(members, nodes) == {"cp-1": "down", "etcd2": "down"}
