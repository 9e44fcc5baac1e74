"""Temporal's own Request Cancellation. One cluster is seed and Shoot."""

from slipway_operator.activities.gardener.api import API
from slipway_operator.activities.gardener.contract import OPERATION
from slipway_operator.activities.gardener.models import CONTAINER_RUNTIME
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import annotations_of
from tests.gardener.seed import NAME, Seed, join_pool, runtime
from tests.support import stays, wait_until

RESTART = "restart containerd"


def test_a_cancelled_operation_is_aborted_until_someone_asks_again(make_lab):
    lab = make_lab(control_planes=0, workers=1)
    seed = Seed(lab)
    seed.trust(lab)
    join_pool(lab, "worker-1")

    def strategy():
        return lab.get("DaemonSet", f"slipway-{NAME}", "kube-system")["spec"]["updateStrategy"]["type"]

    def cancel(type_):
        workflow = ("--workflow-id", Ref.to(CONTAINER_RUNTIME, seed.get()).workflow_id)
        assert lab.run("temporal", "workflow", "cancel", *workflow).exit_code == 0
        wait_until(lambda: "CANCELED" in lab.run("temporal", "workflow", "describe", *workflow, "-o", "json").stdout)
        obj = seed.get()
        assert (seed.last(), seed.summary().phase) == ((type_, "Aborted"), "Cancelled")
        assert f"{OPERATION}=reconcile" in seed.summary().message and OPERATION not in annotations_of(obj)
        assert not API.served[0].needs_work(obj)
        return obj

    lab.fault("hang", step=RESTART)
    seed.create(runtime())
    wait_until(lambda: lab.ledger(RESTART))
    cancelled = cancel("Create")
    assert strategy() == "OnDelete"
    lab.clear_faults()
    seed.set_shoot({"spec": {"hibernation": {"enabled": True}}})
    stays(lambda: seed.get() == cancelled, seconds=1)
    seed.set_shoot({"spec": None})
    seed.ask("reconcile")
    seed.succeeded("Create")
    assert (strategy(), len(lab.ledger(RESTART))) == ("RollingUpdate", 1)

    # A deletion that is held back, and has therefore not begun.
    seed.set_shoot({"status": {"lastOperation": {"state": "Failed"}}})
    seed.delete()
    wait_until(lambda: seed.summary().waiting_for == "the failed Shoot")
    cancel("Delete")
    seed.set_shoot({"status": None})
    seed.ask("reconcile")
    wait_until(lambda: not seed.get())
