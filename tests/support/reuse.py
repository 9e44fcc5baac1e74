"""One lab serves many tests. Between two, it is put back as it was, which is far quicker than starting another."""

import contextlib
import os
import re

import urllib3

from slipway_operator.core.kinds import SECRET
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.ports import free_port
from slipway_operator.lab.settings import NAMESPACE, Fleet
from slipway_operator.lab.snapshot import Snapshot
from slipway_operator.worker.signing.key import KEY_SECRET
from tests.support.waiting import wait_until

_BUSY = re.compile(r'^temporal_worker_task_slots_used\{.*ActivityWorker".*\} [1-9]', re.MULTILINE)


class ReusedLab(Lab):
    @classmethod
    def launch(cls, path, *, temporal):
        empty = Fleet(control_planes=0, workers=0)
        lab = cls.up(path, empty, worker=False, temporal=temporal, audit=True, detached=False)
        lab._snapshot = Snapshot(lab.home)
        lab._servers = lab.processes.running()
        lab._worker_settings = None
        return lab

    def start_worker(self, env=None, *, name="worker", wait=True):
        if name == "worker":
            self._worker_settings = _worker_settings(self.fleet, env)
            env = {"SLIPWAY_METRICS_ADDRESS": f"127.0.0.1:{free_port()}"} | dict(env or {})
            self._metrics = f"http://{env['SLIPWAY_METRICS_ADDRESS']}/metrics"
        return super().start_worker(env, name=name, wait=wait)

    def reset(self, fleet, *, worker, worker_env=None):
        keep = {*self._servers, "agents"}
        if worker and self._worker_settings == _worker_settings(fleet, worker_env):
            keep.add("worker")
        for name in set(self.processes.running()) - keep:
            self.processes.stop(name)
        for name in self._servers:  # Sorted, so etcd is first.
            if not self.processes.pid(name):
                self.start(name)
        self.call("clear")
        key = "worker" in keep and self.find("Secret", KEY_SECRET, NAMESPACE)
        # The resources go before their workflows, or the worker would start those again.
        self._snapshot.remove_additions()
        if self.home.settings.temporal:
            run_blocking(self._terminate_workflows())
        if self.processes.pid("worker"):
            # An activity hears of its workflow's end only at a heartbeat, and may create objects until then.
            wait_until(lambda: not _BUSY.search(urllib3.request("GET", self._metrics).data.decode()))
        self._snapshot.restore()
        if key:  # A second worker would make another, and the first would then migrate a test's workflows.
            self.apply(SECRET.new(KEY_SECRET, NAMESPACE) | {"data": key["data"], "immutable": True})
        self._resources.clear()  # The next test may install a kind at another version.
        for file in (self.home.audit, *map(self.home.log, ("worker", "agents", "machines"))):
            if file.exists():
                os.truncate(file, 0)
        self.populate(fleet)
        if worker and not self.processes.pid("worker"):
            self.start_worker(worker_env)

    async def _terminate_workflows(self):
        from temporalio.client import Client
        from temporalio.service import RPCError

        client, ended = await Client.connect(self.temporal_address), set()
        # The list lags: it may still have those that are done, and not yet have a child that has just started.
        while running := {(w.id, w.run_id) async for w in client.list_workflows("ExecutionStatus='Running'")} - ended:
            for workflow_id, _ in running:
                with contextlib.suppress(RPCError):
                    await client.get_workflow_handle(workflow_id).terminate(reason="the test is over")
            ended |= running


def _worker_settings(fleet, env):
    return fleet.proxy, fleet.watch_silence, dict(env or {})
