"""`slipway mirror`: all that a site without the internet must hold for an upgrade."""

import asyncio
import hashlib
import platform
import subprocess
import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import aiohttp
import typer

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm.actions import RELEASED, Preflight, trusting
from slipway_operator.activities.kubeadm.discovery import mirror_session
from slipway_operator.activities.kubeadm.models import OPERATION, KubeadmOptions
from slipway_operator.activities.kubeadm.preflight import hops_of
from slipway_operator.agent.releases import ARCHITECTURES
from slipway_operator.core.commands import written_in
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Model
from slipway_operator.core.nodes import architecture_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.text import gist, last_lines
from slipway_operator.core.versions import Version
from slipway_operator.starter.drafts import drafts_of
from slipway_operator.starter.flags import ScopeFlags, flags_for
from slipway_operator.starter.manifests import Document
from slipway_operator.starter.plans import plan_of
from slipway_operator.starter.resources import connected
from slipway_operator.starter.review import agent_image, preflight_of
from slipway_operator.starter.start import To, version_in
from slipway_operator.starter.views.plan import section_lines
from slipway_operator.starter.views.text import say, say_json, warn
from slipway_operator.worker import built_in_temporal

_PACKAGES = "https://pkgs.k8s.io/core:/stable:/{minor}/{format}"
_PATIENCE = aiohttp.ClientTimeout(connect=10, sock_read=60)
_CHOOSE_FILES = {"via", "release_url", "release_ca", "package_repository", "etcd_tag", "kubeadm_config"}
SourceFlags = Annotated[dict[str, str], flags_for(KubeadmOptions, KubeadmOptions.model_fields.keys() - _CHOOSE_FILES)]


class Listing(StrEnum):
    TEXT = "text"
    JSON = "json"
    IMAGES = "images"


class Needs(Model):
    packages: list[str]
    binaries: list[str]
    images: list[str]
    agent_image: str
    temporal_image: str = f"docker.io/temporalio/temporal:{built_in_temporal.VERSION}"
    temporal_package: str = built_in_temporal.PACKAGE
    unknown: list[str]
    """Why the images of some releases are not all there."""

    def lines(self) -> list[str]:
        sections = {
            "Packages, for nodes that have their kubelet from apt or dnf": self.packages,
            "Binaries, for the other nodes": self.binaries,
            "Images": self.images,
            "The agent's image": [self.agent_image],
            "Temporal, one of": [
                f"{self.temporal_package} from conda-forge, for a command that is its own worker",
                f"{self.temporal_image}, for the chart's own Temporal",
            ],
        }
        return section_lines(sections)[1:]


async def mirror(
    *,
    to: To,
    output: Annotated[
        Listing, typer.Option("--output", "-o", help="With images, only those, one on a line.")
    ] = Listing.TEXT,
    sources: SourceFlags,
    scope: ScopeFlags,
) -> None:
    spec = {"upgrade": {"kubernetesVersion": version_in(to)}}
    async with connected(scope) as context:
        (draft,) = await drafts_of(context, [Document("", OPERATION.new("mirror") | {"spec": spec})], sources, None)
        plan = await plan_of(context, draft, draft.manifest)
        if not (plan and (source := preflight_of(plan))):
            raise BadInput(f"--to: the cluster is at {to} already, so an upgrade needs nothing. Name a later version.")
        needs = await _needs(context, plan, source)
    if output == Listing.JSON:
        say_json(needs.model_dump(mode="json"))
    else:
        say(*(needs.lines() if output == Listing.TEXT else [*needs.images, needs.agent_image, needs.temporal_image]))
    if needs.unknown:
        warn("\n".join(f"error: {each}" for each in needs.unknown))
        warn("Mirror the binaries first. Then run this again on Linux, with --release-url naming your mirror.")
        raise typer.Exit(1)


async def _needs(context: Context, plan: Plan, source: Preflight) -> Needs:
    hops = hops_of(plan)
    kinds = {architecture_of(node) async for node in context.kube.each(NODE)}
    folders = [f"{source.release_url}/{hop}/bin/linux/{kind}" for hop in hops for kind in sorted(kinds)]
    images, unknown = [], []
    for hop in hops:
        try:
            images += await _images(source, hop)
        except (aiohttp.ClientError, OSError, BadInput) as error:
            unknown.append(f"only kubeadm {hop} knows that release's images, and it cannot be run: {_cause(error)}")
    steps = (step for stage in (*plan.stages, *plan.hook_stages) for step in stage.steps)
    hooks = [command["job"]["image"] for step in steps for command in written_in(step) if command.get("job")]
    repository = (source.package_repository or _PACKAGES).replace("{format}", "{deb,rpm}")
    return Needs(
        packages=[
            f"{', '.join(RELEASED)} {str(hop)[1:]}, with cri-tools and kubernetes-cni, "
            f"from {repository.replace('{minor}', hop.minor_text)}"
            for hop in hops
        ],
        binaries=[f"{folder}/{name}{ending}" for folder in folders for name in RELEASED for ending in ("", ".sha256")],
        images=[*dict.fromkeys([*images, *hooks])],
        agent_image=await agent_image(context),
        unknown=unknown,
    )


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.request_info.url} answers {error.status}"
    return gist(str(error)) or "the mirror did not answer"


async def _images(source: Preflight, release: Version) -> list[str]:
    """CoreDNS, etcd and pause are versioned apart, and only a release's own kubeadm knows their tags."""
    machine = ARCHITECTURES.get(platform.machine(), platform.machine())
    url = f"{source.release_url}/{release}/bin/linux/{machine}/kubeadm"
    if sys.platform != "linux":
        raise BadInput("it is built only for Linux")
    async with mirror_session(_PATIENCE) as session:
        program, checksum = [
            await (await session.get(url + ending, ssl=trusting(source.release_ca))).read()
            for ending in ("", ".sha256")
        ]
    if not checksum.startswith(hashlib.sha256(program).hexdigest().encode()):
        raise BadInput(f"{url} does not match its .sha256")
    listed = source.images.needed(await asyncio.to_thread(_list, program, source, release), control_plane=True)
    if not listed:
        raise BadInput("it listed none")
    patch = source.etcd_patches.get(str(release))
    return [*(f"{image.rpartition(':')[0]}:{patch}" for image in listed if patch and "/etcd:" in image), *listed]


def _list(program: bytes, source: Preflight, release: Version) -> str:
    with tempfile.TemporaryDirectory() as folder:
        kubeadm, config = Path(folder, "kubeadm"), Path(folder, "config.yaml")
        kubeadm.write_bytes(program)
        kubeadm.chmod(0o700)
        config.write_text(source.images.config_file(str(release)))
        argv = source.images.argv(str(kubeadm), "list", str(config))
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BadInput(last_lines(done.stderr, 3).replace("\n", " "))
    return done.stdout
