"""Upgrades, renewals and custom workflows that go well."""

from slipway_operator.activities.kubeadm.models import GROUP
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.versions import Version
from tests.support import apply_upstream_crds, guarded_workload, wait_until
from tests.support.rollouts import (
    TARGET,
    Rollout,
    agents,
    assert_budgets_kept,
    assert_nothing_left,
    cordoned,
    custom,
    kubelets,
    most_down_at_once,
    reasons,
    repeats,
    upgrade,
)
from tests.support.upstream import upstream


def test_three_control_planes_finish_kubeadm_before_any_kubelet_is_replaced(make_lab):
    lab = make_lab(control_planes=3, workers=2)
    guarded_workload(lab, replicas=2)
    up = upgrade(lab)
    wait_until(lambda: agents(lab) == ["controller-agent-up"])
    up.until("Succeeded")

    ran = [(run.node, run.command) for run in lab.ledger() if "daemon-reload" not in run.argv]
    # The second worker node is prepared while the first is drained, so either of those two commands may come first.
    ran[7:9] = sorted(ran[7:9])
    assert ran == [
        ("cp-1", f"kubeadm upgrade apply {TARGET} --yes"),
        ("cp-2", "kubeadm upgrade node"),
        ("cp-3", "kubeadm upgrade node"),
        ("cp-1", "systemctl restart kubelet"),
        ("cp-2", "systemctl restart kubelet"),
        ("cp-3", "systemctl restart kubelet"),
        ("worker-1", "kubeadm upgrade node"),
        ("worker-1", "systemctl restart kubelet"),
        ("worker-2", "kubeadm upgrade node"),
        ("worker-2", "systemctl restart kubelet"),
    ]
    upgraded = [each.event for each in lab.timeline("api-server", "kubelet") if each.version == TARGET]
    assert upgraded == ["api-server"] * 3 + ["kubelet"] * 5
    story = [each.event for each in lab.timeline("cordon", "pod-gone", "kubelet", "uncordon", node="worker-1")]
    assert story[story.index("cordon") :][:4] == ["cordon", "pod-gone", "kubelet", "uncordon"]
    assert set(kubelets(lab).values()) == {TARGET}
    assert most_down_at_once(lab) == 1
    assert_budgets_kept(lab)
    assert_nothing_left(lab)

    done = up.get()
    assert "finalizers" not in done["metadata"]
    assert done["status"].keys() >= {"startTime", "completionTime"}
    counters = {"phase": "Succeeded", "groups": 6, "succeededGroups": 6, "runningGroups": 0, "failedGroups": 0}
    assert done["status"].items() >= counters.items()
    groups = lab.list("RuntimeTaskGroup")
    assert [
        (name_of(g), g["status"]["phase"], g["status"]["nodes"], g["status"]["succeededNodes"]) for g in groups
    ] == [
        (f"up-{TARGET}-00-preflight", "Succeeded", 5, 5),
        (f"up-{TARGET}-00-upgrade-etcd", "Succeeded", 3, 3),
        (f"up-{TARGET}-01-upgrade-apply", "Succeeded", 1, 1),
        (f"up-{TARGET}-02-upgrade-cp", "Succeeded", 2, 2),
        (f"up-{TARGET}-02-upgrade-cp-kubelet", "Succeeded", 3, 3),
        (f"up-{TARGET}-04-upgrade-worker", "Succeeded", 2, 2),
    ]
    task = lab.get("RuntimeTask", f"up-{TARGET}-04-upgrade-worker-worker-2")
    assert labels_of(task).items() >= (labels_of(done) | {f"{GROUP}/taskgroup": "upgrade-worker"}).items()
    assert labels_of(done)[f"{GROUP}/operation"] == "up"
    assert task["metadata"]["ownerReferences"][0]["uid"] == groups[-1]["metadata"]["uid"]
    assert (task["status"]["phase"], task["status"]["commandProgress"]) == ("Succeeded", "5/5")
    assert reasons(lab, name_of(task)) == {"CommandCompleted": 5}

    ran = len(lab.ledger())
    assert "nothing to do" in upgrade(lab, name="again").until("Succeeded").message
    assert len(lab.ledger()) == ran


