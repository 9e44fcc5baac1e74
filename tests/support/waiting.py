"""Waiting on conditions, with a failure that says what the lab was doing."""

import inspect
import json
import time

import pytest

from slipway_operator.core.objects import annotations_of, dig, full_name, is_true
from slipway_operator.lab.admin import Rejected

labs_in_use = []


def wait_until(check, what="", *, timeout=120):
    """Returns the first true result of `check()`. An object or key that is not there yet counts as false."""
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        try:
            if last := check():
                return last
        except (LookupError, Rejected) as error:
            if isinstance(error, Rejected) and error.status != 404:
                raise
            last = error
        if time.monotonic() > deadline:
            _fail(f"Waited {timeout}s for {what or _source(check)}\nLast result: {last!r}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)


def stays(check, what="", *, seconds=1.5):
    """Fails if `check()` turns false within the time. For showing that something does not happen."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while check():
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    _fail(f"No longer true: {what or _source(check)}")


def _fail(message):
    __tracebackhide__ = True
    pytest.fail("\n\n".join([message, *map(describe, labs_in_use)]))


def _source(check):
    try:
        return inspect.getsource(check).strip()
    except (OSError, TypeError):
        return repr(check)


def describe(lab):
    lines = [f"Lab in {lab.home.path}, running {', '.join(lab.processes.running())}"]
    try:
        lines += _objects(lab)
    except Exception as error:  # The API server may be what the test has killed.
        lines.append(f"Cannot read the cluster: {error}")
    lines += [f"ran on {run.node}: {run.command} -> {run.exit}" for run in lab.ledger()[-12:]]
    for name in ("machines", "agents", "worker"):
        if tail := lab.logs(name, last=15):
            lines += [f"--- {name} log", *(line[:1500] for line in tail.splitlines())]
    return "\n".join(lines)


def _objects(lab):
    for node in lab.list("Node")[:12]:
        version, cordoned = dig(node, "status", "nodeInfo", "kubeletVersion"), dig(node, "spec", "unschedulable")
        yield f"node {full_name(node)} {version} ready={is_true(node, 'Ready')} cordoned={bool(cordoned)}"
    for pod in lab.list("Pod", labels="tier!=control-plane")[:15]:
        node, phase = dig(pod, "spec", "nodeName"), dig(pod, "status", "phase")
        yield f"pod {full_name(pod)} on {node} {phase} ready={is_true(pod, 'Ready')}"
    for crd in lab.list("CustomResourceDefinition"):
        for obj in lab.list(crd["metadata"]["name"])[:8]:
            summary = annotations_of(obj).get("slipway.dev/status", "")
            yield f"{obj['kind']} {full_name(obj)} {summary} {json.dumps(obj.get('status'))[:500]}"
