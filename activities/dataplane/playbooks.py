"""The playbook that a service stands for, and the report of what it did on each host."""

import re
from collections.abc import Iterable
from typing import Literal, Self

from slipway_operator.activities.dataplane.inventory import read_variables, to_yaml
from slipway_operator.activities.dataplane.models import SERVICE, AnsibleTask, ImportRole, Play, ServiceSpec
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig
from slipway_operator.core.text import count, last_lines

EDPM_VERSION = "v0.1.0"
"""The tag of the osp.edpm collection whose roles the built-in services name."""
CEPH_CLIENT = "ConfigureCephClient"
"""The step that follows a role's services when it mounts Ceph's files. No Service can have this name."""

# Each word is a role of the osp.edpm collection without its `edpm_` prefix, and the task file to use.
_BUILT_IN = {
    "configure-network": "growvols bootstrap/bootstrap kernel tuned kernel/kernelargs network_config",
    "validate-network": "nodes_validation",
    "install-os": "bootstrap/bootstrap kernel podman/install sshd/install chrony/install ovn/install "
    "logrotate_crond/install iscsid/install",
    "configure-os": "podman/configure container_manage/shutdown nftables/service-bootstrap sshd/configure "
    "chrony/config timezone/configure ovn/configure ssh_known_hosts logrotate_crond/configure iscsid/configure "
    "nftables/configure",
    "run-os": "sshd/run chrony/run chrony/online chrony/sync timezone/run ovn/run nftables/run logrotate_crond/run "
    "iscsid/run",
    **{
        f"{stage}-{role.replace('_', '-')}": f"{role}/{stage}"
        for role in ("frr", "ovn_bgp_agent")
        for stage in ("install", "configure", "run")
    },
}
_ONLY_WHEN = {"nftables/run": "deploy_edpm_openstack_run_firewall|default(true)|bool"}
_WITHOUT_BECOME = ("configure-network", "validate-network", CEPH_CLIENT)
LAST_TASK = "slipway: this host has finished"
"""Ends every playbook. Ansible's totals cannot tell a host that finished from one that another's failure stopped."""

_SHOWN_HOSTS = 12
# Annotations hold 256 KiB in all. The rest is for the hosts' failures.
_MOST_BYTES = 230_000
_BYTES_A_HOST = 50
_NO_HOSTS = "leaves us with no hosts to target"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

PlaybookState = Literal["running", "succeeded", "failed", "stopped", "no-hosts"]


def built_in_service(name: str, namespace: str) -> Json | None:
    if name not in _BUILT_IN:
        return None
    spec = ServiceSpec(label=f"dataplane-deployment-{name}", role=_play(name, _BUILT_IN[name]))
    return SERVICE.new(name, namespace) | {"spec": spec.wire()}


def ceph_client() -> ServiceSpec:
    return ServiceSpec(role=_play(CEPH_CLIENT, "ceph_client_files/main"))


def _play(name: str, words: str) -> Play:
    tasks = []
    for word in words.split():
        role, _, file = word.partition("/")
        imported = ImportRole(name=f"osp.edpm.edpm_{role}", tasks_from=file and f"{file}.yml")
        tag = "edpm_firewall" if role == "nftables" else f"edpm_{role}"
        tasks.append(AnsibleTask(name=f"edpm_{word}", import_role=imported, tags=[tag], when=_ONLY_WHEN.get(word, "")))
    return Play(name=name, hosts="all", become=name not in _WITHOUT_BECOME, tasks=tasks)


def playbook_of(name: str, spec: ServiceSpec) -> str:
    if spec.play.strip():
        return spec.play
    if not spec.role or not spec.role.tasks:
        raise BadInput(f"Service {name} has nothing to run. Give it spec.play or spec.role.tasks.")
    tasks = []
    for index, task in enumerate(spec.role.tasks):
        field = f"spec.role.tasks[{index}].vars of Service {name}"
        variables = {key: value for line in task.vars for key, value in read_variables(line, field).items()}
        tasks.append(task.wire() | ({"vars": variables} if task.vars else {}))
    return to_yaml([spec.role.model_dump() | {"tasks": tasks}])


class HostResult(Model):
    ok: int = 0
    changed: int = 0
    failure: str = ""
    finished: bool = False


class KeyRefusal(Model):
    cause: str
    command: str = ""
    """Accepts the host's new key."""

    def lines(self) -> list[str]:
        advice = [f"  If the host really has that key, run: {self.command}"] if self.command else []
        return [self.cause, *advice]


