"""Rollout policies, counted from the lab's own records."""

import json
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from random import Random
from urllib.parse import parse_qs, urlparse

import pytest

from slipway_operator.core.health import problems_of
from slipway_operator.core.kinds import DAEMON_SET
from slipway_operator.core.objects import annotate, condition_of, dig, is_true, labels_of, name_of
from slipway_operator.core.progress import progress_of
from tests.support import guarded_workload, wait_until
from tests.support.histories import save_history
from tests.support.rollouts import (
    TARGET,
    assert_budgets_kept,
    assert_nothing_left,
    cordoned,
    custom,
    kubelets,
    most_down_at_once,
    repeats,
    upgrade,
)
from tests.support.waiting import stays

CYCLE = ("kubectlDrain", "kubeadmUpgradeNode", "kubectlUncordon")


def joined(lab):
    return [run.node for run in lab.ledger("upgrade node")]


@pytest.mark.slow
def test_fifty_nodes_with_a_canary_stop_inside_the_budget_and_finish_after_a_retry(make_lab):
    lab = make_lab(workers=50)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    guarded_workload(lab, replicas=6)
    lab.fault("fail", "worker-12", "restart kubelet", output="Job for kubelet.service failed")
    up = upgrade(lab, canary=1, soak="1s", max_unavailable="10%")
    assert "worker-12" in up.until("Failed", "Job for kubelet.service failed").message
    up.until("Failed", "no other was started")
    assert cordoned(lab) == {"worker-12"}
    assert len(joined(lab)) < 25
    canary_back, next_down = lab.timeline("uncordon")[0], lab.timeline("cordon")[1]
    assert canary_back.node == "worker-01" and next_down.time - canary_back.time >= 1

    assert lab.slipway("retry", "up").exit_code == 0
    up.until("Succeeded", timeout=300)
    assert set(kubelets(lab).values()) == {TARGET}
    assert 1 < most_down_at_once(lab) <= 5
    assert repeats(lab) == {("worker-12", "systemctl restart kubelet"): 2}
    assert_budgets_kept(lab)
    assert_nothing_left(lab)


@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_two_operations_on_two_workers_share_one_window_and_never_one_node(make_lab, overlap):
    lab = make_lab(control_planes=2 * overlap, workers=8 if overlap else 20)
    lab.start_worker(name="second")
    guarded_workload(lab, replicas=4)
    names, chance = [name_of(node) for node in lab.list("Node")], Random(overlap)
    for name in names:
        lab.fault("slow", name, "upgrade node", seconds=chance.uniform(0, 0.3), count=0)
    halves = ("", "") if overlap else (",".join(names[::2]), ",".join(names[1::2]))
    jobs = [
        custom(lab, *CYCLE, name=name, selector={}, max_unavailable=2, exclude=half, paused="true")
        for name, half in zip("ab", halves, strict=True)
    ]
    for job in jobs:
        job.until("Paused")
    for wake in range(10):
        for job in jobs:
            job.set(paused=None, lock_timeout=f"{60 + wake}m")
    for job in jobs:
        job.until("Succeeded", timeout=300)

    assert most_down_at_once(lab) == 2
    for name in names:
        assert [each.event for each in lab.timeline("cordon", "uncordon", node=name)] == ["cordon", "uncordon"] * (
            1 + overlap
        )
    masters = [each.event for each in lab.timeline("cordon", "uncordon") if each.node.startswith("cp-")]
    assert masters == ["cordon", "uncordon"] * 4 * overlap
    assert_budgets_kept(lab)
    assert_nothing_left(lab)


@pytest.mark.slow
def test_each_result_reaches_its_own_node_with_the_workflow_cache_off(make_lab):
    lab = make_lab(workers=100, worker_env={"SLIPWAY_WORKFLOW_CACHE": "0"})
    chance = Random(4)
    names = [name_of(node) for node in lab.list("Node") if name_of(node).startswith("worker")]
    bad = set(chance.sample(names, 5))
    for name in names:
        lab.fault(
            "fail" if name in bad else "slow", name, "upgrade node", seconds=chance.uniform(0, 1), output=f"<{name}>"
        )
    job = custom(lab, "kubeadmUpgradeNode", max_unavailable=20, failure_budget=5)
    summary = job.until("Failed", "95 of 100 nodes done", timeout=400)
    assert {question.node for question in summary.questions} == bad
    for task in lab.list("RuntimeTask"):
        node = task["spec"]["nodeName"]
        assert (f"<{node}>" in progress_of(task).message) == (node in bad)
    job.answer("retry")
    job.until("Succeeded")
    assert repeats(lab) == {(node, "kubeadm upgrade node"): 2 for node in bad}
    save_history(lab, job.workflow_id, "rollout-wide-window")


