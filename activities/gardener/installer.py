"""gVisor's options and RuntimeClass, and the standing DaemonSet that installs it on each node of a pool.

The action is an init container, so a pod is Ready exactly when its node is done, and the kubelet retries a failure.
The pods have no API credentials: their status is their whole report.
"""

import json
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from slipway_operator.activities.gardener.actions import HANDLER
from slipway_operator.activities.gardener.models import ContainerRuntimeSpec
from slipway_operator.core.agent_pods import CANNOT_PULL, PRIORITY_CLASSES, Bundle
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import DAEMON_SET, Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.node_task import Action
from slipway_operator.core.objects import dig, digest, fit, is_deleting, is_true, labels_of
from slipway_operator.core.selectors import LabelSelector, Requirement
from slipway_operator.core.text import count, last_lines, some

NAMESPACE = "kube-system"
INSTALLER_LABELS = {"app.kubernetes.io/name": "slipway-installer"}
ACTION_LABEL = "slipway.dev/action"
PRIORITY = "slipway-installer"
_INSTANCE = "app.kubernetes.io/instance"
_REVISION = "slipway.dev/revision"
TYPE = "gvisor"
RUNTIME_CLASS = Kind(api_version="node.k8s.io/v1", name="RuntimeClass", plural="runtimeclasses", namespaced=False)
_SWITCH = "true|false"
# Whoever owns the Shoot writes these, and other runsc flags can open the sandbox.
_FLAGS = {"net-raw": _SWITCH, "debug": _SWITCH, "nvproxy": _SWITCH, "panic-signal": r"[+-]?[0-9]{1,18}"}


def installer_name(resource: str) -> str:
    """The name holds no uid, so that a resource which is recreated in another seed finds its installer."""
    return fit(f"slipway-{resource}", 63)


def pods_of(installer: str) -> str:
    return str(LabelSelector(match_labels=INSTALLER_LABELS | {_INSTANCE: installer}))


def containerd_nodes(pool: LabelSelector) -> LabelSelector:
    labels = [*pool.match_labels.items(), ("worker.gardener.cloud/cri-name", "containerd")]
    required = [Requirement(key=key, operator="In", values=[value]) for key, value in labels]
    return LabelSelector(match_expressions=[*required, *pool.match_expressions])


def priority_class() -> Json:
    """A class that never preempts. A system class would push pods off a full node, whatever their budgets say."""
    return PRIORITY_CLASSES.new(PRIORITY) | {"value": 1_000_000_000, "preemptionPolicy": "Never"}


