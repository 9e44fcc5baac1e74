"""The extension contract, with actuators that the worker finds by entry point."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from slipway_operator.activities.gardener.contract import FINALIZER, OPERATION
from slipway_operator.core.objects import annotations_of, finalizers_of
from tests.gardener.seed import NAMESPACE, Seed, runtime
from tests.support import stays, wait_until

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A package as pip would leave it, with the actuator and the entry point from the how-to."""
    site = tmp_path_factory.mktemp("site")
    docs = (ROOT / "docs/vendors/gardener.md").read_text()
    (site / "slipway_kata.py").write_text(re.search(r"```python\n(.*?)```", docs, re.DOTALL)[1])
    shutil.copy(Path(__file__).with_name("gated_actuator.py"), site)
    group, entry = re.search(r'```toml\n\[project.entry-points."(.*)"\]\n(.*)', docs).groups()
    entries = [f"[{group}]", entry.replace('"', ""), "gated = gated_actuator:Gated", "broken = no_such_module:Thing"]
    (site / "actuators-1.dist-info").mkdir()
    (site / "actuators-1.dist-info" / "METADATA").write_text("Name: actuators\nVersion: 1\n")
    (site / "actuators-1.dist-info" / "entry_points.txt").write_text("\n".join(entries))
    return {"PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}


@pytest.fixture
def seed(make_lab, site):
    return Seed(make_lab(control_planes=0, workers=0, worker_env=site), upstream_crds=True)


@pytest.fixture
def gated(tmp_path):
    return lambda name, **options: runtime(name, type="gated", providerConfig={"folder": str(tmp_path)}, **options)


@pytest.fixture
def calls(tmp_path):
    return lambda name: (tmp_path / name).read_text().split() if (tmp_path / name).exists() else []


def writes(lab):
    return [entry for entry in lab.audit() if entry["verb"] not in ("get", "list", "watch")]


def test_what_is_left_alone_held_back_and_retried(seed, gated, calls, tmp_path):
    others = [runtime("other-type", type="youki"), runtime("other-class", **{"class": "garden"})]
    untouched = [seed.create(manifest) for manifest in others]

    seed.set_shoot({"status": {"lastOperation": {"state": "Failed"}}})
    seed.create(gated("a"))
    wait_until(lambda: seed.summary("a").waiting_for == "the failed Shoot")
    assert (calls("a"), seed.last("a"), finalizers_of(seed.get("a"))) == ([], (None, None), [])

    (tmp_path / "refuse").touch()
    seed.set_shoot({"status": {"lastOperation": {"state": "Error"}}})
    assert seed.error("out of quota", "a")["codes"] == ["ERR_INFRA_QUOTA_EXCEEDED"]
    wait_until(lambda: seed.summary("a").waiting_for == "a retry")
    failing = seed.get("a")
    tries = len(calls("a"))
    wait_until(lambda: len(calls("a")) > tries)
    assert seed.get("a") == failing
    (tmp_path / "refuse").unlink()
    seed.set_shoot({"spec": {"hibernation": {"enabled": True}}})  # Any news of the Shoot ends the pause.
    seed.succeeded("Create", "a")

    tries = len(calls("a"))
    seed.patch("a", {"spec": {"binaryPath": "/opt"}})
    wait_until(lambda: f"{OPERATION}=reconcile" in seed.summary("a").message)
    assert len(calls("a")) == tries
    seed.ask("reconcile", "a")
    assert seed.succeeded("Reconcile", "a")["status"]["observedGeneration"] == 2

    seed.create(runtime("asleep"))
    assert "hibernated" in seed.succeeded("Create", "asleep")["status"]["lastOperation"]["description"]
    seed.create(runtime("broken", type="broken"))
    seed.error("cannot load the actuator no_such_module:Thing", "broken")
    seed.create(runtime("kata", type="kata"))
    seed.error("no Secret gardener-internal or gardener", "kata")
    seed.trust(seed.lab)
    seed.succeeded("Create", "kata")
    assert seed.lab.get("RuntimeClass", "kata")["handler"] == "kata"
    seed.delete("kata")
    wait_until(lambda: not seed.get("kata"))
    assert seed.lab.list("RuntimeClass") == []

    seed.lab.delete("Secret", "gardener", NAMESPACE)
    seed.lab.delete("clusters.extensions.gardener.cloud", NAMESPACE)
    seed.delete("asleep")
    seed.ask("reconcile", "a")
    wait_until(lambda: not seed.get("asleep") and seed.summary("a").waiting_for == f"Cluster {NAMESPACE}")
    assert [seed.get(obj["metadata"]["name"]) for obj in untouched] == untouched


def test_deletion_waits_for_an_unreachable_shoot_unless_it_sleeps_or_is_forced_away(seed):
    asleep = {"spec": {"hibernation": {"enabled": True}}}
    forced = {"spec": None, "metadata": {"annotations": {"confirmation.gardener.cloud/force-deletion": "true"}}}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        seed.trust(seed.lab, server=f"https://127.0.0.1:{deaf.getsockname()[1]}")
        for name, shoot in (("asleep", asleep), ("forced", forced)):
            seed.set_shoot({"spec": None})
            seed.create(runtime(name))
            seed.error("Reconciling the container runtime failed: cannot reach the API server", name)
            seed.delete(name)
            seed.error("Deleting the container runtime failed: cannot reach the API server", name)
            seed.set_shoot(shoot)
            wait_until(lambda name=name: not seed.get(name))


def test_each_operation_survives_a_killed_worker_at_each_step(seed, site, gated, calls, tmp_path):
    lab = seed.lab
    both = [FINALIZER, "example.com/other"]
    for name in ("migrate", "delete"):
        seed.create(gated(name, operation=None, finalizers=both if name == "migrate" else []))
        seed.succeeded("Create", name)
    (tmp_path / "hold").touch()
    seed.create(gated("reconcile"))
    seed.create(gated("restore", operation="wait-for-state"))
    seed.patch("restore", {"status": {"state": {"from": "the old seed"}}}, subresource="status")
    seed.ask("restore", "restore")
    seed.ask("migrate", "migrate")
    seed.delete("delete")
    wait_until(lambda: all(calls(verb)[-1] == verb for verb in ("reconcile", "restore", "migrate", "delete")))
    lab.kill_worker()

    # What a crash between two writes leaves, with no workflow to remember the rest.
    def left(name, type_, state, **options):
        seed.create(gated(name, finalizers=both, **options))
        last = {
            "type": type_,
            "state": state,
            "progress": 1,
            "description": "",
            "lastUpdateTime": "2026-01-01T00:00:00Z",
        }
        seed.patch(name, {"status": {"lastOperation": last, "observedGeneration": 1}}, subresource="status")

    left("reconcile-begun", "Reconcile", "Processing", operation=None)
    left("migrate-begun", "Migrate", "Processing", operation="migrate")
    left("migrate-recorded", "Migrate", "Succeeded", operation="migrate")
    left("restore-begun", "Restore", "Processing", operation="restore")
    left("restore-recorded", "Restore", "Succeeded", operation="restore")
    left("delete-recorded", "Delete", "Succeeded", operation=None)
    seed.delete("delete-recorded")
    (tmp_path / "hold").unlink()
    lab.start_worker(site)

    seed.succeeded("Create", "reconcile")
    # The crash neither asks again, which would repeat what failed on a node, nor moves a deadline.
    asked, began = zip(*(job.split("@") for job in calls("reconcile.jobs")), strict=True)
    assert (asked, len(set(began))) == (("True", "False"), 1)
    seed.succeeded("Reconcile", "reconcile-begun")
    for name in ("migrate", "migrate-begun", "migrate-recorded"):
        assert finalizers_of(seed.succeeded("Migrate", name)) == []
    for name in ("restore", "restore-begun", "restore-recorded"):
        assert FINALIZER in finalizers_of(seed.succeeded("Restore", name))
    wait_until(lambda: not seed.get("delete") and finalizers_of(seed.get("delete-recorded")) == both[1:])
    assert calls("migrate-recorded") == []
    assert seed.get("migrate")["status"]["state"] == {"from": "the old seed"}
    assert "the old seed" in seed.summary("restore").message

    # Idle and migrated objects cost nothing, even when the latter are asked for more.
    seed.ask("restore", "migrate")
    before = len(writes(lab))
    stays(lambda: len(writes(lab)) == before, seconds=1)
    assert annotations_of(seed.get("migrate"))[OPERATION] == "restore"
