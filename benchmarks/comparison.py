"""This checkout's worker and agents against another's. They take turns on one lab, so that drift falls on both."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import running_lab, verdict
from benchmarks.timing import median_first_action, median_hand_off, observe, slipway
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

_OURS, _THEIRS = "this checkout", "baseline"
_TURNS = (_THEIRS, _OURS, _OURS, _THEIRS, _THEIRS, _OURS)
_WIDTH = 10


class Size(NamedTuple):
    starts: int
    in_sequence: int
    side_by_side: int
    command_seconds: float


FULL = Size(starts=7, in_sequence=20, side_by_side=100, command_seconds=5)
SHORT = Size(starts=5, in_sequence=8, side_by_side=40, command_seconds=1)


def compare(checkout: Path, size: Size) -> bool:
    """A figure is met if its median is no worse than the baseline's slowest turn."""
    turns: dict[str, list[dict[str, float]]] = {_OURS: [], _THEIRS: []}
    with running_lab(Fleet(workers=size.side_by_side, pace=0, agents="shared"), worker=False) as lab:
        for who in _TURNS:
            lab.start_worker(lab.env_of(checkout) if who == _THEIRS else None)
            turns[who].append(figures := _measure(lab, size))
            print(f"{who}: {'; '.join(f'{what} {value:.4g}' for what, value in figures.items())}", flush=True)
            lab.stop_worker()
    met = []
    for what in turns[_OURS][0]:
        ours, theirs = ([turn[what] for turn in turns[who]] for who in (_OURS, _THEIRS))
        ratio = median(ours) / median(theirs)
        met.append(verdict(f"{what}, {ratio:.2f}x the baseline's {median(theirs):.4g}", median(ours), max(theirs)))
    return all(met)


def _measure(lab: Lab, size: Size) -> dict[str, float]:
    nodes = lab.fleet.worker_names
    slipway(lab, nodes[:2])  # To warm up.
    figures = {"first action (ms)": median_first_action(lab, nodes[: size.starts])}
    seconds = dict.fromkeys(nodes[: size.in_sequence], size.command_seconds)
    began, moments = observe(lab, seconds, lambda chosen: slipway(lab, chosen))
    figures["hand-off (ms)"] = median_hand_off(moments)
    figures[f"{len(seconds)} nodes in sequence (s)"] = moments[-1].time - began
    seconds = dict.fromkeys(nodes, size.command_seconds)
    began, moments = observe(lab, seconds, lambda chosen: slipway(lab, chosen, _WIDTH))
    figures[f"{len(seconds)} nodes, {_WIDTH} at a time (s)"] = moments[-1].time - began
    return figures
