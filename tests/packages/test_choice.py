"""The rules that choose the packages, on drawn nodes."""

import random
from contextlib import suppress

import pytest

from slipway_operator.agent.packages.choice import Choice, Installed, Offer, Resolved
from slipway_operator.agent.packages.ordering import of_dpkg
from slipway_operator.core.errors import BadInput

NAMES = ("a", "b", "c", "kubelet")


def drawn(draw):
    installed = {name: Installed(draw.choice("123"), draw.random() < 0.2) for name in NAMES}
    offered = {name: sorted(draw.sample("1234", draw.randint(1, 4))) for name in NAMES}
    offers = {name: Offer(each, each[-1], draw.sample(each, 1)) for name, each in offered.items()}
    pins = {name: draw.choice("1234") for name in NAMES if draw.random() < 0.3}
    wanted = draw.sample(["all", "security", "a", f"b={draw.choice('1234')}"], draw.randint(1, 2))
    return Choice(wanted, pins, installed, offers, of_dpkg)


def test_no_request_passes_a_pin_or_a_hold_goes_back_unasked_or_leaves_an_update_out_in_silence():
    draw = random.Random(7)
    judged = 0
    for choice in (drawn(draw) for _ in range(2000)):
        allowed = {name: {*each.versions} - {*choice.barred().get(name, ())} for name, each in choice.offers.items()}
        free = {
            name: max(each) for name, each in allowed.items() if max(each, default="") > choice.installed[name].version
        }
        with suppress(BadInput):
            changed = {each.name: each.new for each in choice.changes(Resolved(choice.targets(free)), free)}
            judged += bool(changed)
            for name, have in choice.installed.items():
                goal = choice.pins.get(name, choice.offers[name].newest)
                if name in choice.exact:
                    assert changed.get(name, have.version) == choice.exact[name]
                elif name in changed:
                    assert have.version < changed[name] == goal and not have.is_held and name != "kubelet"
                elif "all" in choice.wanted and have.version < goal and not have.is_held and name != "kubelet":
                    raise AssertionError(f"{name} was left out of {choice}")
    assert judged > 500


@pytest.mark.parametrize(
    ("resolved", "refusal"),
    [
        (Resolved({"a": "2"}, removed=["c"]), "would remove c"),
        (Resolved({"a": "2"}, displaced=["c", "kubelet"]), "would remove kubelet,"),
        (Resolved({"a": "2", "cri-tools": "2"}), "would move cri-tools"),
        (Resolved({"a": "2", "b": "2"}), "name it too: b=2"),
        (Resolved({"a": "2", "c": "0"}), "name it too: c=0"),
        (Resolved({"a": "2", "d": "2"}), "the first node got 1"),
    ],
)
def test_what_a_resolver_adds_is_refused(resolved, refusal):
    choice = Choice(["a=2"], {"d": "1"}, dict.fromkeys(NAMES, Installed("1")), {}, of_dpkg)
    with pytest.raises(BadInput, match=refusal):
        choice.changes(resolved, {"a": "2", "c": "2"})
