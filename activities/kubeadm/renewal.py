"""Proving that a renewal has taken effect."""

from activities.rollout.node_run import NodeRun, WaitReason
from kube.waits import Subject
from resources.kinds import POD
from resources.kubeadm.certificates import container_ids, restart_obstacle
from resources.kubeadm.cluster import STATIC_PODS
from resources.model import Json
from resources.objects import annotations_of
from resources.rollout.progress import Outcome


async def note_containers(run: NodeRun) -> Outcome:
    return Outcome(data={"containers": container_ids(await _static_pods(run))})


async def wait_for_new_containers(run: NodeRun) -> Outcome:
    progress = await run.record.progress()
    data = progress.data if progress else {}

    async def look() -> WaitReason | Outcome:
        marks = data.get("restarted", {})
        if marks and (obstacle := restart_obstacle(await _static_pods(run), marks, data.get("containers", []))):
            return WaitReason(obstacle)
        renewed = data.get("certificates", [])
        lines = [f"{each['name']} is valid until {each['expires']}" for each in renewed]
        lines += [f"{name} was not renewed: have the external etcd's CA sign it" for name in data.get("leftOut", [])]
        lines += [
            f"{each['name']} was left alone: it is valid until {each['expires']}, and a renewal would shorten it"
            for each in data.get("longLived", [])
        ]
        return Outcome(output="\n".join(lines))

    # The watch wakes it for kubeadm's pods. Others, such as kube-vip, have no label to watch by.
    pods = Subject(POD, "kube-system", labels=STATIC_PODS)
    return await run.wait(look, pods, limit=lambda policy: policy.ready_timeout, poll=2)


async def _static_pods(run: NodeRun) -> list[Json]:
    pods = await run.cluster.kube.list(POD, fields=f"spec.nodeName={run.node}")
    return [pod for pod in pods if "kubernetes.io/config.mirror" in annotations_of(pod)]
