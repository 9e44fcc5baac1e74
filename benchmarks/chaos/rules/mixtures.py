"""S11 to S16, which hold between resources, and between Slipway and the people who steer it."""

from collections import Counter
from collections.abc import Iterator
from math import inf

from benchmarks.chaos.evidence import GRACE, HOOK, STOPS, Act, Evidence, Hold
from slipway_operator.core.versions import Version
from slipway_operator.lab.records import has_words

OUT, BACK, SET, UNSET = (f"{HOOK}{word}" for word in ("out", "back", "set", "unset"))
"""What the hook for each node, and the one that runs once, echo before and afterwards."""
_HALTS = {"paused": "resumed", "suspended": "unsuspended", "left alone": "took up"}
_PREPARES = "upgrade node"
"""On a worker node, this only writes the files that its next kubelet will read."""
_MOST_TRIES = 5
"""How often a policy may drain a node for one request."""


def what_was_approved_runs(seen: Evidence) -> Iterator[str]:
    """A FleetRollout's plan lists clusters and not commands, so its rollouts are held only to the release."""
    for run, order in seen.orders:
        plans = [act for act in seen.notes("read the plan") if act.owner in ("", order.owner)]
        if run.argv[0] == "echo" and plans and f'"{run.argv[1]}"' not in min(plans).detail:
            yield f"{run.node} ran `{run.command}`, which was not in the plan of {seen.name(order.owner)}"
    if seen.earlier and not seen.notes("skipped"):
        soaked = ["nothing", *(each.version for each in seen.earlier.moments if each.event == "kubelet")][-1]
        for moment in seen.moments:
            if moment.event in ("kubelet", "api-server") and moment.version != soaked:
                yield f"{moment.node} got {moment.version}, and the first cluster soaked {soaked}"


def the_latest_intent_wins(seen: Evidence) -> Iterator[str]:
    for act in (*seen.disturbances, *seen.preparations):
        for halt, release in _HALTS.items():
            if any(note.time + GRACE < act.time < end for note, end in seen.spans(halt, release, act.owner)):
                yield f"{act.what} on {act.node} while {seen.name(act.owner)} was {halt}"
    for hold, first in seen.visits:
        if (claims := _asked(seen, "claims", hold)) and not any(hold.node in each.split() for each in claims):
            yield f"{first.what} on {hold.node}, which its policy does not claim"
    for moment in seen.moments:
        is_change = moment.event in ("kubelet", "api-server")
        visits = [
            hold for hold, first in seen.visits if is_change and hold.node == moment.node and first.time < moment.time
        ]
        if visits and (wanted := _asked(seen, "wants", visits[-1])):
            if Version.parse(moment.version) > max(map(Version.parse, wanted)):
                yield f"{moment.node} went to {moment.version}, though its policy had been set to {wanted[-1]}"
            yield from _undoes_a_rollback(seen, visits[-1], visits[:-1])


def _asked(seen: Evidence, what: str, hold: Hold) -> list[str]:
    """What a policy may have been asking for when its rollout took the node. A node in hand is finished."""
    edits = sorted(seen.notes(what, owner=hold.owner))
    settled = [act for act in edits if act.time + GRACE < hold.start]
    return [act.detail for act in edits[max(0, len(settled) - 1) :] if act.time < hold.end]


def _undoes_a_rollback(seen: Evidence, hold: Hold, earlier: list[Hold]) -> Iterator[str]:
    for before in earlier:
        for rollback in seen.notes("rolls back", node=hold.node, owner=before.owner):
            anew = seen.notes("wants", "retried", owner=hold.owner)
            if not any(rollback.time < act.time < hold.start for act in anew):
                yield f"a policy undid the rollback of {hold.node}"


