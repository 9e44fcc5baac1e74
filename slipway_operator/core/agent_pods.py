"""The DaemonSet that puts agents on a resource's nodes, and the bundle of code that they check and run."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property

from slipway_operator.core.kinds import CONFIG_MAP, DAEMON_SET, Kind
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import agent_mark
from slipway_operator.core.objects import OWNER_UID, dig, digest

BUNDLE_OF = "slipway.dev/bundle-of"
"""Label on the ConfigMap. Each DaemonSet has a copy of its own, so that none can lose it to another's clean-up."""
FOLDER = "/slipway"
FILE = "agent.zip"
WRONG_HASH = 65
"""The loader's exit code."""
_VOLUME = "bundle"
# It is part of the pod's spec, as the hash is. So to choose the code takes the right to write pods, not ConfigMaps.
_LOADER = f"""\
import hashlib, io, sys, zipfile
_, path, wanted, *arguments = sys.argv
content = open(path, "rb").read()
if hashlib.sha256(content).hexdigest() != wanted:
    print(path, "does not have the SHA-256", wanted, "so none of it was run", file=sys.stderr)
    sys.exit({WRONG_HASH})
bundle = zipfile.ZipFile(io.BytesIO(content))
exec(bundle.read("slipway_operator/agent/importer.py"))
start(bundle, arguments)
"""
PYTHON_IMAGE = (
    "docker.io/library/python:3.13.7-slim-trixie"
    "@sha256:5f55cdf0c5d9dc1a415637a5ccc4a9e18663ad203673173b8cda8f8dcacef689"
)
"""The digest is that of the index for all platforms."""
CANNOT_PULL = frozenset({"ErrImagePull", "ImagePullBackOff", "InvalidImageName"})
"""A waiting container's reasons."""
AGENT_ACCOUNT = "slipway-agent"
AGENT_LABELS = {"app.kubernetes.io/name": "slipway-agent"}
PRIORITY_CLASS = "slipway-agent"
PRIORITY_CLASSES = Kind(
    api_version="scheduling.k8s.io/v1", name="PriorityClass", plural="priorityclasses", namespaced=False
)


@dataclass(frozen=True)
class Bundle:
    content: bytes

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def name_for(self, user: str) -> str:
        return f"slipway-agent-{self.sha256[:16]}-{digest(user, 10)}"

    def config_map(self, user: str, namespace: str) -> Json:
        labels = {"app.kubernetes.io/name": "slipway-agent", BUNDLE_OF: user}
        data = {FILE: base64.b64encode(self.content).decode()}
        return CONFIG_MAP.new(self.name_for(user), namespace, labels=labels) | {"immutable": True, "binaryData": data}

    def command(self, path: str = f"{FOLDER}/{FILE}") -> list[str]:
        """With -I and -S, Python imports nothing from the working directory, the environment or site-packages."""
        return ["python3", "-I", "-S", "-c", _LOADER, path, self.sha256]

    def mount(self, pod: Json, container: Json, user: str) -> None:
        """Changes a container that runs `slipway agent`, and its pod's spec, to run the bundle."""
        container["command"] = [*self.command(), *container["command"][2:]]
        container["volumeMounts"].append({"name": _VOLUME, "mountPath": FOLDER, "readOnly": True})
        source = {"name": self.name_for(user), "items": [{"key": FILE, "path": FILE}]}
        pod["volumes"].append({"name": _VOLUME, "configMap": source})


def bundle_in(pod: Json) -> str:
    """The name of the ConfigMap that a pod, or a template of one, runs. Empty if its image has Slipway in it."""
    volumes = dig(pod, "spec", "volumes", default=[])
    return next((str(volume["configMap"]["name"]) for volume in volumes if volume["name"] == _VOLUME), "")


class AgentSettings(Model):
    namespace: str
    image: str = ""
    """One with Slipway in it. Without it, agents run the worker's bundle on `python_image`."""
    python_image: str = PYTHON_IMAGE
    api_server: str = ""
    """For clusters whose service address does not work from the host network."""

    @property
    def pulled(self) -> str:
        return self.image or self.python_image

    @property
    def pull_advice(self) -> str:
        if self.image:
            return "Set SLIPWAY_AGENT_IMAGE to an image that the nodes can pull, and start Slipway again."
        return f"Set SLIPWAY_PYTHON_IMAGE to a copy of {PYTHON_IMAGE} that the nodes can pull, and start Slipway again."


def priority_class() -> Json:
    """The highest that is not a system class. The kubelet preempts for those, whatever their policy."""
    return PRIORITY_CLASSES.new(PRIORITY_CLASS) | {
        "value": 1_000_000_000,
        "preemptionPolicy": "Never",
        "description": "Slipway's agents: last to be evicted, and never the cause of an eviction.",
    }


def agent_daemon_set(name: str, owner_uid: str, settings: AgentSettings, bundle: Bundle | None = None) -> Json:
    labels = AGENT_LABELS | {OWNER_UID: owner_uid}
    env: list[Json] = [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    if settings.api_server:
        host, _, port = settings.api_server.removeprefix("https://").rstrip("/").rpartition(":")
        env += [
            {"name": "KUBERNETES_SERVICE_HOST", "value": host.strip("[]")},
            {"name": "KUBERNETES_SERVICE_PORT", "value": port},
        ]
    container = {
        "name": "agent",
        "image": settings.pulled,
        "imagePullPolicy": "IfNotPresent",
        "command": ["slipway", "agent"],
        "args": ["--node", "$(NODE_NAME)", "--owner", owner_uid, "--namespace", settings.namespace],
        "env": env,
        "securityContext": {"privileged": True, "runAsUser": 0},
        "resources": {},  # It cannot preempt, so it asks for nothing and fits on a node that is fully booked.
        "volumeMounts": [{"name": "host", "mountPath": "/host", "mountPropagation": "HostToContainer"}],
    }
    pod: Json = {
        "serviceAccountName": AGENT_ACCOUNT,
        "priorityClassName": PRIORITY_CLASS,
        "hostPID": True,
        "hostNetwork": True,
        "nodeSelector": {"kubernetes.io/os": "linux", agent_mark(owner_uid): ""},
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 5,
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}],
    }
    if bundle:
        bundle.mount(pod, container, owner_uid)
    return DAEMON_SET.new(name, settings.namespace, labels=labels) | {
        "spec": {
            "selector": {"matchLabels": labels},
            "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
    }