def test_upstreams_samples_succeed_unchanged_under_upstreams_crds(make_lab):
    lab = make_lab(control_planes=1, workers=1, version="v1.23.0")
    apply_upstream_crds(lab, "kubeadm")
    samples = {
        "operator_v1alpha1_operation.yaml": ("upgrade", []),
        "renew-apiserver.yaml": ("renew", ["kubeadm certs renew apiserver"]),
        "upgrade-v1.24.1-auto.yaml": (
            "upgrade-v1.24.1",
            ["kubeadm upgrade apply v1.24.1 --yes", "kubeadm upgrade node"],
        ),
    }
    expected = []
    for file, (name, commands) in samples.items():
        lab.kubectl("apply", "-f", upstream("kubeadm", "samples", file))
        lab.kubectl("wait", f"operation/{name}", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s")
        expected += commands
        assert [run.command for run in lab.ledger("kubeadm")] == expected
        assert bool(lab.timeline("cordon")) == name.endswith("1.24.1")
    assert set(kubelets(lab).values()) == {"v1.24.1"}
    assert Rollout(lab, lab.get("Operation", "upgrade")).status["succeededGroups"] == 4


def test_one_node_crosses_two_minors_and_kube_proxy_waits_its_turn(make_lab):
    lab = make_lab(control_planes=1, workers=0, version="v1.32.4")
    guarded_workload(
        lab, replicas=1, min_available=0, pod={"tolerations": [{"key": "node-role.kubernetes.io/control-plane"}]}
    )
    spec = {"upgrade": {"kubernetesVersion": "1.34.3", "upgradeKubeProxyAtLast": True}}
    upgrade(lab, spec=spec, via="1.33.5").until("Succeeded")

    assert [run.command for run in lab.ledger() if "daemon-reload" not in run.argv] == [
        command
        for version in ("v1.33.5", TARGET)
        for command in (
            f"kubeadm upgrade apply {version} --yes --skip-phases=addon/kube-proxy",
            "systemctl restart kubelet",
            "kubeadm upgrade node phase addon kube-proxy",
        )
    ]
    assert_nothing_left(lab)


def test_a_half_upgraded_cluster_is_finished_from_local_binaries_and_a_persons_cordon_stays(make_lab):
    lab = make_lab(control_planes=1, workers=2)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    lab.set_version("worker-1", kubelet=TARGET)
    lab.preinstall(TARGET, node="worker-2")
    lab.fault("missing-file", count=0)
    lab.kubectl("cordon", "worker-2")
    upgrade(lab, spec={"upgrade": {"kubernetesVersion": TARGET, "local": True}}).until("Succeeded")

    assert {run.node for run in lab.ledger()} == {"worker-2"}
    assert {Version.parse(version) for version in kubelets(lab).values()} == {Version(1, 34, 3)}
    assert cordoned(lab) == {"worker-2"}


def test_the_users_config_patches_and_ignored_checks_reach_kubeadm(make_lab):
    lab = make_lab(control_planes=1, workers=0)
    config = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\napply:\n  imagePullPolicy: Never\n"
    for name, file in {"config": f"upgrade.yaml={config}", "patches": "etcd_merge.yaml=metadata: {}"}.items():
        lab.kubectl("create", "configmap", name, "-n", "slipway-system", f"--from-literal={file}")
    upgrade(lab, kubeadm_config="config", kubeadm_patches="patches", ignore_preflight_errors="Swap, CreateJob").until(
        "Succeeded"
    )

    (apply,) = lab.ledger("upgrade apply")
    assert apply.argv[-1] == "--ignore-preflight-errors=Swap,CreateJob"
    written = lab.root("cp-1") / apply.argv[-2].removeprefix("--config=/")
    assert "imagePullPolicy: Never" in written.read_text()
    assert f"directory: /{written.parent.relative_to(lab.root('cp-1'))}/patches" in written.read_text()
    assert (written.parent / "patches" / "etcd+merge.yaml").read_text() == "metadata: {}\n"


def test_a_custom_workflow_that_never_uncordons_leaves_its_nodes_drained(make_lab):
    lab = make_lab(workers=2)
    custom(lab, "preflight", "kubectlDrain", "pass").until("Succeeded")
    assert cordoned(lab) == {"worker-1", "worker-2"}
    assert [name_of(task) for task in lab.list("RuntimeTask")] == ["job-01-custom-worker-1", "job-01-custom-worker-2"]
    assert not repeats(lab)
