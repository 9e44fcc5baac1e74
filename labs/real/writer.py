"""A client that keeps writing through the cluster's endpoint, and remembers which writes were acknowledged."""

import asyncio
import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from secrets import token_hex
from typing import Self

from labs.driver.commands import expect, say
from labs.driver.slipway import slipway
from labs.real.cluster import Cluster
from labs.real.events import most_down_at_once
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.core.objects import name_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError

_PAUSE = 0.25


class Writer:
    """Creates one ConfigMap after another for as long as its `with` block lasts."""

    def __init__(self, cluster: Cluster) -> None:
        self.acknowledged: dict[str, float] = {}
        """When, by name, in order."""
        self._cluster = cluster
        self._prefix = f"write-{token_hex(3)}"
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._write()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        self._ended = time.time()

    def lost(self) -> list[str]:
        stored = set(map(name_of, self._cluster.get("configmaps", "--namespace=default")["items"]))
        return [name for name in self.acknowledged if name not in stored]

    def longest_gap(self) -> float:
        times = [*self.acknowledged.values(), self._ended]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    async def _write(self) -> None:
        async with Kube(from_environment(str(self._cluster.home.kubeconfig()))) as kube:
            for number in itertools.count():
                if self._stopping.is_set():
                    return
                name = f"{self._prefix}-{number}"
                with suppress(KubeError):
                    await kube.create(CONFIG_MAP, CONFIG_MAP.new(name, "default"))
                    self.acknowledged[name] = time.time()
                await asyncio.sleep(_PAUSE)


def while_writing(cluster: Cluster, *arguments: str, exits: int = 0) -> None:
    with writing(cluster):
        slipway(cluster, *arguments, exits=exits)


@contextmanager
def writing(cluster: Cluster) -> Iterator[None]:
    """The block must lose no write, and take down one control plane at a time."""
    began = time.time()
    with Writer(cluster) as writer:
        yield
    expect(f"writes lost, of {len(writer.acknowledged)} acknowledged", writer.lost(), [])
    say(f"The longest time without an acknowledged write was {writer.longest_gap():.1f} s")
    down = most_down_at_once((host.events(began) for host in cluster.control_planes), ("etcd", "kube-apiserver"))
    expect("the most control planes whose etcd or API server was down at once", down, 1)
