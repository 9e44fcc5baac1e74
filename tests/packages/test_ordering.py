"""Versions are ordered as dpkg and rpm order them."""

import random
import shutil
import subprocess
from itertools import pairwise

import pytest

from slipway_operator.agent.packages.ordering import is_spelt, of_dpkg, of_rpm


def versions(signs):
    draw = random.Random(1)

    def part():
        return "".join(draw.choices(["0", "1", "01", "9", "10", "a", "Z", *signs], k=draw.randrange(4)))

    return [f"{draw.choice(['', '', '0:', '1:'])}1{part()}-{draw.choice('01')}{part()}" for _ in range(200)]


@pytest.mark.skipif(not shutil.which("dpkg"), reason="dpkg is not installed")
def test_as_dpkg():
    ordered = sorted([*versions(".+~"), "1", "1.0", "1~", "1a"], key=of_dpkg)
    claims = "".join(f"{a} {'eq' if of_dpkg(a) == of_dpkg(b) else 'lt'} {b}\n" for a, b in pairwise(ordered))
    script = 'while read -r a is b; do dpkg --compare-versions "$a" $is "$b" || echo "$a $is $b"; done'
    assert subprocess.check_output(["sh", "-c", script], input=claims, text=True) == ""


@pytest.mark.skipif(not shutil.which("rpm"), reason="rpm is not installed")
def test_as_rpm():
    pairs = list(pairwise(sorted(versions(".+~^_"), key=of_rpm)))
    asked = "".join(f'%{{lua:print(rpm.vercmp("{a}", "{b}"))}} ' for a, b in pairs)
    answers = subprocess.check_output(["rpm", "--eval", asked], text=True).split()
    assert answers == ["0" if of_rpm(a) == of_rpm(b) else "-1" for a, b in pairs]


def test_a_version_may_be_given_without_its_epoch_or_revision_but_not_by_its_beginning():
    assert all(is_spelt("2:1.7.27-1", given) for given in ("2:1.7.27-1", "1.7.27-1", "2:1.7.27", "1.7.27"))
    assert not any(is_spelt("2:1.7.27-1", given) for given in ("1.7", "1.7.2", "1:1.7.27", "1.7.27-2"))
