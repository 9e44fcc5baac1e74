"""How one cluster's entry in the status follows from its resource, its outages and people's answers."""

import re
from datetime import datetime, timedelta

from slipway_operator.activities.fleet.models import ClusterStatus, Outage, State
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.policy import WIDEST
from slipway_operator.core.status import PREFIX, Phase, Question, summary_of
from slipway_operator.core.text import first_line, printable

BRIEF_OUTAGE = timedelta(minutes=2)
"""An upgrade restarts the API server, which is nothing to ask a person about."""
_LONGEST_MESSAGE = 1500


def moved(cluster: ClusterStatus, state: State, message: str = "") -> ClusterStatus:
    """Without what was said and asked in the state before."""
    quiet = ("waiting_for", "failed", "questions", "relayed", "outage", "window_closed", "leaving")
    return cluster.but(
        state=state, message=message, **{name: ClusterStatus.model_fields[name].default for name in quiet}
    )


def failed(promotion: Promotion, cluster: ClusterStatus, message: str) -> ClusterStatus:
    """A failure that no resource in the member is waiting on."""
    stopped = moved(cluster, cluster.state, printable(message)[:_LONGEST_MESSAGE])
    return stopped.but(failed=True, questions=[promotion.question(cluster, "failure")])


def retried(cluster: ClusterStatus) -> ClusterStatus:
    """The same task from its beginning. A rollout keeps its place, and gets a new resource."""
    again = moved(cluster, cluster.state).but(attempt=cluster.attempt + 1, soak_from="", soaked_seconds=0)
    return again if cluster.state == State.SOAKING else again.but(resource="", uid="", done=0, total=0)


def unreachable(cluster: ClusterStatus, cause: str, now: datetime) -> ClusterStatus:
    since = cluster.outage.since if cluster.outage else now.replace(microsecond=0)
    outage = Outage(cause=printable(first_line(cause))[:300], since=since, lasting=now - since > BRIEF_OUTAGE)
    return cluster.but(outage=outage)


def mirrored(promotion: Promotion, cluster: ClusterStatus, ref: Ref, resource: Json) -> ClusterStatus:
    """All that its resource asks of one kind becomes one question."""
    summary = summary_of(resource)
    # That advice is for someone at the member. The hub gives its own.
    own_advice = re.compile(rf"slipway (retry|approve) {re.escape(str(ref))}$")
    lines = [line for line in summary.message.splitlines() if not own_advice.search(line)]
    questions = [_relayed(promotion, cluster, resource, answer) for answer in ("retry", "approve")]
    unheard = "" if summary.workflow_id else f"a worker to take up {ref}"
    if summary.waiting_for == "resume" and not promotion.controls.paused:
        summary = summary.but(waiting_for=f"someone to run, in that cluster: slipway resume {ref}")
    return cluster.but(
        resource=ref.name,
        uid=ref.uid,
        done=summary.done,
        total=summary.total,
        waiting_for=printable(summary.retrying or summary.waiting_for or unheard)[:300],
        message=printable("\n".join(lines))[:_LONGEST_MESSAGE],
        failed=summary.phase == Phase.FAILED,
        questions=[question for question in questions if question],
        relayed=True,
    )


def answers_for(promotion: Promotion, cluster: ClusterStatus, resource: Json) -> dict[str, str]:
    """The annotations that give its resource the answers which the hub has got."""
    annotations = {}
    for answer in ("retry", "approve"):
        verb = promotion.controls.answer_to(_relayed(promotion, cluster, resource, answer))
        if verb and not is_left_out(promotion, cluster, resource):
            tokens = dict.fromkeys([*Controls.of(resource).tokens(verb), *_tokens(resource, answer)])
            annotations[PREFIX + verb] = ",".join(list(tokens)[-2 * WIDEST :])
    return annotations


def is_left_out(promotion: Promotion, cluster: ClusterStatus, resource: Json) -> bool:
    """Only a node's step can be skipped in the member. Any other skip is of the cluster, and so is one in a check."""
    verb = promotion.controls.answer_to(_relayed(promotion, cluster, resource, "retry"))
    on_nodes = all(question.node for question in summary_of(resource).questions if question.answer == "retry")
    return verb == "skip-cluster" or (verb.startswith("skip") and not (on_nodes and cluster.state == State.RUNNING))


def _relayed(promotion: Promotion, cluster: ClusterStatus, resource: Json, answer: str) -> Question | None:
    tokens = _tokens(resource, answer)
    return promotion.question(cluster, tokens, approve=answer == "approve") if tokens else None


def _tokens(resource: Json, answer: str) -> list[str]:
    return [question.token for question in summary_of(resource).questions if question.answer == answer]
