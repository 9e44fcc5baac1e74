"""Whoever may write ConfigMaps in Slipway's namespace cannot choose what a rollout runs."""

from slipway_operator.activities.rollout.hooks.commands import OpenHook
from slipway_operator.activities.rollout.hooks.jobs import HOOK
from slipway_operator.activities.rollout.plan.store import pack, sha256_of, unpack
from slipway_operator.core.commands import HookCommand
from slipway_operator.core.decisions import log_of
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.objects import OWNER_UID
from slipway_operator.core.plan import Plan
from slipway_operator.lab.settings import NAMESPACE
from tests.support.node_rollouts import WORKERS, echo, node_rollout
from tests.support.rollouts import reasons


def stored_plan(lab, job):
    return lab.get("ConfigMap", f"slipway-plan-{job.get()['metadata']['uid']}", NAMESPACE)


def forgery(stored, job):
    plan = Plan.model_validate_json(unpack(stored).model_dump_json().replace('"honest"', '"forged"'))
    return pack(plan.but(owner=Ref.to(plan.owner.kind, job.get())), NAMESPACE)


def test_a_plan_or_an_undo_that_was_replaced_or_put_there_beforehand_does_not_run(make_lab):
    lab = make_lab(workers=1)
    spec = {"nodeSelector": WORKERS, "steps": [echo("honest")], "drain": False}
    job = node_rollout(lab, **spec, policy={"gates": ["start"]})
    job.until("Running", "slipway approve")
    stored = stored_plan(lab, job)
    assert log_of(job.get()).plan_sha256 == sha256_of(stored) != sha256_of(forgery(stored, job))

    lab.stop_worker()
    lab.delete("ConfigMap", stored["metadata"]["name"], NAMESPACE)
    lab.apply(forgery(stored, job))
    new = node_rollout(lab, "new", **spec)
    lab.apply(forgery(stored, new))
    note = OpenHook(name="planted", node="worker-1", undo=[HookCommand(**echo("forged"))])
    labels = {HOOK: "", OWNER_UID: job.get()["metadata"]["uid"]}
    lab.apply(CONFIG_MAP.new("note", NAMESPACE, labels=labels) | {"data": {"hook.json": note.model_dump_json()}})
    lab.start_worker()
    job.answer("approve")
    for each in (job, new):
        each.until("Succeeded")
        assert log_of(each.get()).plan_sha256 == sha256_of(stored_plan(lab, each))
    assert [run.command for run in lab.ledger("echo")] == ["echo honest"] * 2
    assert reasons(lab, "job")["PlanRestored"] == 1
    assert "nothing has undone it: planted" in job.summary.message
