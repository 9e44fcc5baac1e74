"""Options as people type them."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.core.errors import BadInput
from slipway_operator.core.health import query_obstacle
from slipway_operator.core.policy import Options, window_state
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.text import format_duration, parse_duration
from slipway_operator.core.versions import Version

seeded = settings(derandomize=True, deadline=None, database=None)


def options(**given):
    return Options.of(
        {"metadata": {"annotations": {f"slipway.dev/{k.replace('_', '-')}": v for k, v in given.items()}}}
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"max_unavailable": "0"}, "slipway.dev/max-unavailable: zero would let no node start"),
        ({"max_unavailable": "120%"}, "slipway.dev/max-unavailable: '120%' is not a count or a percentage"),
        ({"drain_timeout": "10"}, "slipway.dev/drain-timeout: '10' is not a duration. Give a unit"),
        ({"window": "Mon-Fry 01:00-02:00"}, "slipway.dev/window: 'fry' is not a day"),
        ({"window": "25:00-26:00"}, "is not a window"),
        ({"time_zone": "Berlin"}, "slipway.dev/time-zone: 'Berlin' is not a time zone"),
        ({"gates": "canry"}, "slipway.dev/gates: should be 'start', 'canary'"),
        ({"wait_for_pods": "a=b=c"}, "is not a label selector"),
        ({"prometheus_query": "up"}, "slipway.dev/prometheus-query needs prometheus-url"),
        ({"prometheus_query": "up == bool 1", "prometheus_url": "http://p"}, "`bool` would always pass"),
        ({"cannary": "1"}, "slipway.dev/cannary: unknown annotation. Did you mean canary?"),
    ],
)
def test_a_bad_option_is_named_with_its_fix(given, words):
    with pytest.raises(BadInput) as refusal:
        options(**given)
    assert words in str(refusal.value)


@seeded
@given(st.sampled_from(sorted(Options.model_fields)), st.text(max_size=20))
def test_any_text_is_understood_or_refused_and_survives_a_round_trip(name, text):
    try:
        parsed = options(**{name: text})
    except BadInput as error:
        assert str(error).startswith("slipway.dev/")
    else:
        assert Options.model_validate_json(parsed.model_dump_json()) == parsed


def test_a_percentage_rounds_down_but_never_to_nothing():
    assert [options(max_unavailable=" 10 %").limit(nodes) for nodes in (5, 19, 50)] == [1, 1, 5]


@seeded
@given(st.integers(0, 10**9))
def test_durations_read_back(milliseconds):
    duration = timedelta(milliseconds=milliseconds)
    assert parse_duration(format_duration(duration)) == duration


@seeded
@given(
    st.tuples(*[st.integers(0, 999)] * 3),
    st.sampled_from(["", "v", " V"]),
    st.sampled_from(["", "-eks-1-28-9", "+k3s1"]),
)
def test_versions_read_back(numbers, prefix, suffix):
    assert Version.parse(prefix + ".".join(map(str, numbers)) + suffix) == numbers


@pytest.mark.parametrize(
    ("text", "matches"),
    [("a=1", True), ("a==1, b", True), ("a!=1", False), ("a in (2, 1),!c", True), ("b notin (x)", False), ("c", False)],
)
def test_selectors_read_as_in_kubectl(text, matches):
    assert LabelSelector.parse(text).matches({"a": "1", "b": "x"}) == matches


@pytest.mark.parametrize(
    ("window", "now", "is_open", "changes"),
    [
        ("Mon-Fri 22:00-04:00", "2026-01-10T01:00Z", True, "2026-01-10T03:00Z"),
        ("Mon-Fri 22:00-04:00", "2026-01-10T22:00Z", False, "2026-01-12T21:00Z"),
        # Berlin's clocks go from 02:00 to 03:00 on 29 March, and from 03:00 back to 02:00 on 25 October.
        ("Sat 22:00-04:00", "2026-03-28T21:00Z", True, "2026-03-29T02:00Z"),
        ("Sat 22:00-04:00", "2026-10-24T20:00Z", True, "2026-10-25T03:00Z"),
        ("Sun 02:00-03:00", "2026-03-28T12:00Z", False, "2026-04-05T00:00Z"),
        ("Sun 02:30-05:00", "2026-03-28T12:00Z", False, "2026-03-29T01:00Z"),
        ("Sun 02:00-03:00", "2026-10-25T00:00Z", True, "2026-10-25T02:00Z"),
    ],
)
def test_windows_follow_the_wall_clock(window, now, is_open, changes):
    state = window_state([window], "Europe/Berlin", datetime.fromisoformat(now))
    assert state == (is_open, datetime.fromisoformat(changes))


@pytest.mark.parametrize(("values", "passes"), [(["0"], True), ([], False), (["1", "NaN"], False)])
def test_a_query_passes_by_returning_numbers(values, passes):
    result = [{"value": [0, value]} for value in values]
    assert (not query_obstacle({"status": "success", "data": {"resultType": "vector", "result": result}})) == passes
