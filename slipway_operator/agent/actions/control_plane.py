"""Moving this node's API server, controller manager and scheduler to other binaries, with the flags that they have."""

from slipway_operator.activities.kubeadm.actions import SwitchControlPlane
from slipway_operator.activities.kubeadm.cluster import mapping_in, with_tag, yaml_of
from slipway_operator.agent import static_pods, trial
from slipway_operator.agent.reconfiguration import judges, staging
from slipway_operator.agent.releases import fetch_images
from slipway_operator.agent.work import ActionFailed, Work
from slipway_operator.core.trial import COMPONENTS, emulated, pod_version
from slipway_operator.core.versions import Version

_IMAGE = ("spec", "containers", 0, "image")


async def switch_control_plane(action: SwitchControlPlane, work: Work) -> None:
    staged = staging.noted(work) or await _stage(action, work)
    await staging.apply(work, action, staged, action.node, action.patience)
    if not action.on_trial:
        trial.forget(work.host)


async def _stage(action: SwitchControlPlane, work: Work) -> staging.Staged:
    host = work.host
    texts = {name: text for name in COMPONENTS if (text := _manifest(action, work, name))}
    await staging.require_replaceable(host, action.node, list(texts))
    # The kubelet deletes images that no pod uses, such as those from before the trial.
    images = [trial.image_of(mapping_in(text)) for text in texts.values()]
    if images and not action.without_images and (lack := await fetch_images(work, images, pull=action.pull)):
        raise ActionFailed(
            f"this node lacks {lack}, so nothing was touched. Load that, or leave the pull to the kubelet by adding "
            "images to slipway.dev/ignore-findings"
        )
    for name in texts if action.on_trial else ():
        trial.keep_way_back(host, name)
        if not emulated(static_pods.read(host, static_pods.manifest_of(name))):
            run = await judges.entrance(host, action.node, name)
            trial.keep_flags(host, name, (await host.execute([*run, name, "--help"])).output if run else "")
    files = {name: {static_pods.manifest_of(name): text} for name, text in texts.items()}
    return await staging.stage(work, action.node, files, COMPONENTS)


def _manifest(action: SwitchControlPlane, work: Work, component: str) -> str:
    """Empty if it is right as it is."""
    file = static_pods.manifest_of(component)
    running = static_pods.read(work.host, file)
    if not running or not (old := emulated(running) or pod_version(running)):
        raise ActionFailed(f"{file} is missing, or its image's tag names no version")
    version = Version.parse(action.version)
    if old.minor != version.minor - action.on_trial:
        raise ActionFailed(f"{component} is at {old}, from which only kubeadm or a restore can take it to {version}")
    text = trial.way_back(work.host, component)
    image = with_tag(trial.image_of(running), action.version)
    if action.on_trial:
        text = yaml_of(trial.on_trial(mapping_in(text), image))
    elif old > version:
        text = static_pods.with_value(text, _IMAGE, image)
    return "" if mapping_in(text) == running else text
