"""What activities share: the clusters, and the worker's settings that concern them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

from slipway_operator.core.agent_pods import AgentSettings
from slipway_operator.core.kinds import SECRET, ClusterRef
from slipway_operator.core.objects import dig
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_text
from slipway_operator.kube.waits import Waits


class NotYet(Exception):
    """Something that an activity needs is missing and may appear. The text is published, and the activity retried."""


class Cluster:
    """A cluster's client and its shared watches."""

    def __init__(self, kube: Kube) -> None:
        self.kube = kube
        self.waits = Waits(kube)

    async def close(self) -> None:
        self.waits.close()
        await self.kube.close()


@dataclass
class Context:
    home: Cluster
    """The cluster that holds the resources."""
    agents: AgentSettings
    release_url: str
    home_id: str = ""
    """The uid of the home cluster's kube-system namespace, once it has been read."""
    default_options: Mapping[str, str] = field(default_factory=dict)
    """For rollouts that do not set them, by their annotations' names without the prefix."""
    _remote: dict[ClusterRef, tuple[str, Cluster]] = field(default_factory=dict)

    @property
    def kube(self) -> Kube:
        return self.home.kube

    @property
    def namespace(self) -> str:
        """Slipway's own namespace, which has the same name in every cluster."""
        return self.agents.namespace

    async def cluster(self, ref: ClusterRef | None) -> Cluster:
        """None is the home cluster. The Secret is read each time, so rotated credentials are picked up."""
        if ref is None:
            return self.home
        for name in ref.secrets:
            encoded = dig(await self.kube.get(SECRET, name, ref.namespace), "data", ref.key)
            if not encoded:
                continue
            known = self._remote.get(ref)
            if known is None or known[0] != encoded:
                credentials = from_text(base64.b64decode(encoded), f"Secret {ref.namespace}/{name}")
                if known and known[1].kube.credentials.switch_to(credentials):
                    self._remote[ref] = encoded, known[1]  # Its calls and watches go on undisturbed.
                else:
                    self._remote[ref] = encoded, Cluster(self.kube.elsewhere(credentials))
                    if known:
                        await known[1].close()
            return self._remote[ref][1]
        raise NotYet(f"no Secret {' or '.join(ref.secrets)} with the key {ref.key} exists in namespace {ref.namespace}")

    async def close(self) -> None:
        for _, cluster in self._remote.values():
            await cluster.close()
        await self.home.close()


class Activities:
    """The base of an API's classes of activities."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.kube = context.kube
