"""The query gate and the example alerts, through Debian's Prometheus and promtool."""

import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import urllib3
import yaml

from labs.driver.debian import unpack
from slipway_operator.activities.rollout.health.gates import ask_prometheus
from slipway_operator.core.policy import Policy
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.ports import free_port
from tests.support import wait_until
from tests.support.node_rollouts import WORKERS, echo, node_rollout

ALERTS = Path(__file__).parents[2] / "deploy" / "alerts.yaml"
CASES = Path(__file__).with_name("alerts.test.yaml")
SERVING = 'serving{node="$node"} == 1'

pytestmark = [pytest.mark.e2e, pytest.mark.skipif(not shutil.which("apt-get"), reason="Prometheus comes from Debian")]


@pytest.fixture(scope="module")
def programs():
    return unpack(["prometheus"], suite="bookworm")


class Prometheus:
    """It scrapes the file `metrics`, and a worker that exports at `worker`."""

    def __init__(self, folder):
        self.metrics = folder / "metrics"
        self.address, self.worker = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.url = f"http://{self.address}"

    def export(self, serving):
        draft = self.metrics.with_suffix(".new")
        draft.write_text("".join(f'serving{{node="{node}"}} {value}\n' for node, value in serving.items()))
        draft.replace(self.metrics)

    def obstacle(self, query, node="worker-1", path=""):
        return run_blocking(ask_prometheus(Policy(prometheus_url=self.url + path, prometheus_query=query), node))


@pytest.fixture(scope="module")
def prometheus(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    server = Prometheus(folder)
    server.export({"worker-1": 1, "worker-2": 0})

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        targets = [f"127.0.0.1:{files.server_port}", server.worker]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "lab", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={server.address}"]
        with subprocess.Popen([programs / "prometheus", *flags], cwd=folder) as process:
            try:
                wait_until(lambda: not server.obstacle(SERVING), "the first scrape")
                yield server
            finally:
                process.kill()
                files.shutdown()


def test_each_alert_fires_when_it_should_and_only_then(programs):
    for argv in (["check", "rules", ALERTS], ["test", "rules", CASES]):
        done = subprocess.run([programs / "promtool", *argv], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    rules = {rule["alert"] for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
    for fires in (True, False):
        assert {case["alertname"] for case in cases if ("exp_alerts" in case) == fires} == rules


def test_only_a_sample_passes_the_gate(prometheus):
    assert prometheus.obstacle(SERVING) == prometheus.obstacle('serving{node="worker-2"} == 0') == ""
    assert "empty or NaN" in prometheus.obstacle(SERVING, "worker-2")
    for query, words in {
        "no_such_metric": "empty or NaN",
        "vector(0) / 0": "empty or NaN",
        "1": "instant vector",
        "serving[1m]": "instant vector",
        "serving{": "parse error",
        "serving + on() serving": "duplicate series",
    }.items():
        assert words in prometheus.obstacle(query), query
    assert "to answer the query" in prometheus.obstacle(SERVING, path="/elsewhere")


def test_a_real_query_gates_a_node_and_its_failure_raises_the_alert(prometheus, make_lab):
    lab = make_lab(workers=2, worker_env={"SLIPWAY_METRICS_ADDRESS": prometheus.worker})
    policy = {"prometheusUrl": prometheus.url, "prometheusQuery": SERVING}
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("patch")], policy=policy)
    job.until("Running", "the Prometheus query, whose result is empty")
    job.set(ready_timeout="1s")
    job.until("Failed", "worker-2: uncordon failed")

    def alerts():
        listed = urllib3.request("GET", f"{prometheus.url}/api/v1/alerts").json()["data"]["alerts"]
        return [(alert["labels"]["alertname"], alert["labels"].get("kind")) for alert in listed]

    wait_until(lambda: alerts() == [("SlipwayOperationFailed", "NodeRollout")])
    prometheus.export({"worker-1": 1, "worker-2": 1})
    job.set(ready_timeout="15m")
    job.answer("retry")
    job.until("Succeeded")
    # With no HealthCheck, planning asks once and no node does.
    assert sum("/healthchecks" in request["requestURI"] for request in lab.audit()) == 1
