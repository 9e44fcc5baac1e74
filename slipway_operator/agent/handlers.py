"""From an action's name to the code that performs it."""

import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from slipway_operator.activities.gardener.actions import InstallGVisor
from slipway_operator.activities.kubeadm import actions as kubeadm
from slipway_operator.activities.reconfigure.actions import ApplyConfiguration, CheckConfiguration
from slipway_operator.activities.reconfigure.edits import AdoptEdits, FindEdits
from slipway_operator.activities.rollout.visit.actions import CheckReboot, Reboot
from slipway_operator.agent import journal
from slipway_operator.agent.host import Host, log
from slipway_operator.agent.journal import DamagedJournal
from slipway_operator.agent.work import ActionFailed, Tell, Work
from slipway_operator.core import packages
from slipway_operator.core.errors import BadInput
from slipway_operator.core.etcd import CheckEtcd
from slipway_operator.core.model import Json, parse
from slipway_operator.core.node_task import UNKNOWN_ACTION, Action, NodeTaskSpec, NodeTaskStatus, RunCommand
from slipway_operator.core.text import last_lines

Handler = Callable[[Any, Work], Awaitable[Json | None]]

_HANDLERS: dict[type[Action], str] = {
    RunCommand: "commands.run_command",
    CheckReboot: "reboot.check_reboot",
    Reboot: "reboot.reboot",
    InstallGVisor: "gvisor.install",
    packages.CheckPackages: "fetch_packages.check_packages",
    packages.FetchPackages: "fetch_packages.fetch_packages",
    packages.InstallPackages: "install_packages.install_packages",
    packages.RestoreRuntime: "install_packages.restore_runtime",
    CheckEtcd: "etcd.check_etcd",
    CheckConfiguration: "reconfigure.check_configuration",
    ApplyConfiguration: "reconfigure.apply_configuration",
    kubeadm.UpgradeEtcd: "etcd.upgrade_etcd",
    kubeadm.SwitchControlPlane: "control_plane.switch_control_plane",
    kubeadm.RestoreKubeadm: "kubeadm.restore_kubeadm",
    kubeadm.Preflight: "preflight.preflight",
    kubeadm.BackUp: "backup.back_up",
    kubeadm.InstallKubeadm: "kubeadm.install_kubeadm",
    kubeadm.KubeadmUpgrade: "kubeadm.kubeadm_upgrade",
    kubeadm.CheckKubeadm: "kubeadm.check_kubeadm",
    kubeadm.UpgradeKubelet: "kubelet.upgrade_kubelet",
    kubeadm.FindKeptKubelet: "kubelet.find_kept_kubelet",
    kubeadm.RestoreKubelet: "kubelet.restore_kubelet",
    kubeadm.RenewCertificate: "certificates.renew_certificates",
    kubeadm.ReadCertificates: "certificates.read_certificates",
    kubeadm.Rehearse: "commands.rehearse",
    FindEdits: "adoption.find_edits",
    AdoptEdits: "adoption.adopt_edits",
}
"""Each is a module in `actions` and a function in it. An agent compiles only the modules that its tasks need."""
ACTIONS = {action.name: action for action in _HANDLERS}


def handler_of(action: type[Action]) -> Handler:
    module, function = _HANDLERS[action].split(".")
    handler: Handler = getattr(import_module(f"slipway_operator.agent.actions.{module}"), function)
    return handler


async def perform(host: Host, spec: NodeTaskSpec, tell: Tell = lambda _: None) -> NodeTaskStatus:
    """Whatever goes wrong becomes a failed status: the worker is waiting for one."""
    work = Work(host, spec.step, spec.attempt, tell)
    title = spec.action
    with suppress(KeyError, BadInput, NotImplementedError):
        title = parse(ACTIONS[spec.action], spec.arguments).describe()
    journal.note(host, work.owner_uid, spec.step, title, "Running")
    status = await _attempt(work, spec)
    journal.note(host, work.owner_uid, spec.step, title, status.phase, status.message)
    return status


async def _attempt(work: Work, spec: NodeTaskSpec) -> NodeTaskStatus:
    try:
        if spec.action not in ACTIONS:
            raise BadInput(f"{UNKNOWN_ACTION} {spec.action}; run the worker's version of its image")
        action = ACTIONS[spec.action]
        result = await handler_of(action)(parse(action, spec.arguments, at="arguments", exact=True), work)
    except ActionFailed as error:
        output = last_lines(error.output)
        return NodeTaskStatus(phase="Failed", message=str(error), exit_code=error.exit_code, output=output)
    except (BadInput, DamagedJournal, OSError) as error:
        return NodeTaskStatus(phase="Failed", message=str(error))
    except Exception as error:
        log("error", "action crashed", action=spec.action, exception=traceback.format_exc())
        return NodeTaskStatus(phase="Failed", message=f"the agent hit an unexpected error: {error!r}")
    return NodeTaskStatus(phase="Succeeded", output=last_lines(work.output), result=result or {})
