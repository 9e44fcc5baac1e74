"""Clusters as people have them: edited by hand, without an addon, left half upgraded, or going to the next minor."""

import yaml

from slipway_operator.activities.kubeadm.certificates import container_ids
from slipway_operator.core.objects import name_of
from tests.support import wait_until
from tests.support.rollouts import TARGET, assert_nothing_left, kubelets, operation, reasons, upgrade

MANIFESTS, FLAG = "etc/kubernetes/manifests", "encryption-provider-config"
COMMENT = "# Managed by Ansible\n"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def configure(lab, **fields):
    text = lab.get("ConfigMap", "kubeadm-config", "kube-system")["data"]["ClusterConfiguration"]
    data = {"ClusterConfiguration": yaml.safe_dump(yaml.safe_load(text) | fields)}
    lab.patch("ConfigMap", "kubeadm-config", {"data": data}, "kube-system")


def add_kube_vip(root):
    volume = {"name": "kubeconfig", "hostPath": {"path": "/etc/kubernetes/admin.conf"}}
    spec = {"containers": [{"name": "kube-vip", "image": "kube-vip"}], "volumes": [volume]}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kube-vip", "namespace": "kube-system"}}
    (root / "vip.yaml").write_text(COMMENT + yaml.safe_dump(manifest | {"spec": spec}))
    (root / "vip.yaml").rename(root / MANIFESTS / "vip.yaml")


def kube_vip(lab):
    return container_ids(pod for pod in lab.list("Pod", "kube-system") if name_of(pod) == "kube-vip-cp-1")


def tag_of(lab, kind, name):
    return lab.get(kind, name, "kube-system")["spec"]["template"]["spec"]["containers"][0]["image"].split(":")[1]


def test_a_stock_cluster_goes_to_the_latest_1_35_with_no_finding_though_var_is_noexec(make_lab):
    lab = make_lab(workers=1, version=TARGET)
    flags = lab.root("worker-1") / "var/lib/kubelet/kubeadm-flags.env"
    assert "--pod-infra-container-image" in flags.read_text()
    lab.fault("fail", "worker-1", "kubeadm version", probe=True, exit_code=126)
    add_kube_vip(lab.root("cp-1"))
    before = wait_until(lambda: kube_vip(lab))
    assert upgrade(lab, "v1.35").until("Succeeded").message.count("\n") == 0

    assert kube_vip(lab) not in ([], before)
    assert (lab.root("cp-1") / MANIFESTS / "vip.yaml").read_text().startswith(COMMENT)
    assert set(kubelets(lab).values()) == {"v1.35.1"}
    assert (tag_of(lab, "DaemonSet", "kube-proxy"), tag_of(lab, "Deployment", "coredns")) == ("v1.35.1", "v1.13.1")
    assert not {"PlanWarning", "PreflightWarning"} & reasons(lab, "up").keys()
    assert lab.ledger("kubeadm upgrade plan v1.35.1", node="cp-1", probes=True)
    assert lab.ledger("kubeadm upgrade node phase preflight", node="worker-1", probes=True)
    assert sorted(file.name for file in (lab.root("worker-1") / "usr/bin").iterdir()) == [
        "kubeadm",
        "kubectl",
        "kubelet",
    ]


