"""A pod of kube-proxy. It reads its configuration once, has no readiness probe, and exits at a mode that it lacks."""

import asyncio
from itertools import count

from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.core.objects import dig
from slipway_operator.lab.machines.pods import Pod, serve, waiting
from slipway_operator.lab.machines.registry import Registry

_MODES = (None, "", "iptables", "ipvs", "nftables")


def register(registry: Registry) -> None:
    registry.pods.append(({"k8s-app": "kube-proxy"}, _run))


async def _run(pod: Pod) -> None:
    world = pod.world
    for restarts in count():
        config_map = await world.persist(lambda: world.kube.get(CONFIG_MAP, "kube-proxy", "kube-system"))
        mode = mapping_in(dig(config_map, "data", "config.conf", default="")).get("mode")
        pod.restarts = restarts
        pod.log("kube-proxy", f"Starting with mode {mode!r}")
        if mode in _MODES:
            break
        await pod.report("Running", ready=True)
        await pod.report("Running", states={"kube-proxy": waiting("CrashLoopBackOff")})
        await asyncio.sleep(0.5 * 2**restarts)
    await serve(pod)
