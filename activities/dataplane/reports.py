"""What a playbook did on each host, gathered from ansible-runner's events."""

import re
from collections.abc import Iterable
from typing import Literal

from slipway_operator.activities.dataplane.services import EDPM_VERSION
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig
from slipway_operator.core.text import count, last_lines

LAST_TASK = "slipway: this host has finished"
"""Ends every playbook. Ansible's totals cannot tell a host that finished from one that another's failure stopped."""

_SHOWN_HOSTS = 12
# Annotations hold 256 KiB in all. The rest is for the hosts' failures.
_MOST_BYTES, _BYTES_A_HOST = 230_000, 50
_NO_HOSTS = "leaves us with no hosts to target"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

State = Literal["running", "succeeded", "failed", "stopped", "no-hosts"]


class HostResult(Model):
    ok: int = 0
    changed: int = 0
    failure: str = ""
    finished: bool = False


class Report(Model):
    state: State = "running"
    task: str = ""
    hosts: dict[str, HostResult] = {}
    error: str = ""
    """A failure that is no single host's, such as a missing role."""
    may_run_on: bool = False
    """Ansible was killed or lost within a task, so a command that it had started may not have ended."""

    @property
    def cause(self) -> str:
        failed = {name: host.failure for name, host in sorted(self.hosts.items()) if host.failure}
        if not failed:
            return self.error
        name = next(iter(failed))
        return f"{name}: {failed[name]}" + (
            f" (and {count(len(failed) - 1, 'other host')})" if failed.keys() - {name} else ""
        )

    def lines(self) -> list[str]:
        """One for each host, failures first."""
        ordered = sorted(self.hosts.items(), key=lambda item: (not item[1].failure, item[0]))
        lines = [f"{name}: {self._describe(host)}" for name, host in ordered[:_SHOWN_HOSTS]]
        lines += [f"and {count(len(ordered) - len(lines), 'more host')}"] if ordered[_SHOWN_HOSTS:] else []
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
        kind, data = event.get("event"), event.get("event_data") or {}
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

    def report(self, state: State = "running") -> Report:
        hosts = dict(self._hosts)
        # The report has to fit into an annotation, even when a thousand hosts fail.
        for name in sorted(name for name, host in hosts.items() if host.failure)[_SHOWN_HOSTS:]:
            hosts[name] = hosts[name].but(failure="failed")
        if state == "failed" and not hosts and _NO_HOSTS in " ".join(self._output.split()):
            state = "no-hosts"
        return Report(state=state, task=self._task, hosts=hosts, error=self._error() if state == "failed" else "")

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
