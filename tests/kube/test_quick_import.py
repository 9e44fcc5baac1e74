"""The command loads only the part of `kubernetes` that it uses, and an actuator in its process can use the rest."""

import subprocess
import sys

import pytest

from slipway_operator.lab.processes import environment

pytestmark = pytest.mark.e2e
AS_THE_WORKER = """
import contextlib, sys
from slipway_operator.starter.main import main

with contextlib.suppress(SystemExit):
    main(["crds"])
import slipway_operator.worker.serve

assert {"kubernetes.aio.client.api_client", "kubernetes.utils.quantity"} <= sys.modules.keys()
assert not {"kubernetes.config", "kubernetes.aio.config", "oauthlib", "requests", "websocket"} & sys.modules.keys()
"""
DEFERRED = "from slipway_operator.kube.quick_import import defer_unused_imports; defer_unused_imports()"
WHOLE = """
import kubernetes
assert kubernetes.__version__ and kubernetes.config.load_kube_config and kubernetes.stream.stream
assert kubernetes.aio.watch.Watch and kubernetes.utils.create_from_yaml and not hasattr(kubernetes, "absent")
"""


def run(*parts):
    argv = [sys.executable, "-c", "\n".join(parts)]
    done = subprocess.run(argv, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_worker_loads_no_kubeconfig_loader_until_someone_asks():
    run(AS_THE_WORKER, WHOLE)


@pytest.mark.parametrize(
    "first",
    [
        "from kubernetes import client, config",
        "from kubernetes.watch import Watch",
        "from kubernetes.aio.config import load_kube_config",
    ],
)
def test_the_library_is_whole_whichever_part_is_imported_first(first):
    run(DEFERRED, first, WHOLE)
