"""Labs for end-to-end tests. Each pytest process keeps one running, and resets it for each test."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from slipway_operator.lab.settings import Fleet
from tests.support import UPSTREAM, waiting
from tests.support.reuse import ReusedLab


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would every command that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "needs_git_history: may be skipped even in CI, whose clone can be shallow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that asks for a lab needs no mark to stay out of `./run test quick`."""
    for item in items:
        if "_running_labs" in item.fixturenames:
            item.add_marker("e2e")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    excused = hasattr(report, "wasxfail") or item.get_closest_marker("needs_git_history")
    if report.skipped and not excused and os.environ.get("SLIPWAY_NO_SKIPS") and UPSTREAM.is_dir():
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip beside ../shared. {report.longrepr[2]}"
    # A wait that has timed out has described the labs already.
    if report.failed and call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
        report.sections += [("lab", waiting.describe(lab)) for lab in waiting.labs_in_use]
    return report


@pytest.fixture(scope="session")
def _running_labs(tmp_path_factory):
    labs = {}

    def running(name, *, temporal):
        if name not in labs:
            labs[name] = ReusedLab.launch(tmp_path_factory.mktemp(name), temporal=temporal)
        return labs[name]

    yield running
    for lab in labs.values():
        lab.down()


@pytest.fixture
def _fresh_lab(_running_labs):
    def fresh(name, fleet, *, temporal, **worker):
        lab = _running_labs(name, temporal=temporal)
        lab.reset(Fleet(**{"pace": 0.1, "agents": "shared"} | fleet), **worker)
        if lab not in waiting.labs_in_use:
            waiting.labs_in_use.append(lab)
        return lab

    yield fresh
    waiting.labs_in_use.clear()


@pytest.fixture
def make_lab(_fresh_lab):
    """`make_lab(control_planes=1, workers=2, version="v1.33.5", worker=True)`. Any `Fleet` field may be given."""

    def make(*, worker=True, worker_env=None, **fleet):
        return _fresh_lab("lab", fleet, temporal=True, worker=worker, worker_env=worker_env)

    return make


@pytest.fixture
def second_lab(_fresh_lab):
    """`second_lab(workers=2, ...)`: another cluster, with Slipway's manifests and CRDs but no Temporal or worker."""
    return lambda **fleet: _fresh_lab("second-lab", fleet, temporal=False, worker=False)


@pytest.fixture
def webhook():
    """It keeps what it is sent, by path. While `dead`, /slack hangs up instead."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, name = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.path.split("/")[1]
            if not (name == "slack" and server.dead):
                server.received[name].append(body)
                self.send_response(204)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.dead = {"json": [], "slack": []}, True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