def test_what_would_be_lost_or_refused_is_found_first_and_mended_without_a_cancel(make_lab):
    lab = make_lab(workers=0)
    root = lab.root("cp-1")
    api_server = root / MANIFESTS / "kube-apiserver.yaml"
    edit(api_server, "    - kube-apiserver\n", f"    - kube-apiserver\n    - --{FLAG}=/secret\n")
    edit(root / "var/lib/kubelet/config.yaml", "cgroupDriver", "maxPods: 250\ncgroupDriver")
    lab.kubectl("set", "resources", "deployment/coredns", "-n", "kube-system", "--limits=memory=1Gi")
    lab.kubectl("cordon", "cp-1")
    up = upgrade(lab)
    message = up.until("Failed").message
    assert f"[hand-edits/cp-1/kube-apiserver] kubeadm will discard the edits to --{FLAG} in" in message
    assert "[hand-edits/cp-1/kubelet] kubeadm will discard the edits to maxPods in" in message
    assert "[hand-edits/coredns] kubeadm will reset resources in the Deployment" in message
    assert "add CreateJob to slipway.dev/ignore-preflight-errors" in message
    assert "/secret" not in message

    configure(lab, apiServer={"extraArgs": [{"name": FLAG, "value": "/secret"}]})
    stray = root / MANIFESTS / "kube-scheduler.yaml.bak"
    stray.write_bytes(stray.with_suffix("").read_bytes())
    up.set(kubeadm_patches="absent", ignore_preflight_errors="CreateJob", ignore_findings="hand-edits/coredns")
    up.answer("retry")
    up.until("Failed", "the ConfigMap slipway-system/absent is missing")
    patch = "--from-literal=kubeletconfiguration.yaml=maxPods: 250"
    lab.kubectl("create", "configmap", "absent", "-n", "slipway-system", patch)
    up.answer("retry")
    message = up.until("Failed").message
    assert f"[manifests/cp-1] On cp-1, /{MANIFESTS}/{stray.name} defines the same pod as" in message
    assert message.count("\n[") + message.count(" [") == 1
    assert lab.ledger() == []

    stray.unlink()
    lab.fault("kubeadm-warns", output="this runtime is old")
    up.answer("retry")
    assert f"Preflight on cp-1: kubeadm {TARGET} warns: this runtime is old" in up.until("Succeeded").message
    (apply,) = lab.ledger("upgrade apply")
    assert [word.partition("=")[0] for word in apply.argv[-2:]] == ["--patches", "--ignore-preflight-errors"]
    assert f"--{FLAG}=/secret" in api_server.read_text()


def test_a_kubelet_that_systemd_does_not_run_is_not_upgraded(make_lab):
    lab = make_lab(workers=0)
    message = upgrade(lab, binary_dir="/usr/local/bin").until("Failed").message
    assert "systemd runs /usr/bin/kubelet on cp-1, but binary-dir would replace /usr/local/bin/kubelet" in message
    assert (lab.ledger(), lab.timeline("cordon")) == ([], [])


def test_addons_that_kubeadm_left_fail_the_check_and_a_new_operation_finishes_them(make_lab):
    lab = make_lab(workers=0, version="v1.31.4")
    # It runs Cilium, and goes to the release that would bring kube-proxy back.
    lab.delete("DaemonSet", "kube-proxy", "kube-system")
    lab.delete("ConfigMap", "kube-proxy", "kube-system")
    lab.patch("Deployment", "coredns", {"metadata": {"managedFields": [{}]}}, "kube-system")
    lab.kubectl("set", "image", "deployment/coredns", "-n", "kube-system", "coredns=coredns:v1.11.1")
    lab.fault("addons-fail")
    first = upgrade(lab, "v1.32.0", name="first")
    first.until("Failed", "addon/coredns")
    first.answer("skip")
    first.until("Failed", "kubeadm has run for v1.32.0, but coredns is v1.11.1")
    first.set(cancel="true")
    first.until("Cancelled")

    upgrade(lab, "v1.32.0").until("Succeeded")
    assert [run.command for run in lab.ledger("kubeadm")] == [
        "kubeadm upgrade apply v1.32.0 --yes --skip-phases=addon/kube-proxy"
    ] * 2
    assert (tag_of(lab, "Deployment", "coredns"), lab.list("DaemonSet", "kube-system")) == ("v1.11.3", [])
    assert_nothing_left(lab)


def test_a_renewal_restarts_kube_vip_and_leaves_out_what_an_external_etcd_signs(make_lab):
    lab = make_lab(workers=0)
    root = lab.root("cp-1")
    for file in (f"{MANIFESTS}/etcd.yaml", "etc/kubernetes/pki/etcd/ca.key"):
        (root / file).unlink()
    add_kube_vip(root)
    before = wait_until(lambda: kube_vip(lab))
    operation(lab, "renew", {"renewCertificates": {}}).until("Succeeded")
    assert kube_vip(lab) not in ([], before)
    assert "apiserver-etcd-client was not renewed" in str(lab.list("RuntimeTask"))
