"""The pod of a hook's Job. It has no image here, so its command runs as one of its machine's programs."""

from slipway_operator.lab.machines.pods import Pod, terminated
from slipway_operator.lab.machines.registry import Registry


def register(registry: Registry) -> None:
    registry.pods.append(({"app.kubernetes.io/name": "slipway-hook"}, _run))


async def _run(pod: Pod) -> None:
    (container,) = pod.object["spec"]["containers"]
    await pod.report("Running", ready=True)
    outcome = await pod.machine.execute([word.replace("$$", "$") for word in container["command"]])
    pod.log(container["name"], outcome.output)
    states = {container["name"]: terminated(outcome.exit_code)}
    await pod.report("Failed" if outcome.exit_code else "Succeeded", states=states)