def only_watched_time_counts(seen: Evidence) -> Iterator[str]:
    """A note names the canary. In a fleet it names none, and the whole earlier cluster soaks."""
    for soak in seen.notes("soaks"):
        where = seen if soak.node else seen.earlier
        if where is None or seen.notes("skipped", owner=soak.owner):
            continue
        soaking = [act for act in where.disturbances if soak.owner in (act.owner, where.parents.get(act.owner))]
        theirs = [act for act in seen.disturbances if soak.owner in (act.owner, seen.parents.get(act.owner))]
        if not (following := next((act for act in theirs if act.node != soak.node), None)):
            continue
        start = max((act.time for act in soaking if soak.node in ("", act.node)), default=inf)
        gaps = [(note.time, end) for note, end in seen.spans("stopped the worker", "started the worker")]
        gaps += [each[3:] for each in where.spells if each.part == "kubelet" and soak.node in ("", each.node)]
        if (watched := _outside(start, following.time, gaps)) < float(soak.detail):
            yield f"{following.what} on {following.node} after {watched:.0f} s of a soak of {soak.detail} s"


def _outside(start: float, end: float, gaps: list[tuple[float, float]]) -> float:
    """The seconds from start to end that are in none of the gaps."""
    total = 0.0
    for gap_start, gap_end in [*sorted(gaps), (inf, inf)]:
        total += max(0, min(gap_start, end) - start)
        start = max(start, gap_end)
    return total


def limits_belong_to_the_cluster(seen: Evidence) -> Iterator[str]:
    """A lock that is only for preparing takes no room, so nothing under it may take the node out of service."""
    for act in seen.disturbances:
        if (hold := seen.hold_of(act)) and hold.preparing and not has_words(act.what.strip("`").split(), _PREPARES):
            yield f"{act.what} on {act.node} with no place in the window"
    for hold, began, first in _turns(seen):
        beside = [other for other, _ in _in_the_window(seen) if other.node != hold.node and other.start < began]
        beside = [other for other in beside if first.time < other.end and _counts(seen, other, first.time)]
        # A node that is at rest takes up room, but only one that is worked on sets a limit for other rollouts.
        working = [each for each in beside if not (_is_halted(seen, each, first.time) or _is_paused(seen, each, began))]
        limit = min(_width(seen, each.owner, first.time) for each in (hold, *working))
        # The round's HealthCheck allows no node down.
        if len(beside) >= (1 if seen.notes("added a health check") else limit):
            yield f"{first.what} on {hold.node} while {', '.join(other.node for other in beside)} was in hand"
    for hold, first in _in_the_window(seen):
        if any(note.time + GRACE < hold.start and first.time < end for note, end in seen.spans("degraded", "mended")):
            yield f"{first.what} on {hold.node} while the HealthCheck did not hold"
    yield from _hooks_hold(seen)
    yield from _few_are_prepared(seen)


def _few_are_prepared(seen: Evidence) -> Iterator[str]:
    """A window's worth. Where a budget holds those back, others are prepared for the places that are free."""

    def turn_of(act: Act) -> float:
        """One that needs nothing never waits. One that is given its place locks, or queues, as the next prepares."""
        turns = [hold.start for hold in seen.holds if hold[:2] == act[2:4]]
        turns += [each.time for each in seen.requests("queue", node=act.node, owner=act.owner)]
        return min((each for each in turns if each > act.time), default=act.time)

    for act in seen.preparations:
        theirs = [hold for hold in seen.holds if hold.owner == act.owner and not hold.preparing]
        waiting = [
            each
            for each in seen.preparations
            if each.owner == act.owner and each.time <= act.time < turn_of(each) - GRACE
        ]
        width = _width(seen, act.owner, act.time)
        free = width - sum(hold.start <= act.time < hold.end for hold in theirs)
        if len(waiting) > width + max(0, free) * any(each.event == "budget" for each in seen.moments):
            yield f"{len(waiting)} nodes were prepared for a window of {width}"
        for canary in seen.notes("has the canary", "soaks", owner=act.owner):
            ends = [hold.end for hold in theirs if hold.node == canary.node]
            if act.node not in (canary.node, *seen.control_planes) and ends and act.time < min(ends):
                yield f"{act.node} was prepared ahead of the canary"


def _in_the_window(seen: Evidence) -> list[tuple[Hold, Act]]:
    return [(hold, first) for hold, first in seen.visits if not hold.preparing or hold.node in seen.control_planes]


