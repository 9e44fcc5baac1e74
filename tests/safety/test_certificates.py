"""Renewal, with the real kubeadm issuing the certificates in a machine's scratch root."""

from datetime import UTC, datetime

import pytest
from cryptography import x509

from slipway_operator.activities.kubeadm.certificates import container_ids, validity_hours
from slipway_operator.core.objects import name_of
from slipway_operator.lab.simulators.certificates import issue
from tests.support import wait_until
from tests.support.rollouts import assert_nothing_left, operation, upgrade

PKI, MANIFESTS = "etc/kubernetes/pki", "etc/kubernetes/manifests"


def days_left(lab, node, stem):
    certificate = x509.load_pem_x509_certificate((lab.root(node) / PKI / f"{stem}.crt").read_bytes())
    return round((certificate.not_valid_after_utc - datetime.now(UTC)).total_seconds() / 86400)


def containers(lab, node):
    pods = lab.list("Pod", "kube-system", fields=f"spec.nodeName={node}")
    return {name_of(pod): container_ids([pod]) for pod in pods}


def test_renewal_restarts_the_static_pods_one_control_plane_at_a_time(make_lab):
    lab = make_lab(control_planes=2, workers=0, agents="processes")
    lab.call("real_certificates", node="cp-1")
    before = {node: containers(lab, node) for node in ("cp-1", "cp-2")}
    files = sorted((lab.root("cp-1") / MANIFESTS).iterdir())
    assert days_left(lab, "cp-1", "apiserver") == 100
    lab.fault("hang", "cp-1", "certs renew")
    renew = operation(lab, "renew", {"renewCertificates": {}})
    wait_until(lambda: lab.ledger("certs renew"))
    lab.kill_agents("cp-1")
    # With the kubelet away nothing restarts, so the next control plane must wait.
    lab.fault("kubelet-down", "cp-1")
    lab.clear_faults("hang")
    wait_until(lambda: "slipway.dev/certificates" in files[-1].read_text())
    lab.kill_agents("cp-1")
    assert sorted((lab.root("cp-1") / MANIFESTS).iterdir()) == files
    assert (containers(lab, "cp-1"), lab.ledger(node="cp-2")) == (before["cp-1"], [])
    lab.clear_faults()
    renew.until("Succeeded")

    assert [(run.node, run.command) for run in lab.ledger()] == [(node, "kubeadm certs renew all") for node in before]
    for node, old in before.items():
        new = containers(lab, node)
        assert len(old) == 4
        assert all(new[pod] and new[pod] != ids for pod, ids in old.items())
        assert [days_left(lab, node, stem) for stem in ("apiserver", "etcd/peer")] == [365, 365]
    assert_nothing_left(lab)


def test_an_external_ca_is_refused_and_only_a_certificates_readers_restart(make_lab):
    lab = make_lab(workers=0)
    (lab.root("cp-1") / PKI / "ca.key").unlink()
    before = containers(lab, "cp-1")
    report = {row.split()[1]: row.split()[3:] for row in lab.slipway("certs").stdout.splitlines()}
    assert (report["apiserver"], report["etcd-peer"]) == (["99d", "ca", "(external)"], ["99d", "etcd-ca"])
    assert lab.list("Operation") == []
    everything = operation(lab, "all", {"renewCertificates": {}})
    message = everything.until("Failed").message
    assert "an external CA signs admin.conf, apiserver," in message
    assert "there is no /etc/kubernetes/pki/ca.key" in message
    assert lab.ledger() == []
    everything.set(cancel="true")

    operation(lab, "peer", {"renewCertificates": {"commands": ["etcd-peer"]}}).until("Succeeded")
    assert [pod for pod, ids in containers(lab, "cp-1").items() if ids != before[pod]] == ["etcd-cp-1"]


def test_neither_a_renewal_nor_an_upgrade_shortens_a_long_lived_certificate(make_lab):
    lab = make_lab(workers=1, version="v1.34.1")
    (lab.root("cp-1") / PKI / "etcd/peer.crt").write_bytes(issue("peer", days=3650))
    named = operation(lab, "named", {"renewCertificates": {"commands": ["apiserver", "etcd-peer"]}})
    assert "a renewal would shorten etcd-peer" in named.until("Failed").message
    assert lab.ledger() == []
    named.set(cancel="true")

    before = containers(lab, "cp-1")
    upgrade(lab, control_plane_only="true").until("Succeeded")
    assert lab.ledger("upgrade apply --certificate-renewal=false")
    assert [days_left(lab, "cp-1", stem) for stem in ("apiserver", "etcd/server", "etcd/peer")] == [365, 365, 3650]
    assert not [pod for pod, ids in containers(lab, "cp-1").items() if ids == before.get(pod)]

    operation(lab, "all", {"renewCertificates": {}}).until("Succeeded")
    assert (len(lab.ledger("certs renew apiserver-etcd-client")), days_left(lab, "cp-1", "etcd/peer")) == (2, 3650)
    assert "etcd-peer was left alone" in str(lab.get("RuntimeTask", "all-01-renew-cp-1"))


@pytest.mark.parametrize(("period", "hours"), [(None, 8760), ("87600h0m0s", 87600), ("1.5h30m", 2)])
def test_kubeadms_validity_period(period, hours):
    assert validity_hours({"certificateValidityPeriod": period}) == hours
