"""What an agent says of a task while it runs."""

from datetime import datetime, timedelta
from itertools import pairwise

from slipway_operator.core.objects import dig
from tests.support import wait_until
from tests.support.rollouts import TARGET, upgrade


def test_an_agent_tells_what_it_waits_for_but_only_once_a_second(make_lab):
    lab = make_lab()
    lab.call("set_durations", seconds={"worker-1 .*images list": 5})
    upgrade(lab)

    def writes():
        """The claim of worker-1's preflight, and then its notes."""
        return [
            (datetime.fromisoformat(each["requestReceivedTimestamp"]), dig(each, "requestObject", "status", "message"))
            for each in lab.audit()
            if each["verb"] == "patch" and ["worker-1"] in dig(each, "user", "extra", default={}).values()
        ]

    def until_the_download():
        seen = writes()
        return [seen[: index + 1] for index, (_, note) in enumerate(seen) if note == f"{TARGET} to be downloaded"]

    times = [at for at, _ in wait_until(until_the_download)[0]]
    assert min(later - earlier for earlier, later in pairwise(times)) >= timedelta(seconds=1)
