"""The one reader of pause, cancel and answers."""

import pytest

from slipway_operator.core.controls import Controls
from slipway_operator.core.status import Question


def resource(spec=None, metadata=None, **annotations):
    marks = {f"slipway.dev/{name.replace('_', '-')}": value for name, value in annotations.items()}
    return {"metadata": {"uid": "1", "generation": 1, "annotations": marks} | (metadata or {}), "spec": spec or {}}


@pytest.mark.parametrize("value", ["true", "True", " yes ", "on", "1"])
def test_each_spelling_of_yes_switches_on_only_its_own_control(value):
    paused = Controls.of(resource(paused=value))
    cancelled = Controls.of(resource(cancel=value))
    assert (paused.paused, paused.stop) == (True, False)
    assert (cancelled.paused, cancelled.stop) == (False, True)


@pytest.mark.parametrize("value", ["false", "0", "no", "", "maybe"])
def test_anything_else_switches_nothing_on(value):
    controls = Controls.of(resource(paused=value, cancel=value))
    assert (controls.paused, controls.stop) == (False, False)


@pytest.mark.parametrize("field", ["paused", "suspend"])
def test_a_pause_in_the_spec_holds_whatever_the_annotation_says(field):
    assert Controls.of(resource({field: True}, paused="false")).paused
    assert not Controls.of(resource({field: False})).paused


@pytest.mark.parametrize("obj", [None, resource(metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})])
def test_a_resource_that_is_going_or_gone_stops_without_being_cancelled(obj):
    controls = Controls.of(obj)
    assert (controls.deleting, controls.stop, controls.cancel) == (True, True, False)


def test_no_mistake_in_another_annotation_disables_cancel():
    assert Controls.of(resource(cancel="true", max_unavailable="many", puased="true", retry=",,")).stop


@pytest.mark.parametrize("verb", ["approve", "retry", "skip", "skip-node", "skip-cluster"])
def test_an_answer_counts_only_for_its_own_token_and_its_own_kind_of_question(verb):
    controls = Controls.of(resource(**{verb: "s/a@1, s/b@2"}))
    fitting, other = ("approve", "retry") if verb == "approve" else ("retry", "approve")
    assert controls.answer_to(Question(answer=fitting, token="s/b@2")) == verb
    assert not controls.answer_to(Question(answer=fitting, token="s/b@"))
    assert not controls.answer_to(Question(answer=other, token="s/b@2"))


def test_the_fingerprint_follows_what_people_write_and_not_what_slipway_writes():
    plain = Controls.of(resource()).fingerprint
    assert Controls.of(resource(status="{}", progress="{}")).fingerprint == plain
    assert Controls.of(resource(paused="true")).fingerprint != plain
    assert Controls.of(resource(metadata={"generation": 2})).fingerprint != plain
