"""Only time that was watched counts toward a soak."""

import random
from datetime import timedelta
from itertools import accumulate
from types import SimpleNamespace

import pytest

from slipway_operator.core import soak

INTERRUPTION = None


@pytest.fixture
def totals(monkeypatch):
    """The seconds soaked after each healthy look, given the moments of the looks."""

    def totals(*moments, wanted, saved=0):
        clock = soak.SoakClock()
        found = []
        for moment in moments:
            monkeypatch.setattr(soak, "time", SimpleNamespace(monotonic=lambda moment=moment: moment))
            if moment is INTERRUPTION:
                clock.interrupt()
            else:
                saved = clock.saw_healthy(saved, timedelta(seconds=wanted))
                found.append(saved)
        return found

    return totals


def test_a_new_clock_goes_on_from_what_was_saved_and_counts_from_its_first_look(totals):
    assert totals(50, 60, 70, wanted=100, saved=30) == [30, 40, 50]


def test_a_long_gap_between_two_looks_does_not_count(totals):
    assert totals(0, 10, 130, 140, wanted=100) == [0, 10, 10, 20]


def test_the_time_around_an_interruption_does_not_count(totals):
    assert totals(0, 10, INTERRUPTION, 20, 30, wanted=100) == [0, 10, 10, 20]


def test_fractions_of_a_second_add_up_and_are_never_rounded_up(totals):
    assert totals(0, 0.75, 1.5, 2.25, 3, wanted=3) == [0, 0, 1, 2, 3]


def test_the_total_rises_by_a_twentieth_at_a_time_or_to_the_end(totals):
    assert totals(0, 30, 60, 70, 80, wanted=1000, saved=920) == [920, 920, 980, 980, 1000]


def test_a_long_soak_is_saved_every_five_minutes(totals):
    assert totals(*range(0, 301, 30), wanted=86400) == [0] * 10 + [300]


@pytest.mark.parametrize("seconds", [1, 60, 3600, 7 * 86400])
def test_the_time_between_two_regular_looks_counts_however_long_the_soak(totals, seconds):
    interval = soak.look_interval(timedelta(seconds=seconds))
    assert totals(0, interval, wanted=seconds, saved=seconds - interval) == [seconds - interval, seconds]


@pytest.mark.parametrize("seed", range(20))
def test_a_frozen_worker_gains_at_most_one_interval_for_each_look(totals, seed):
    rng = random.Random(seed)
    wanted = rng.choice([5, 45, 600, 86400])
    interval = soak.look_interval(timedelta(seconds=wanted))
    frozen = [rng.choice([0, 0, rng.uniform(interval + 3, 1000)]) for _ in range(50)]
    moments = list(accumulate((interval + extra for extra in frozen), initial=0))
    found = totals(*moments, wanted=wanted)
    assert found == sorted(found)
    assert frozen.count(0) * interval - min(wanted / 20, 300) - 1 <= found[-1] <= len(frozen) * interval


def test_looks_that_are_always_slow_still_end_a_soak(totals):
    assert totals(*range(0, 60, 10), wanted=5)[-1] == 5


def test_a_run_is_broken_by_an_outage_a_boot_or_a_replacement_and_not_by_a_heartbeat():
    def run(uid="a", boot="b", changed="10:00", beat="10:01"):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": changed, "lastHeartbeatTime": beat}
        status = {"conditions": [ready], "nodeInfo": {"bootID": boot}}
        return soak.unbroken_run({"metadata": {"uid": uid}, "status": status})

    assert run(beat="10:05") == run()
    assert run() not in (run(uid="c"), run(boot="c"), run(changed="10:03"))
