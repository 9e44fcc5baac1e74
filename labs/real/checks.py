"""A check is a function in CHECKS. It believes the nodes, etcd and the API servers, not Slipway's report."""

import time
from collections.abc import Callable

from labs.driver.commands import expect
from labs.real.cluster import Cluster
from labs.real.etcd import etcd_revert, external_quorum
from labs.real.layout import API_PORT, ETCD_PORT
from labs.real.preflight import preflight
from labs.real.reconfigure import agent_hangs, leader_crashes, reconfigure
from labs.real.recovery import recovery
from labs.real.trial import changes_on_trial, trial
from labs.real.upgrade import drain_once, upgrade
from labs.real.writer import while_writing


def renew_certs(cluster: Cluster) -> None:
    """Every API server and etcd member presents a new certificate, and every static pod has restarted once."""
    ports = (API_PORT,) if cluster.layout.external_etcd else (API_PORT, ETCD_PORT)
    before, began = cluster.serials(*ports), time.time()
    while_writing(cluster, "renew-certs", "--wait")
    expect("servers that still present the old certificate", cluster.serials(*ports) & before, set())
    for host in cluster.control_planes:
        restarted = sorted(event.subject for event in host.events(began) if event.what == "container stopping")
        expect(f"restarted on {host.name}", cluster.static_pods & set(restarted), cluster.static_pods)


CHECKS: dict[str, Callable[[Cluster], None]] = {
    "reconfigure": reconfigure,
    "agent-hangs": agent_hangs,
    "leader-crashes": leader_crashes,
    "preflight": preflight,
    "recovery": recovery,
    "etcd-revert": etcd_revert,
    "external-quorum": external_quorum,
    "upgrade": upgrade,
    "changes-on-trial": changes_on_trial,
    "trial": trial,
    "drain-once": drain_once,
    "renew-certs": renew_certs,
}
USUAL = ["reconfigure", "preflight", "recovery", "upgrade", "renew-certs"]
USUAL_WITH_EXTERNAL_ETCD = ["external-quorum", "upgrade", "renew-certs"]
