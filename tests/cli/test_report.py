"""What `status`, `logs` and `report` make of a rollout's records."""

from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.decisions import DecisionLog, LoggedDecision
from slipway_operator.core.plan import Stage
from slipway_operator.core.progress import Decision, NodeProgress, Outcome
from slipway_operator.core.status import Summary
from slipway_operator.starter.resources import Resource, kind_named
from slipway_operator.starter.views.report import history_of, page_of
from slipway_operator.starter.views.status import NodeRow, headline

FAILURE = Outcome(result="failed", message="a: drain timed out; \u202eshop/cart remains")


def at(minute):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)


def begun(node, stage, minute):
    return NodeProgress(node=node, stage=stage, titles=["drain"]).admitted(at(minute))


def rollout(records=(), decisions=(), **summary):
    class Recorded(Resource):
        async def records(self):
            for record in records:
                yield record

    obj = OPERATION.new("up", uid="u", creationTimestamp=at(0).isoformat(), annotations={})
    for part in (Summary(workflow_id="operation/-/up/u", **summary), DecisionLog(uid="u", entries=decisions)):
        obj["metadata"]["annotations"] |= part.patch()["metadata"]["annotations"]
    return Recorded(None, kind_named("operation"), obj)


async def test_a_retried_failure_its_answer_and_the_evicted_pods_stay_on_the_record():
    retried = begun("a", "workers", 5).after(FAILURE, at(6)).decided(Decision(verb="retry", attempt=1), at(7))
    target = rollout(
        [
            *(begun(node, "preflight", 0).after(Outcome(), at(1)).released(at(1)) for node in "abc"),
            retried.admitted(at(8)).after(Outcome(evicted=["shop/cart"]), at(9)).released(at(9)),
            begun("c", "workers", 2).after(Outcome(), at(3)).released(at(3)),
        ],
        [LoggedDecision(at=at(7), verb="retry", subject="a in workers", by="slipway (jo)")],
    )
    history = await history_of(target)
    assert history.lines()[-4:] == [
        f"2026-01-01 00:05:00Z  a  workers  drain: failed (1m)\n    {FAILURE.message}",
        "2026-01-01 00:07:00Z  retried a in workers, by slipway (jo)",
        "2026-01-01 00:08:00Z  a  workers  drain: done (attempt 2, 1m)",
        "Evicted from a: shop/cart",
    ]
    html = page_of(target, history, "prod", [Stage(name="preflight", steps=[], waves=[], non_disruptive=True)], {})
    body = ElementTree.fromstring(html[html.index("<body>") : html.index("</html>")])
    assert [line[0].text for line in body.iter("summary")] == ["c", "a (1 failure)", "b"]
    assert [text for section in body.iter("section") for text in section.itertext()] == [
        "a: drain failed (1m)",
        "2026-01-01 00:06:00Z, in the stage workers. Afterwards: done (attempt 2, 1m).",
        "a: drain timed out; shop/cart remains",
    ]
    assert "".join(body.find("ol").itertext()) == "2026-01-01 00:07:00Zretried a in workers by slipway (jo)"
    assert list(body.findall("dl")[-1].itertext()) == ["a", "shop/cart"]


@pytest.mark.parametrize(
    ("summary", "words"),
    [
        ({"phase": "Succeeded", "done": 9, "total": 9, "nodes": 4, "stages": 3}, "Succeeded, 4 nodes in 3 stages"),
        ({"phase": "Running", "done": 5, "total": 9, "nodes": 4, "stage": 2, "stages": 3}, "stage 2 of 3, 55% done"),
        ({"phase": "Paused", "done": 1, "total": 4, "nodes": 4, "stage": 1, "stages": 1}, "Paused, 1 of 4 nodes done"),
        (
            {
                "phase": "Running",
                "total": 9,
                "stage": 2,
                "stages": 3,
                "stage_done": 1,
                "stage_nodes": 4,
                "seconds_left": 4321,
            },
            "stage 2 of 3, 1 of its 4 nodes done, about 1h12m left",
        ),
        ({"phase": "Running", "total": 9, "stage": 2, "stages": 3, "stage_nodes": 1}, "Running, stage 2 of 3"),
        ({"phase": "Succeeded", "done": 9, "total": 9}, "Succeeded, 100% done"),
    ],
)
def test_every_count_in_a_headline_has_a_unit(summary, words):
    assert headline(rollout(**summary)).endswith(words)


def test_a_row_shows_a_deadline_a_dry_run_and_a_skipped_step():
    running = begun("a", "workers", 0)
    waiting = NodeRow.of(running.waiting("shop/cart", at(10)))
    assert waiting.detail == "drain: waiting for shop/cart (gives up at 2026-01-01 00:10:00Z)"
    advised = NodeRow.of(running.waiting("its agent.\nRun: slipway cancel up", at(10)))
    assert advised.detail.endswith("00:10:00Z) Run: slipway cancel up")
    assert NodeRow.of(running.after(Outcome(result="dry run"), at(1)).released(at(1))).cells()[2] == "dry run"
    skipped = running.after(FAILURE, at(1)).decided(Decision(verb="skip", attempt=1), at(2)).released(at(2))
    assert NodeRow.of(skipped).detail == "skipped drain"
