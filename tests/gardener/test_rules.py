"""The contract's decisions, gVisor's options and the installer's progress, without a cluster."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from slipway_operator.activities.gardener import steps
from slipway_operator.activities.gardener.actions import InstallGVisor
from slipway_operator.activities.gardener.api import API
from slipway_operator.activities.gardener.contract import FINALIZER, Verb, next_operation
from slipway_operator.activities.gardener.gvisor import GVisor
from slipway_operator.activities.gardener.installer import (
    containerd_nodes,
    daemon_set_for,
    ignored_flags,
    progress_of,
    runsc_flags,
)
from slipway_operator.activities.gardener.models import crds, spec_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.selectors import LabelSelector
from tests.gardener.gated_actuator import Gated
from tests.gardener.seed import runtime
from tests.support import upstream
from tests.support.crds import assert_matches_upstream

CONFIG_GROUP = "gvisor.runtime.extensions.config.gardener.cloud"


@pytest.mark.parametrize(
    ("annotation", "last", "marks", "expected"),
    [
        ("", "", "", "reconcile Create"),
        ("", "Create Error", "held", "reconcile Create"),
        ("", "Create Succeeded", "held", None),
        ("", "Reconcile Processing", "held", "reconcile Reconcile"),
        ("reconcile", "Restore Succeeded", "held", "reconcile Reconcile"),
        ("something-else", "Create Succeeded", "held", None),
        ("wait-for-state", "", "", None),
        ("wait-for-state", "Create Error", "held deleting", None),
        ("migrate", "Create Succeeded", "held deleting", "migrate Migrate"),
        ("reconcile", "Migrate Error", "held", "migrate Migrate"),
        ("restore", "Restore Error", "held deleting", "delete Delete"),
        ("", "Delete Succeeded", "held deleting", "delete Delete"),
        ("", "Delete Succeeded", "deleting", None),
        ("restore", "", "", "restore Restore"),
        ("restore", "Restore Succeeded", "held", "restore Restore"),
        ("", "Restore Processing", "held", "restore Restore"),
        ("", "Migrate Succeeded", "held deleting", "migrate Migrate"),
        ("", "Migrate Succeeded", "deleting", None),
        ("reconcile", "Migrate Succeeded", "", None),
        ("restore", "Migrate Succeeded", "", None),
        ("", "Create Aborted", "held", None),
        ("", "Reconcile Aborted", "held", None),
        ("", "Migrate Aborted", "held", None),
        ("", "Restore Aborted", "held", None),
        ("", "Delete Aborted", "held deleting", None),
        ("", "Reconcile Aborted", "held deleting", "delete Delete"),
        ("reconcile", "Delete Aborted", "held deleting", "delete Delete"),
        ("reconcile", "Restore Aborted", "held", "restore Restore"),
        ("migrate", "Migrate Aborted", "held", "migrate Migrate"),
    ],
)
def test_what_an_object_asks_for(annotation, last, marks, expected):
    obj = runtime(operation=annotation, finalizers=[FINALIZER] if "held" in marks else [])
    obj["metadata"] |= {"generation": 1, "resourceVersion": "1", "deletionTimestamp": "deleting" in marks and "now"}
    obj["status"] = {"lastOperation": dict(zip(("type", "state"), last.split(), strict=False))}
    operation = next_operation(obj)
    assert (operation and f"{operation.verb} {operation.type}") == expected


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"type": "gvsior"}, "spec.type: .* Did you mean gvisor"),
        ({"binaryPath": "bin"}, "spec.binaryPath"),
        ({"binaryPath": "/var/../$(HOME)"}, "spec.binaryPath"),
        ({"providerConfig": {"kind": "Other"}}, "spec.providerConfig.kind"),
        ({"providerConfig": {"configFlags": ["debug"]}}, "spec.providerConfig.configFlags"),
        ({"providerConfig": {"configFlags": {"net-raw": True}}}, "configFlags.net-raw: should be a valid string"),
        ({"providerConfig": {"apiVersion": "some.group.com/v1alpha1"}}, "spec.providerConfig.apiVersion"),
        ({"providerConfig": {"apiVersion": f"{CONFIG_GROUP}/v1alpha2"}}, f"should be '{CONFIG_GROUP}/v1alpha1'"),
        ({"workerPool": {"name": "a"}}, "spec.workerPool.selector"),
    ],
)
def test_a_bad_spec_is_refused_by_field(spec, words):
    with pytest.raises(BadInput, match=words):
        API.served[0].validate(runtime(**spec))


@pytest.mark.parametrize(
    ("given", "passed", "ignored"),
    [
        # The cases of upstream's own tests.
        ({}, {}, []),
        ({"nvproxy": "true"}, {"nvproxy": "true"}, []),
        ({"net-raw": "true"}, {"net-raw": "true"}, []),
        ({"debug": "true"}, {"debug": "true", "debug-log": "/var/log/runsc/%ID%/gvisor-%COMMAND%.log"}, []),
        ({"panic-signal": "123"}, {"panic-signal": "123"}, []),
        # What upstream drops. "True" must not grant raw sockets to a Shoot that never had them.
        ({"net-raw": "True", "debug": "yes"}, {}, ["net-raw=True", "debug=yes"]),
        ({"network": "host", "panic-signal": "6\n"}, {}, ["network=host", "panic-signal=6\n"]),
        ({"net-raw": "false", "debug": "false", "nvproxy": "false"}, {"net-raw": "false"}, []),
        ({"panic-signal": "08"}, {"panic-signal": "8"}, []),
    ],
)
def test_only_supported_flags_reach_runsc_and_the_rest_are_named(given, passed, ignored):
    manifest = runtime(
        providerConfig={"apiVersion": f"{CONFIG_GROUP}/v1alpha1", "configFlags": given, "testImageTag": "a"}
    )
    API.served[0].validate(manifest)
    assert (runsc_flags(spec_of(manifest)), ignored_flags(spec_of(manifest))) == (passed, ignored)


def test_a_node_is_done_only_by_a_ready_pod_of_the_current_revision():
    def daemon_set(folder):
        action = InstallGVisor(release_url="", binary_path=folder)
        return daemon_set_for("slipway-a", action, containerd_nodes(LabelSelector()), "image")

    def pod(node, owner, ready="False", **init):
        status = {"conditions": [{"type": "Ready", "status": ready}], "initContainerStatuses": [init]}
        return {"metadata": owner["spec"]["template"]["metadata"], "spec": {"nodeName": node}, "status": status}

    old = daemon_set("/old")
    new = daemon_set("/new")
    crashed = {"terminated": {"exitCode": 1, "message": "disk full\n"}}
    pods = [
        pod("done", new, "True"),
        pod("left-the-pool", new, "True"),
        pod("stale", old, "True"),
        pod("pulling", new, state={"waiting": {"reason": "ImagePullBackOff"}}),
        pod("looping", new, state={"waiting": {"reason": "CrashLoopBackOff"}}, lastState=crashed),
        pod("healed", new, state={"terminated": {"exitCode": 0}}, lastState=crashed),
    ]
    progress = progress_of(new, ["done", "stale", "pulling", "looping", "healed", "new"], pods)
    assert progress.waiting.keys() == {"stale", "pulling", "healed", "new"}
    assert progress.waiting["pulling"] == "ImagePullBackOff"
    assert progress.lacks_image and not progress_of(new, ["new"], pods).lacks_image
    assert progress.describe() == "looping: disk full\n1 of 6 nodes done."


@pytest.mark.parametrize("crd", crds(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_the_crds_match_upstream(crd):
    file = f"10-crd-extensions.gardener.cloud_{crd['spec']['names']['plural']}.yaml"
    assert_matches_upstream(crd, upstream("gardener", "crds", file))


def test_a_release_url_with_a_password_is_refused_without_showing_it(monkeypatch):
    monkeypatch.setenv("SLIPWAY_GVISOR_RELEASE_URL", "https://user:hunter2@mirror.example/gvisor")
    with pytest.raises(ValueError, match="SLIPWAY_GVISOR_RELEASE_URL") as refusal:
        GVisor()
    assert "hunter2" not in str(refusal.value)


async def test_an_actuator_that_never_returns_fails_its_attempt(monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "_LONGEST_ATTEMPT", timedelta(seconds=1))
    monkeypatch.setattr(steps, "actuator_for", lambda _: Gated())
    (tmp_path / "hold").touch()
    job = SimpleNamespace(
        manifest={"spec": {"type": "gated"}},
        spec=SimpleNamespace(provider_config={"folder": tmp_path}),
        ref=SimpleNamespace(name="stuck"),
        asked=True,
        began=datetime.now(UTC),
    )

    result = await steps._run_actuator(job, Verb.RECONCILE)

    assert (result.failed, result.hopeless) == (True, False)
    assert result.message.endswith("failed: the actuator did not return within 1s")
