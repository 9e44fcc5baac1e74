"""Progress stays readable at any size, and an old summary is never taken for the answer to a new request."""

import io
from datetime import UTC, datetime, timedelta

import pytest
from rich.console import Console

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.rollout.node.run import WaitReason
from slipway_operator.core.progress import NodeProgress, State
from slipway_operator.core.status import Summary, fingerprint
from slipway_operator.starter.resources import Resource, kind_named
from slipway_operator.starter.views.progress import JsonLines, PlainLines, Screen
from slipway_operator.starter.views.status import NodeRow, list_lines, status_lines
from slipway_operator.starter.views.text import say, say_json

BEGAN = datetime(2026, 1, 1, tzinfo=UTC)


def target(*, edited=False, **summary):
    obj = OPERATION.new("up", uid="u", generation=1, creationTimestamp=BEGAN.isoformat())
    obj["metadata"] |= Summary(workflow_id="operation/-/up/u", observed=fingerprint(obj), **summary).patch()["metadata"]
    obj["metadata"]["annotations"] |= {"slipway.dev/retry": "token"} if edited else {}
    return Resource(None, kind_named("operation"), obj)


def row(number, state, message=""):
    began = BEGAN + timedelta(minutes=number)
    fields = {"stage": "workers", "titles": ["drain"], "holding": True, "started_at": began, "message": message}
    return NodeRow.of(NodeProgress(node=f"node-{number}", state=state, **fields))


FLEET = [
    row(0, State.FAILED, "[bold]disk[/bold] \x1b[2Jfull"),
    *(row(number, State.DONE) for number in range(1, 4998)),
    *(row(number, State.RUNNING) for number in (4998, 4999)),
]


@pytest.mark.parametrize(
    ("summary", "stopped"),
    [
        ({"phase": "Running"}, False),
        ({"phase": "Paused"}, False),
        ({"phase": "Failed"}, True),
        ({"phase": "Succeeded", "settled": True}, True),
        ({"phase": "Succeeded", "finished": True}, True),
        ({"phase": "Cancelled", "finished": True}, True),
    ],
)
def test_only_a_summary_of_the_current_request_ends_a_wait(summary, stopped):
    assert target(**summary).has_stopped == stopped
    assert not target(edited=True, **summary).has_stopped


def test_five_thousand_nodes_make_about_a_hundred_plain_lines(capsys):
    display = PlainLines()
    for done, each in enumerate(FLEET):
        now = target(
            phase="Running", done=done, total=5000, waiting_for=f"{each.node}, b and 9 more", message=str(done)
        )
        display.node_moved(now, each)
        display.show(now, FLEET)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 101
    assert lines[0].endswith("node-0  workers  failed  [bold]disk[/bold] full")


@pytest.mark.parametrize(
    ("total", "advice", "times"), [(4, "", 1), (500, "", 1), (4, "If it never will, run: slipway skip up", 2)]
)
def test_plain_lines_repeat_a_wait_only_to_offer_its_command(capsys, total, advice, times):
    reason = str(WaitReason("the backup to end", advice=advice))
    progress = NodeProgress(node="a", stage="workers", titles=["drain"], state=State.RUNNING, waiting_for=reason)
    now = target(phase="Running", total=total, waiting_for=f"a: {reason}", message=f"a: waiting for {reason}")
    display = PlainLines()
    display.node_moved(now, NodeRow.of(progress))
    display.show(now, [NodeRow.of(progress)])
    shown = capsys.readouterr().out
    assert shown.count("waiting for the backup to end") == times
    assert not advice or (f"to end. {advice}" in shown and advice in map(str.strip, shown.splitlines()))


def test_five_thousand_nodes_fit_a_screen_and_the_failed_one_is_on_it():
    now, console = target(phase="Running", done=4997, total=5000), Console(file=io.StringIO(), width=80, height=24)
    screen = Screen(console)
    screen.show(now, FLEET)
    screen.close()
    for lines, most in ((console.file.getvalue().splitlines(), 24), (status_lines(now, FLEET, 40), 50)):
        assert len(lines) <= most
        assert {"node-0", "node-4997", "node-4998", "node-4999"} <= {line.partition(" ")[0] for line in lines}
    assert "[bold]disk[/bold] full" in console.file.getvalue()


def test_what_a_node_prints_cannot_steer_a_terminal_in_any_view(capsys, cli, tmp_path):
    hostile = "a\x1b]0;title\x07\x1b[31mb\x9b\r\x08\u202ec\u2066\u200f\u061c\x7fd"
    now, rows = target(phase="Failed", message=hostile), [row(0, State.FAILED, hostile)]
    console = Console(file=io.StringIO(), width=80, height=24)
    for display in (PlainLines(), Screen(console), JsonLines()):
        display.node_moved(now, rows[0])
        display.show(now, rows)
        display.note(hostile)
        display.close()
    say(*status_lines(now, rows, 40), *list_lines([now]))
    shown = [*capsys.readouterr(), console.file.getvalue(), cli()("plan", "-f", tmp_path / hostile, code=2).stderr]
    for text in shown:
        assert "abcd" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("show", [say, say_json])
def test_a_reader_that_leaves_after_its_first_read_fails_no_command(show, monkeypatch):
    class Pipe(io.StringIO):
        def write(self, text):
            if text and self.getvalue():
                raise BrokenPipeError
            return super().write(text)

    monkeypatch.setattr("sys.stdout", pipe := Pipe())
    show("Cancelled")
    assert pipe.getvalue().strip('"\n') == "Cancelled"