def test_the_window_counts_nodes_that_are_down_and_can_be_widened_meanwhile(make_lab):
    lab = make_lab(workers=3)
    lab.kubectl("cordon", "worker-3")
    job = custom(lab, *CYCLE, max_unavailable=1, exclude="worker-3")
    job.until("Running", "down or held: worker-3")
    assert not joined(lab)
    job.set(max_unavailable=2)
    job.until("Succeeded")
    assert (most_down_at_once(lab), cordoned(lab)) == (2, {"worker-3"})


def test_zones_go_one_at_a_time_behind_a_window_and_gates_with_a_soft_taint_ahead(make_lab):
    lab = make_lab(workers=6)
    zones = {name_of(node): labels_of(node)["topology.kubernetes.io/zone"] for node in lab.list("Node")}
    later = datetime.now(UTC) + timedelta(hours=2)
    closed = f"{later:%H:%M}-{later + timedelta(hours=1):%H:%M}"
    job = custom(
        lab, *CYCLE, one_zone_at_a_time="true", max_unavailable=6, gates="zone", soft_taint="true", window=closed
    )

    def tainted():
        nodes = lab.list("Node")
        return {name_of(n) for n in nodes if "PreferNoSchedule" in str(dig(n, "spec", "taints"))}

    job.until("Running", f"the maintenance window, which opens {later:%a %Y-%m-%d %H:%M} UTC")
    assert not joined(lab)
    job.set(window="00:00-24:00")
    for done in (2, 4):
        job.until("Running", f"{done} of 6 nodes done")
        wait_until(lambda: job.summary.questions)
        assert tainted() == set(zones) - {"cp-1", *joined(lab)}
        job.answer("approve")
    job.until("Succeeded")
    assert [zone for zone, _ in groupby(map(zones.get, joined(lab)))] == sorted(set(zones.values()))
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, "rollout-zones-and-gates")