class PlaybookReport(Model):
    state: PlaybookState = "running"
    task: str = ""
    hosts: dict[str, HostResult] = {}
    error: str = ""
    """A failure that is no single host's, such as a missing role."""
    may_run_on: bool = False
    """Ansible was killed or lost within a task, so a command that it had started may not have ended."""
    refusals: list[KeyRefusal] = []

    def with_refusals(self, refusals: dict[str, KeyRefusal]) -> Self:
        return self.but(refusals=[refusals[host] for host in sorted(refusals)[:_SHOWN_HOSTS]])

    @property
    def cause(self) -> str:
        if self.refusals:
            return self.refusals[0].cause
        failed = {name: host.failure for name, host in sorted(self.hosts.items()) if host.failure}
        if not failed:
            return self.error
        name = next(iter(failed))
        others = f" (and {count(len(failed) - 1, 'other host')})" if len(failed) > 1 else ""
        return f"{name}: {failed[name]}{others}"

    def lines(self) -> list[str]:
        """A line for each host, failures first."""
        ordered = sorted(self.hosts.items(), key=lambda item: (not item[1].failure, item[0]))
        lines = [f"{name}: {self._describe(host)}" for name, host in ordered[:_SHOWN_HOSTS]]
        lines += [f"and {count(len(ordered) - len(lines), 'more host')}"] if ordered[_SHOWN_HOSTS:] else []
        lines += [line for refusal in self.refusals for line in refusal.lines()]
        return lines + (["A command may still run on these hosts, so they stay locked."] if self.may_run_on else [])

    def _describe(self, host: HostResult) -> str:
        unfinished = "" if host.finished or self.state in ("running", "succeeded") else ", not finished"
        return f"ok={host.ok} changed={host.changed}" + (f", {host.failure}" if host.failure else unfinished)


def check_reportable(addresses: dict[str, str]) -> None:
    """A playbook whose report outgrew its Lease could not renew it, and would be killed midway."""
    if sum(len(name) + len(address) + _BYTES_A_HOST for name, address in addresses.items()) > _MOST_BYTES:
        raise BadInput(f"a report on {len(addresses):,} hosts would not fit into the playbook's Lease. Split the role")


class Tally:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        self._secrets = sorted((line for line in lines if len(line) >= 4), key=len, reverse=True)
        self._hosts: dict[str, HostResult] = {}
        self._task = self._output = ""

    def add(self, event: Json) -> None:
        kind = event.get("event")
        data = event.get("event_data") or {}
        if kind in ("verbose", "error"):
            self._output = last_lines(f"{self._output}\n{self._clean(event.get('stdout', ''))}", 40, 6000)
        elif kind == "playbook_on_task_start" and data.get("task") != LAST_TASK:
            self._task = self._clean(data.get("task", ""))[:200]
        elif kind in ("runner_on_ok", "runner_on_failed", "runner_on_unreachable"):
            host = self._hosts.get(data["host"], HostResult())
            if data.get("task") == LAST_TASK:
                update: Json = {"finished": True, "failure": ""}
            elif kind == "runner_on_ok" or data.get("ignore_errors"):
                update = {"ok": host.ok + 1, "changed": host.changed + bool(dig(data, "res", "changed"))}
            else:
                update = {"failure": self._failure(data, unreachable=kind == "runner_on_unreachable")}
            self._hosts[data["host"]] = host.but(**update)

    def report(self, state: PlaybookState = "running") -> PlaybookReport:
        hosts = dict(self._hosts)
        # The report has to fit into an annotation, even when a thousand hosts fail.
        for name in sorted(name for name, host in hosts.items() if host.failure)[_SHOWN_HOSTS:]:
            hosts[name] = hosts[name].but(failure="failed")
        if state == "failed" and not hosts and _NO_HOSTS in " ".join(self._output.split()):
            state = "no-hosts"
        return PlaybookReport(
            state=state, task=self._task, hosts=hosts, error=self._error() if state == "failed" else ""
        )

    def _failure(self, data: Json, *, unreachable: bool) -> str:
        result = data.get("res") or {}
        item = next((each for each in result.get("results", []) if dig(each, "failed")), result)
        parts = [item.get("msg") or item.get("censored"), item.get("stderr") or item.get("module_stderr")]
        message = " ".join(last_lines(self._clean(str(part)), 4, 300) for part in parts if part)
        where = f'{"unreachable" if unreachable else "failed"} in task "{self._clean(data.get("task", ""))[:200]}"'
        return f"{where}: {' '.join(message.split()) or 'it gave no message'}"

    def _error(self) -> str:
        found = re.search(r"(?:\[ERROR\]:|ERROR!)(.*?)(?:\nOrigin:|\nThe error appears|\Z)", self._output, re.DOTALL)
        text = " ".join((found[1] if found else last_lines(self._output, 3)).split())
        if missing := re.search(r"(?i)role '([^']+)' was not found", text):
            collection = missing[1].rpartition(".")[0]
            what = f"the collection {collection}" if "." in collection else "it"
            what += f" at its tag {EDPM_VERSION}" if collection == "osp.edpm" else ""
            return f"the Ansible role {missing[1]} was not found. Install {what} where the Ansible workers run"
        return text[:600] or "Ansible failed and gave no message"

    def _clean(self, text: str) -> str:
        text = _COLOUR.sub("", text).replace("\r", "")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