def _turns(seen: Evidence) -> Iterator[tuple[Hold, float, Act]]:
    """When each turn began, and its first disturbance. A node that queues with its lock takes another turn."""
    for hold, first in _in_the_window(seen):
        yield hold, hold.start, first
        for queued in filter(hold.covers, seen.requests("queue")):
            again = next((act for act in seen.disturbances if hold.covers(act) and act.time > queued.time), None)
            if again and _serves(seen, hold.node, queued.time):
                yield hold, again.time, again


def _width(seen: Evidence, owner: str, at: float) -> int:
    return max((int(act.detail) for act in seen.notes("allows", owner=owner) if act.time < at), default=1)


def _counts(seen: Evidence, hold: Hold, at: float) -> bool:
    return not (_is_halted(seen, hold, at) and _serves(seen, hold.node, at))


def _is_halted(seen: Evidence, hold: Hold, at: float) -> bool:
    """Whether its rollout has failed, is being stopped, or waits for another turn."""
    halts = seen.notes("meant to cancel", "meant to delete", owner=hold.owner)
    failures = seen.notes("saw a failure", owner=hold.owner)
    moves = [act for act in (*seen.requests("queue"), *seen.disturbances) if hold.covers(act) and act.time < at]
    is_queued = bool(moves) and max(moves).what == "queue"
    return is_queued or any(act.time < at for act in halts) or any(hold.start < act.time < hold.end for act in failures)


def _is_paused(seen: Evidence, hold: Hold, at: float) -> bool:
    """Not every pause is the person's own, but it is they who end each."""
    return any(at - GRACE < act.time < hold.end for act in seen.notes("resumed", "unsuspended", owner=hold.owner))


def _serves(seen: Evidence, node: str, at: float) -> bool:
    is_down = any(each[:2] == (node, "kubelet") and each.start + GRACE < at < each.end for each in seen.spells)
    return not is_down and (node in seen.control_planes or not seen.is_cordoned(node, at))


def _hooks_hold(seen: Evidence) -> Iterator[str]:
    """The round's hooks are there before its first rollout, and select every node."""
    for added, opens, closes in (("added a hook", OUT, BACK), ("added a hook that runs once", SET, UNSET)):
        for node in {act.node for act in seen.disturbances} if seen.notes(added) else ():
            where = node if opens == OUT else ""
            turns = [run for run in seen.runs if run.exit == 0 and run.argv[1:2] in ([opens], [closes])]
            turns = [run for run in turns if where in ("", run.node)]
            begun = [Act(run.start, order.what, run.node) for run, order in seen.disruptions]
            for act in (*seen.requests("cordon"), *begun):
                if act.node == node and [run.argv[1] for run in turns if run.start < act.time][-1:] != [opens]:
                    yield f"{act.what} on {node} while `echo {opens}` was not in effect"
            if turns and turns[-1].argv[1] == opens and seen.notes("saw all end") and not seen.notes("overrode"):
                yield f"`echo {opens}` was never taken back"


def every_wait_has_a_way_out(seen: Evidence) -> Iterator[str]:
    for note in seen.notes("found no way out"):
        yield f"no way out: {note.detail}"
    for due in seen.notes("looks for"):
        shown = [act.detail.lower() for act in seen.notes("read the status", owner=due.owner) if act.time >= due.time]
        if not any(all(word in text for word in due.detail.lower().split()) for text in shown):
            yield f"the status of {seen.name(due.owner)} never said: {due.detail}"
    repeats = Counter((seen.parents.get(act.owner, ""), act.node, act.what) for act in seen.disturbances)
    for (parent, node, what), times in repeats.items():
        requests = 1 + len(seen.notes("gave it work", "retried", *STOPS, owner=parent))
        if parent and times > requests * (_MOST_TRIES if what == "cordon" or seen.notes("blocked a drain") else 1):
            yield f"{seen.name(parent)} repeated {what} on {node} {times} times"


def private_by_default(seen: Evidence) -> Iterator[str]:
    for note in seen.notes("got in as another account"):
        yield f"another account read the built-in Temporal: {note.detail}"
    for note, end in seen.spans("sent unsigned work", "approved"):
        for act in (
            *seen.requests("lock", "cordon", "task", owner=note.owner),
            *seen.notes("saw a record", owner=note.owner),
        ):
            if note.time < act.time < end:
                yield f"a workflow that Slipway did not sign began work on {act.node}"