def daemon_set_for(name: str, action: Action, nodes: LabelSelector, image: str, bundle: Bundle | None = None) -> Json:
    """`nodes` must hold expressions only."""
    # The kubelet would expand $(NAME) in an argument.
    arguments = json.dumps(action.wire(), sort_keys=True).replace("$", r"\u0024")
    perform = {
        "name": "perform",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["slipway", "agent", "perform"],
        "args": [f"--action={action.name}", f"--arguments={arguments}", "--step=$(POD_UID)"],
        "env": [{"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "host", "mountPath": "/host", "mountPropagation": "HostToContainer"}],
    }
    done = {
        "name": "done",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sleep", "infinity"],
        "resources": {"requests": {"cpu": "1m", "memory": "4Mi"}},
        "securityContext": {"runAsUser": 65534, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    terms = [{"matchExpressions": [each.wire() for each in nodes.match_expressions]}]
    pod = {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
        "tolerations": [{"operator": "Exists"}],
        "priorityClassName": PRIORITY,
        "automountServiceAccountToken": False,
        "hostNetwork": True,
        "hostPID": True,
        "initContainers": [perform],
        "containers": [done],
        "volumes": [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}],
    }
    if bundle:
        bundle.mount(pod, perform, name)
    selected = INSTALLER_LABELS | {_INSTANCE: name}
    return DAEMON_SET.new(name, NAMESPACE, labels=selected | {ACTION_LABEL: action.name}) | {
        "spec": {
            "selector": {"matchLabels": selected},
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
            "template": {"metadata": {"labels": selected | {_REVISION: digest(pod)}}, "spec": pod},
        }
    }


class PodState(NamedTuple):
    revision: str
    done: bool
    failure: str
    doing: str


def pod_state(pod: Json) -> PodState:
    status = dig(pod, "status", "initContainerStatuses", default=[{}])[0]
    ended = dig(status, "state", "terminated") or dig(status, "lastState", "terminated", default={})
    # While the kubelet tries again the last failure stands, so that the report does not flicker.
    failure = ended.get("exitCode") and (last_lines(ended.get("message", "")) or f"exit code {ended['exitCode']}")
    doing = dig(status, "state", "waiting", "reason") or (
        "installing" if dig(status, "state", "running") else "not Ready"
    )
    revision = "" if is_deleting(pod) else labels_of(pod).get(_REVISION, "")
    return PodState(revision, is_true(pod, "Ready"), failure or "", doing)


class PoolProgress(NamedTuple):
    total: int
    waiting: dict[str, str]
    """By node, what it is doing."""
    failures: dict[str, str]

    @property
    def done(self) -> int:
        return self.total - len(self.waiting) - len(self.failures)

    @property
    def lacks_image(self) -> bool:
        return not CANNOT_PULL.isdisjoint(self.waiting.values())

    def describe(self) -> str:
        """The failures if there are any, else what is awaited. Nodes with the same cause share a line."""
        causes = self.failures or self.waiting
        groups = sorted({cause: some(n for n in causes if causes[n] == cause) for cause in {*causes.values()}}.items())
        lines = [f"{nodes}: {cause}" for cause, nodes in groups[:3]]
        tally = f"{self.done} of {count(self.total, 'node')} done."
        return "\n".join([*lines, tally] if self.failures else [tally, *lines])


def progress_of(daemon_set: Json, nodes: Iterable[str], pods: Iterable[Json]) -> PoolProgress:
    """Judged node by node, since a DaemonSet's own counts lag and name nobody."""
    revision = labels_of(daemon_set["spec"]["template"])[_REVISION]
    states = {dig(pod, "spec", "nodeName"): state for pod in pods if (state := pod_state(pod)).revision == revision}
    absent = PodState(revision, done=False, failure="", doing="no current installer pod yet")
    by_node = {node: states.get(node, absent) for node in nodes}
    open_ = {node: state for node, state in by_node.items() if not state.done}
    return PoolProgress(
        total=len(by_node),
        waiting={node: state.doing for node, state in open_.items() if not state.failure},
        failures={node: state.failure for node, state in open_.items() if state.failure},
    )


class _Configuration(Model):
    api_version: Literal["gvisor.runtime.extensions.config.gardener.cloud/v1alpha1", ""] = ""
    kind: Literal["GVisorConfiguration", ""] = ""
    config_flags: dict[str, str] | None = None


def _given_flags(spec: ContainerRuntimeSpec) -> dict[str, str]:
    return parse(_Configuration, spec.provider_config or {}, at="spec.providerConfig").config_flags or {}


def _is_supported(name: str, value: str) -> bool:
    return name in _FLAGS and bool(re.fullmatch(_FLAGS[name], value))


def runsc_flags(spec: ContainerRuntimeSpec) -> dict[str, str]:
    flags = {name: value for name, value in _given_flags(spec).items() if _is_supported(name, value)}
    # Off is runsc's default, and a release that lacks one of these refuses even that.
    flags = {name: value for name, value in flags.items() if value != "false" or name == "net-raw"}
    if flags.get("debug") == "true":
        flags["debug-log"] = "/var/log/runsc/%ID%/gvisor-%COMMAND%.log"
    if "panic-signal" in flags:
        flags["panic-signal"] = str(int(flags["panic-signal"]))  # runsc reads a leading zero as octal.
    return flags


def ignored_flags(spec: ContainerRuntimeSpec) -> list[str]:
    """The unsupported flags. Upstream drops them too, so refusing one would fail a Shoot that has long had it."""
    return [f"{name}={value}"[:80] for name, value in _given_flags(spec).items() if not _is_supported(name, value)]


def binary_folder(spec: ContainerRuntimeSpec) -> str:
    if not re.fullmatch(r"(/[\w.+@-]+)+/?", spec.binary_path) or ".." in spec.binary_path.split("/"):
        raise BadInput(
            f"spec.binaryPath: {spec.binary_path!r} is not an absolute folder. Use /var/bin/containerruntimes."
        )
    return spec.binary_path.rstrip("/")


def runtime_class() -> Json:
    """Gardener puts the label on the nodes of each pool that lists the runtime."""
    scheduling = {"nodeSelector": {f"containerruntime.worker.gardener.cloud/{TYPE}": "true"}}
    return RUNTIME_CLASS.new(TYPE) | {"handler": HANDLER, "scheduling": scheduling}