@pytest.fixture
def prometheus():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.queries.append(parse_qs(urlparse(self.path).query)["query"][0])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(server.answer).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.queries, server.answer = [], {"status": "error", "error": "too many samples"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def test_the_query_gates_each_node_and_a_canary_that_sickens_in_its_soak_stops_the_rest(make_lab, prometheus):
    def vector(*values):
        return {"status": "success", "data": {"resultType": "vector", "result": [{"value": [0, v]} for v in values]}}

    lab = make_lab(workers=2)
    url = f"http://127.0.0.1:{prometheus.server_port}"
    job = custom(lab, *CYCLE, canary=1, soak="1h", prometheus_url=url, prometheus_query='up{node="$node"} == 1')
    job.until("Running", "too many samples")
    prometheus.answer = vector("1")
    job.set(ready_timeout="20m")
    job.until("Running", "the canaries to soak for 1h")
    prometheus.answer = vector()
    job.set(soak="2h")
    job.until("Failed", "worker-1: soak failed")
    assert (joined(lab), set(prometheus.queries)) == (["worker-1"], {'up{node="worker-1"} == 1'})

    prometheus.answer = vector("1")
    job.answer("skip")
    job.until("Succeeded")
    assert joined(lab) == ["worker-1", "worker-2"]
    save_history(lab, job.workflow_id, "rollout-canary-soak")


def test_a_soak_needs_a_canary_and_counts_no_time_that_nobody_watched(make_lab):
    def records():
        return list(map(progress_of, lab.list("RuntimeTask")))

    def soaked():
        return sum(each.soaked_seconds for each in records())

    lab = make_lab(workers=3)
    lab.fault("fail", "worker-1", "upgrade node")
    job = custom(lab, *CYCLE, canary=1, soak="1h", max_unavailable=2)
    job.until("Failed")
    job.answer("skip_node")
    wait_until(lambda: any(each.soaked_runs for each in records()))
    assert len(joined(lab)) == 2, "one node stands in for the canary that was left out"

    lab.stop_worker()
    lab.fault("kubelet-down", "worker-2")
    wait_until(lambda: not is_true(lab.get("Node", "worker-2"), "Ready"))
    job.set(soak="4s")
    lab.clear_faults()
    wait_until(lambda: is_true(node := lab.get("Node", "worker-2"), "Ready") and not problems_of(node))
    assert soaked() == 0
    lab.start_worker()
    job.until("Failed", "the canary was not Ready for a while")

    wait_until(lambda: not problems_of(lab.get("Node", "worker-2")))  # Kubernetes' own taints may come late.
    retried = time.time()
    job.answer("retry")
    job.until("Succeeded")
    assert soaked() >= 4
    assert lab.ledger("upgrade node", node="worker-3")[0].start - retried >= 4


def test_a_node_that_changed_since_it_was_last_read_is_judged_again_before_its_uncordon(make_lab):
    lab = make_lab(workers=1)
    lab.fault("hang", "worker-1", "upgrade node")
    job = custom(lab, *CYCLE, ready_timeout="2s")
    wait_until(lambda: joined(lab))
    lab.kubectl("taint", "node", "worker-1", "example.com/new:NoSchedule")
    lab.clear_faults()
    job.until("Failed", "taint example.com/new:NoSchedule")
    assert cordoned(lab) == {"worker-1"}


def test_the_next_node_waits_until_the_evicted_workload_is_available_again(make_lab):
    lab = make_lab(workers=2)
    guarded_workload(lab, replicas=2, min_available=0)
    lab.kubectl("taint", "nodes", "--all", "full=true:NoSchedule")
    job = custom(lab, *CYCLE)
    wait_until(lambda: lab.timeline("uncordon"))
    stays(lambda: joined(lab) == ["worker-1"])
    job.set(ready_timeout="1s")
    job.until("Failed", "Deployment default/shop to have 2 available")
    lab.kubectl("taint", "nodes", "--all", "full-")
    job.set(ready_timeout=None)
    job.answer("retry")
    job.until("Succeeded")


def test_nodes_that_leave_or_are_replaced_are_skipped_and_one_that_joins_is_reported(make_lab):
    lab = make_lab(workers=4)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    lab.fault("hang", "worker-1", "upgrade node")
    up = upgrade(lab)
    wait_until(lambda: joined(lab))
    lab.delete("Node", "worker-2")
    lab.add_node("worker-3")
    lab.add_node("worker-9")
    lab.delete("Node", "worker-1")
    message = up.until("Succeeded").message
    assert "gone from the cluster: worker-1, worker-2, worker-3." in message
    assert f"2 nodes not at {TARGET}: worker-3, worker-9." in message
    assert joined(lab) == ["worker-1", "worker-4"]
    assert_nothing_left(lab)


def test_the_worker_may_be_stopped_by_the_drain_that_it_runs(make_lab):
    lab = make_lab(workers=2)
    guarded_workload(lab, replicas=1, min_available=1)
    job = custom(lab, *CYCLE)
    job.until("Running", "is held by")
    assert lab.stop_worker() == 0
    lab.delete("PodDisruptionBudget", "shop")
    lab.start_worker()
    job.until("Succeeded")
    assert sorted(joined(lab)) == ["worker-1", "worker-2"]


def test_a_node_stays_cordoned_until_the_daemon_set_pods_that_were_ready_are_again(make_lab):
    def set_unready(app, unready):
        (pod,) = wait_until(lambda: lab.list("Pod", "default", labels=f"app={app}"))
        lab.patch("Pod", name_of(pod), annotate({"lab.slipway.dev/unready": str(unready).lower()}))
        wait_until(lambda: condition_of(lab.get("Pod", name_of(pod)), "Ready")["status"] == str(not unready))

    lab = make_lab(workers=1)
    for app in ("network", "broken-before"):
        template = {"metadata": {"labels": {"app": app}}, "spec": {"containers": [{"name": "c", "image": "c:1"}]}}
        lab.apply(
            DAEMON_SET.new(app, "default") | {"spec": {"selector": {"matchLabels": {"app": app}}, "template": template}}
        )
        set_unready(app, app == "broken-before")
    lab.fault("hang", "worker-1", "upgrade node")
    job = custom(lab, *CYCLE[:2], {"upgradeKubeletAndKubeactl": {"kubernetesVersion": "v1.33.5"}}, CYCLE[2])
    wait_until(lambda: joined(lab))
    set_unready("network", True)
    lab.clear_faults()
    wait_until(lambda: "Ready" in progress_of(lab.list("RuntimeTask")[0]).title)
    job.set(ready_timeout="1s")
    job.until("Failed", "DaemonSet default/network to be ready")
    assert (cordoned(lab), lab.timeline("eviction")) == ({"worker-1"}, [])

    set_unready("network", False)
    job.set(ready_timeout=None)
    job.answer("retry")
    job.until("Succeeded")
