"""The containers of the control plane's static pods, as the node itself sees them.

The kubelet gives each pod a folder of logs, named after a uid that follows the manifest, and each container a numbered
file in it. It starts a static pod only once its forerunner has ended. So the logs tell a new container from the old
one with any runtime, and with no API server.
"""

import re
import ssl
from contextlib import suppress
from typing import NamedTuple

from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.agent import kubelet
from slipway_operator.agent.host import Host
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import last_lines
from slipway_operator.kube.in_pod import UNREACHABLE, cause_of, exchange, in_thread

_RUNTIMES_PREFIX = re.compile(r"^\S+ std(?:out|err) [FP] ", re.MULTILINE)
_TAIL_BYTES = 16_000


class Container(NamedTuple):
    pod_uid: str
    restarts: int
    folder: str
    host: Host

    def last_log_lines(self) -> str:
        """Those of the container before it, if one crashed: the cause is at the end of that log."""
        for number in (self.restarts - 1, self.restarts):
            with suppress(OSError), self.host.path(f"{self.folder}/{number}.log").open("rb") as log:
                log.seek(max(0, log.seek(0, 2) - _TAIL_BYTES))
                return last_lines(_RUNTIMES_PREFIX.sub("", log.read().decode(errors="replace")))
        return ""


def newest(host: Host, component: str, node: str = "*") -> Container | None:
    folder = mapping_in(kubelet.read_optional(host, kubelet.CONFIG)).get("podLogsDir") or "/var/log/pods"
    found: dict[tuple[int, int], Container] = {}
    with suppress(FileNotFoundError):  # The kubelet deletes the logs of pods that have gone.
        for log in host.path(folder).glob(f"kube-system_{component}-{node}_*/{component}/*.log"):
            with suppress(FileNotFoundError, ValueError):
                pod = log.parents[1].name
                container = Container(pod.rpartition("_")[2], int(log.stem), f"{folder}/{pod}/{component}", host)
                # With Docker the file is an absolute link, which only `path` can follow.
                written = host.path(f"{container.folder}/{log.name}").stat().st_mtime_ns
                found[written, container.restarts] = container
    return found[max(found)] if found else None


def probe_url(pod: Json) -> str:
    """What the kubelet asks to learn whether the pod serves. Empty if the pod has no HTTP probe."""
    container = pod["spec"]["containers"][0]
    for kind in ("readinessProbe", "startupProbe", "livenessProbe"):
        if get := dig(container, kind, "httpGet"):
            named = {port.get("name"): port["containerPort"] for port in container.get("ports") or ()}
            address = get.get("host") or "127.0.0.1"
            place = f"{f'[{address}]' if ':' in address else address}:{named.get(get['port'], get['port'])}"
            return f"{get.get('scheme', 'HTTP').lower()}://{place}/{get.get('path', '').lstrip('/')}"
    return ""


async def ailment(url: str) -> str:
    """Empty if the probe passes. Like the kubelet, this does not verify the server, and sends it no credentials."""

    def ask() -> str:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
        with exchange("GET", url, connect_within=15, silence=15, tls=tls) as response:
            return "" if response.status < 400 else f"{url} answers {response.status}"

    try:
        return await in_thread(ask)
    except UNREACHABLE as error:
        return f"{url} does not answer: {cause_of(error)}"
