"""Starts a lab, and steers one that is running."""

import builtins
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any, Self

import urllib3

from slipway_operator.core.model import Json
from slipway_operator.lab import pki, records
from slipway_operator.lab.admin import Admin
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.install import install
from slipway_operator.lab.ports import free_port
from slipway_operator.lab.processes import FLAT_LAYOUT, SLIPWAY, Processes, environment, python_module
from slipway_operator.lab.records import Moment, Run, has_words
from slipway_operator.lab.servers import servers, write_audit_policy
from slipway_operator.lab.settings import NAMESPACE, Fleet, Home, Ports, Settings


@dataclass(frozen=True)
class Result:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


class Lab(Admin):
    """The lab in a directory. Its processes belong to the directory, not to this object."""

    def __init__(self, path: Path) -> None:
        super().__init__(Home(path.absolute()))
        self.processes = Processes(self.home)

    @classmethod
    def up(
        cls,
        path: Path,
        fleet: Fleet,
        *,
        worker: bool = True,
        temporal: bool = True,
        audit: bool = False,
        detached: bool = True,
    ) -> Self:
        """Returns when the lab is ready. Unless `detached`, it takes itself down when the calling process ends."""
        lab = cls(path)
        if lab.processes.running():
            raise LabError(f"A lab is already running in {path}. End it with: slipway lab down --dir {path}")
        if path.exists() and not lab.home.settings_file.exists() and (path.is_file() or any(path.iterdir())):
            raise LabError(f"{path} holds something other than a lab. Choose a new or empty directory.")
        settings = Settings(
            programs=install(),
            ports=Ports.free(),
            admin_token=token_hex(16),
            temporal=temporal,
            audit=audit,
            owner_pid=None if detached else os.getpid(),
        )
        try:
            lab._lay_out(settings)
            lab._start_servers()
            lab.populate(fleet)
            if worker and temporal:
                lab.start_worker()
        except BaseException:
            lab.down()
            raise
        return lab

    def down(self) -> None:
        """Ends every process. The logs and the ledger stay."""
        self.processes.stop_all()
        self.http.clear()

    def _lay_out(self, settings: Settings) -> None:
        home = self.home
        home.path.mkdir(parents=True, exist_ok=True)
        home.settings_file.touch(mode=0o600)
        home.settings_file.write_text(settings.model_dump_json(indent=2))
        shutil.rmtree(home.state, ignore_errors=True)
        home.state.mkdir(mode=0o700)
        for folder in ("bin", "kubeconfigs", "logs", "pids", "pki"):
            (home.state / folder).mkdir()
        for tool in ("kubectl", "temporal"):  # Not the whole folder: it also has a real kubelet and kubeadm.
            (home.state / "bin" / tool).symlink_to(settings.programs / tool)
        pki.write_keys(home)
        pki.write_kubeconfig(home, "admin", settings.admin_token)
        write_audit_policy(home)

    def _start_servers(self) -> None:
        self.start("etcd")
        background = ["machines", *(["temporal"] if self.home.settings.temporal else [])]
        for name in ("kube-apiserver", *background):
            self.start(name, wait=False)
        self._wait_ready("kube-apiserver")
        # The garbage collector looks for new kinds only twice a minute, so the CRDs come first.
        run_blocking(self._install_slipway())
        self.start("kube-controller-manager")
        self.start("kube-scheduler")
        for name in background:
            self._wait_ready(name)
        self.processes.wait_ready("kube-controller-manager", self._namespaces_are_furnished)

    async def _install_slipway(self) -> None:
        from slipway_operator.kube.client import Kube
        from slipway_operator.kube.credentials import from_environment
        from slipway_operator.worker.install import install_crds, manifests

        async with Kube(from_environment(str(self.home.kubeconfig())), silence=120) as kube:
            await install_crds(kube)
        for manifest in manifests():
            self.apply(manifest)
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/slipway-worker/token"
        token = self.request("POST", path, {"spec": {"expirationSeconds": 365 * 86400}})["status"]["token"]
        pki.write_kubeconfig(self.home, "worker", token)
        pki.write_kubeconfig(self.home, "worker-by-proxy", token, proxy=True)

    def _namespaces_are_furnished(self) -> bool:
        accounts = self.list("ServiceAccount", fields="metadata.name=default")
        authorities = self.list("ConfigMap", fields="metadata.name=kube-root-ca.crt")
        return len(accounts) == len(authorities) == len(self.list("Namespace"))

    def start(self, name: str, *, wait: bool = True) -> None:
        """Starts etcd, kube-apiserver, kube-controller-manager, kube-scheduler or temporal, on its old data."""
        server = servers(self.home)[name]
        self.processes.start(name, server.argv, server.env)
        if wait:
            self._wait_ready(name)

    def _wait_ready(self, name: str) -> None:
        if url := servers(self.home)[name].ready_url:
            self.processes.wait_ready(name, lambda: self.answers(url))

    def kill(self, name: str) -> None:
        """kill -9 of a server or a worker. Returns once it is gone."""
        if not self.processes.pid(name):
            raise LabError(f"{name} is not running. These are: {', '.join(self.processes.running())}")
        self.processes.stop(name)

    def wipe_temporal(self) -> None:
        """Restarts Temporal with an empty database."""
        self.processes.stop("temporal")
        for file in self.home.state.glob("temporal.db*"):
            file.unlink()
        self.start("temporal")

    def start_worker(self, env: Mapping[str, str] | None = None, *, name: str = "worker", wait: bool = True) -> str:
        """Runs `slipway worker` under its service account, and returns the address of its health endpoint."""
        kubeconfig = self.home.kubeconfig("worker-by-proxy" if self.fleet.proxy else "worker")
        own = {
            "KUBECONFIG": str(kubeconfig),
            "SLIPWAY_WATCH_SILENCE": f"{self.fleet.watch_silence:g}",
        }
        settings = self.env() | own | dict(env or {})
        self.processes.start(name, [*python_module("starter", settings), "worker"], settings)
        address = settings["SLIPWAY_HEALTH_ADDRESS"]
        if wait:
            self.processes.wait_ready(name, lambda: self.answers(f"http://{address}/readyz"))
        return address

    def env_of(self, checkout: Path) -> dict[str, str]:
        """For `start_worker`: the worker and its agents run another checkout's code, with this one's libraries."""
        if not (checkout / "starter/__main__.py").is_file():
            raise LabError(f"{checkout} is not a checkout of Slipway.")
        source = {"PYTHONPATH": str(checkout.absolute())} | ({FLAT_LAYOUT: "1"} if (checkout / "lab").is_dir() else {})
        return source | {"SLIPWAY_AGENT_IMAGE": self.call("build_image", source=source)}

    def kill_worker(self, name: str = "worker") -> None:
        self.kill(name)

    def stop_worker(self, name: str = "worker") -> int | None:
        """Sends SIGTERM, waits, and returns the exit code."""
        return self.processes.stop(name, signal.SIGTERM)

    def kill_agents(self, node: str | None = None) -> int:
        """kill -9 of the agents' processes, which then restart. Returns how many there were."""
        return int(self.call("kill_agents", node=node))

    @property
    def fleet(self) -> Fleet:
        return Fleet.model_validate_json(self.home.fleet_file.read_bytes())

    @property
    def kubeconfig(self) -> Path:
        return self.home.kubeconfig()

    @property
    def temporal_address(self) -> str:
        return f"127.0.0.1:{self.home.settings.ports.temporal}"

    @property
    def temporal_ui(self) -> str:
        return f"http://127.0.0.1:{self.home.settings.ports.temporal_ui}"

    def env(self) -> dict[str, str]:
        """What kubectl, temporal and slipway need to reach this lab as its administrator."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.home.state / "kubectl-cache"),
            "TEMPORAL_ADDRESS": self.temporal_address,
            "TEMPORAL_NAMESPACE": "default",
            "SLIPWAY_HEALTH_ADDRESS": f"127.0.0.1:{free_port()}",
            "SLIPWAY_RELEASE_URL": self.home.release_url,
            "PATH": os.pathsep.join([str(self.home.state / "bin"), os.environ.get("PATH", os.defpath)]),
        }

    def run(self, *argv: object, input: str = "", env: Mapping[str, str] | None = None, timeout: float = 300) -> Result:
        done = subprocess.run(
            [str(word) for word in argv],
            env=environment(self.env() | dict(env or {})),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def slipway(self, *args: object, **options: Any) -> Result:
        """Takes the options of `run`."""
        return self.run(*SLIPWAY, *args, **options)

    def kubectl(self, *args: object, check: bool = True, **options: Any) -> Result:
        result = self.run("kubectl", *args, **options)
        if check and result.exit_code:
            raise LabError(f"kubectl {' '.join(map(str, args))} exited {result.exit_code}:\n{result.output}")
        return result

    def require_running(self) -> None:
        if self.processes.pid("machines"):
            return
        if self.processes.running():
            raise LabError(
                f"The lab's machines process has ended. Run `slipway lab down --dir {self.home.path}` and start again. "
                f"Its log ends:\n{self.logs('machines', last=30)}"
            )
        raise LabError(f"No lab is running in {self.home.path}. Start one: slipway lab up --dir {self.home.path}")

    def call(self, action: str, /, **arguments: object) -> Any:
        """Runs an action that a simulator has registered in the machines process."""
        url = f"{self.home.machines_url}/actions/{action}"
        self.require_running()
        try:
            reply = self.http.request("POST", url, json=arguments, timeout=900)
        except urllib3.exceptions.HTTPError as error:
            raise LabError(f"The machines process did not answer; see {self.home.log('machines')}") from error
        if reply.status != 200:
            raise LabError(reply.data.decode() if reply.status == 400 else self.logs("machines", last=20))
        return reply.json()

    def populate(self, fleet: Fleet) -> None:
        """Adds the machines and their Nodes to a lab that has none."""
        self.home.fleet_file.write_text(fleet.model_dump_json())
        self.call("populate", fleet=fleet.model_dump())

    def add_node(self, name: str, *, control_plane: bool = False, version: str | None = None) -> None:
        """Joins a fresh machine, which replaces any that has the name."""
        self.call("add_node", name=name, control_plane=control_plane, version=version)

    def set_version(self, node: str, *, kubelet: str | None = None, control_plane: str | None = None) -> None:
        """Arranges a half-upgraded cluster. Nothing enters the ledger."""
        self.call("set_version", node=node, kubelet=kubelet, control_plane=control_plane)

    def preinstall(self, version: str, *names: str, node: str | None = None) -> None:
        """Puts kubeadm, kubelet and kubectl, or those named, in /usr/bin as a package manager would."""
        self.call("preinstall", version=version, names=names, node=node)

    def root(self, node: str) -> Path:
        return Path(self.call("root", node=node))

    def execute(self, node: str, *argv: str) -> Result:
        """Runs a simulated program, as an agent would."""
        done = self.call("execute", node=node, argv=argv)
        return Result(done["exit_code"], done["output"], "")

    def fault(self, kind: str, node: str | None = None, step: str = "", **details: object) -> None:
        """See `lab.faults.Fault` for the details, and docs/contributing/lab.md for the kinds."""
        self.call("inject", fault={"kind": kind, "node": node, "step": step, **details})

    def faults(self) -> builtins.list[Json]:
        """Those not yet cleared, each with how often it has `struck`."""
        return list(self.call("faults"))

    def clear_faults(self, kind: str | None = None, node: str | None = None) -> None:
        """Also lets go of whatever they hold: a hung command runs on, and an outage ends."""
        self.call("clear_faults", kind=kind, node=node)

    def ledger(self, step: str = "", *, node: str | None = None, probes: bool = False) -> builtins.list[Run]:
        """The runs whose argv has the words of `step`, in the order that they started."""
        return [
            run
            for run in records.read_ledger(self.home.ledger)
            if node in (None, run.node) and (probes or not run.probe) and has_words(run.argv, step)
        ]

    def timeline(self, *events: str, node: str | None = None) -> builtins.list[Moment]:
        """docs/contributing/lab.md lists the events."""
        moments = records.read_timeline(self.home.timeline)
        return [each for each in moments if node in (None, each.node) and (not events or each.event in events)]

    def audit(self) -> builtins.list[Json]:
        """The API server's record of each request by a worker or an agent."""
        return records.read_lines(self.home.audit)

    def logs(self, name: str = "worker", *, last: int = 0) -> str:
        """Of a worker, a server, `machines` or `agents`."""
        return self.processes.log(name, last=last)
