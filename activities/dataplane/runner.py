"""The process of one playbook. It takes the playbook's Lease, runs Ansible, and reports there until that has ended."""

import asyncio
import base64
import fcntl
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import ansible_runner
import yaml

from slipway_operator.activities.dataplane import leases, ssh
from slipway_operator.activities.dataplane.host_keys import HostKeys
from slipway_operator.activities.dataplane.inventory import NETWORK_TEMPLATE, TEMPLATE_VARIABLE
from slipway_operator.activities.dataplane.launch import Assignment, PlaybookJob
from slipway_operator.activities.dataplane.models import PLANE
from slipway_operator.activities.dataplane.playbooks import LAST_TASK, PlaybookReport, Tally
from slipway_operator.activities.dataplane.steps import is_called_off
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.status import fingerprint
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import Credentials
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, Waits

_PREFIX = "slipway-ansible-"
_INHERITED = ("ANSIBLE_", "LC_", "LANG", "PATH", "HOME", "USER", "LOGNAME", "TZ", "SSL_CERT_")
_PLAYS = [
    {"import_playbook": "service.yaml"},
    {
        "hosts": "all",
        "gather_facts": False,
        "tasks": [{"name": LAST_TASK, "ansible.builtin.debug": {"msg": "done"}, "tags": ["always"]}],
    },
]
_CHECKING = "ANSIBLE_HOST_KEY_CHECKING"
_RENEW_SECONDS = 1
_STOP_GRACE_SECONDS = 300
_LAST_REPORT_SECONDS = 3600


class AnsibleRun:
    """`play` blocks. Another thread may watch the tally, and end the run."""

    def __init__(self, job: PlaybookJob, judge: ssh.Judge) -> None:
        self._job = job
        self._judge = judge
        self._stopping = threading.Event()
        self._killed = threading.Event()
        self._stop_file: Path | None = None
        self._template_is_a_path = False
        self.tally = Tally(job.secrets)

    def stop_after_task(self) -> None:
        """Before `play` has made its folder this stops nothing, so the caller repeats it."""
        self._stopping.set()
        if self._stop_file:
            with suppress(FileNotFoundError):
                self._stop_file.touch()

    def kill(self) -> None:
        self._killed.set()

    def play(self) -> PlaybookReport:
        try:
            with _private_folder() as folder, ExitStack() as cleanup:
                self._stop_file = folder / "stop"
                keys = {name: ssh.in_memory(key, cleanup) for name, key in self._job.keys.items()}
                self._lay_out(folder, keys)
                strict = any(map(_is_on, (self._job.env.get(_CHECKING), os.environ.get(_CHECKING))))
                ssh.check_host_keys(folder / "bin", self._judge, cleanup, strict=strict)
                cleanup.callback(ssh.close_connections, folder / "ssh")
                status = self._run(folder)
        except Exception as error:
            return PlaybookReport(
                state="failed", error=f"Ansible could not be run: {type(error).__name__}: {error}"[:500]
            )
        if status == "successful":
            return self.tally.report("succeeded")
        report = self.tally.report("stopped" if self._stopping.is_set() else "failed")
        if status == "canceled":
            cause = "" if self._stopping.is_set() else "the playbook was killed, because it could not renew its Lease"
            return report.but(error=cause, may_run_on=True)
        return report

    def _lay_out(self, folder: Path, keys: dict[str, str]) -> None:
        job = self._job
        inventory = yaml.safe_load(job.inventory)
        files = {f"mounts/{path}": base64.b64decode(content) for path, content in job.files.items()}
        (group,) = inventory.values()
        shared = group.setdefault("vars", {})
        shared["slipway_mounts"] = str(folder / "mounts")
        if any(Path(path).is_relative_to(job.ceph_path) for path in job.files if job.ceph_path):
            shared.setdefault("edpm_ceph_client_files_source", str(folder / "mounts" / job.ceph_path))
        for name, host in job.hosts.items():
            variables = group["hosts"][name]
            variables["ansible_ssh_private_key_file"] = keys[host.secret]
            template = (shared | variables).get(TEMPLATE_VARIABLE)
            self._template_is_a_path |= isinstance(template, str) and len(template.split()) == 1
            if template == NETWORK_TEMPLATE:
                variables[TEMPLATE_VARIABLE] = str(folder / "network" / name)
                files[f"network/{name}"] = host.network_template.encode()
        files["inventory/hosts.yaml"] = yaml.safe_dump(inventory).encode()
        files["project/service.yaml"] = job.playbook.encode()
        files["project/main.yaml"] = yaml.safe_dump(_PLAYS).encode()
        files["project/callback_plugins/slipway_stop.py"] = Path(__file__).with_name("stop_plugin.py").read_bytes()
        # With `suppress_env_files`, ansible-runner drops settings that are passed as an argument.
        files["env/settings"] = yaml.safe_dump({"pexpect_timeout": 0.5, "suppress_output_file": True}).encode()
        files["limit"] = "\n".join(job.limit).encode()
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)

    def _run(self, folder: Path) -> str:
        job = self._job

        def handle(event: Json) -> bool:
            self.tally.add(event)
            return False  # Keeps it off the disk.

        own = job.env | {
            # Nobody could answer the debugger's prompt.
            "ANSIBLE_ENABLE_TASK_DEBUGGER": "False",
            # A connection that another run left open was made with that run's key.
            "ANSIBLE_SSH_CONTROL_PATH_DIR": str(folder / "ssh"),
            # A library's warning would otherwise lead the message of every failure.
            "PYTHONWARNINGS": "ignore",
            "ANSIBLE_LOCAL_TEMP": str(folder / "tmp"),
            "SLIPWAY_RUNNER_PID": str(os.getpid()),
            "SLIPWAY_STOP_FILE": str(self._stop_file),
            "SLIPWAY_TEMPLATE_IS_A_PATH": "true" if self._template_is_a_path else "",
        }
        runner = ansible_runner.interface.init_runner(
            private_data_dir=str(folder),
            playbook="main.yaml",
            tags=job.tags,
            skip_tags=job.skip_tags,
            limit=f"@{folder / 'limit'}" if job.limit else None,
            envvars=own,
            suppress_env_files=True,
            quiet=True,
            event_handler=handle,
            cancel_callback=self._killed.is_set,
        )
        # ansible-runner starts from this process's environment, which holds the worker's credentials.
        env = runner.config.env
        for name in os.environ.keys() - own.keys():
            if not name.startswith(_INHERITED):
                del env[name]
        # ansible-runner switches the check off unasked, and so does the `env` of one of upstream's samples.
        del env[_CHECKING]
        if choice := "True" if _is_on(job.env.get(_CHECKING)) else os.environ.get(_CHECKING):
            env[_CHECKING] = choice
        env["PATH"] = os.pathsep.join(
            [str(folder / "bin"), str(Path(sys.executable).parent), env.get("PATH", os.defpath)]
        )
        return str(runner.run()[0])


def _is_on(value: str | None) -> bool:
    """As Ansible reads a switch."""
    return (value or "").strip().lower() in ("y", "yes", "on", "1", "true", "t")


@contextmanager
def _private_folder() -> Iterator[Path]:
    """In memory where possible, since extra mounts and ansible-runner's record of the environment may hold secrets."""
    parent = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    for abandoned in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - abandoned.stat().st_mtime > 60:
                with _locked(abandoned):
                    shutil.rmtree(abandoned)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        _locked(Path(name)),
    ):
        yield Path(name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class Runner:
    def __init__(self, kube: Kube, assignment: Assignment) -> None:
        self._kube = kube
        self._lease = assignment.lease
        self._playbook = assignment.playbook
        addresses = {name: host.address for name, host in assignment.job.hosts.items()}
        self._keys = HostKeys(kube, self._playbook.owner.namespace, addresses)
        self._loop = asyncio.get_running_loop()
        self._ansible = AnsibleRun(assignment.job, self._judge)
        self._identity = f"pid {os.getpid()} on {socket.gethostname()}"
        self._renewed = time.monotonic()

    async def run(self) -> None:
        while not (lease := await self._renew(PlaybookReport())) and self._silence < leases.GIVE_UP_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(1)
        if not lease:
            return
        playing = asyncio.create_task(asyncio.to_thread(self._ansible.play))
        watching = asyncio.create_task(self._stop_when_called_off())
        try:
            await self._supervise(playing)
        finally:
            watching.cancel()
            self._ansible.kill()
        report = (await playing).with_refusals(self._keys.refusals)
        while not await self._renew(report) and self._silence < _LAST_REPORT_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(_RENEW_SECONDS)

    def _judge(self, host: str, shown: str) -> str | None:
        return asyncio.run_coroutine_threadsafe(self._keys.judge(host, shown), self._loop).result()

    async def _stop_when_called_off(self) -> None:
        """This process watches the resource itself, so that a cancel or a deletion needs no worker."""
        owner = self._playbook.owner
        itself = Subject(owner.kind, owner.namespace, fields=f"metadata.name={owner.name}", mark=fingerprint)
        planes = Subject(PLANE, owner.namespace, mark=fingerprint)

        async def has_asked() -> bool:
            if called_off := await is_called_off(self._kube, self._playbook):
                await leases.ask_to_stop(self._kube, self._lease)
            return called_off

        with closing(Waits(self._kube)) as waits:
            while True:
                with suppress(KubeError, BadInput):
                    await waits.until(has_asked, itself, planes, deadline=None)
                    return
                await asyncio.sleep(_RENEW_SECONDS)

    async def _supervise(self, playing: asyncio.Task[PlaybookReport]) -> None:
        """Returns when Ansible has ended, or has to be killed."""
        stop_by = float("inf")
        while self._silence < leases.GIVE_UP_SECONDS and time.monotonic() < stop_by:
            if (await asyncio.wait([playing], timeout=_RENEW_SECONDS))[0]:
                return
            if leases.STOP in annotations_of(await self._renew(self._ansible.tally.report()) or {}):
                self._ansible.stop_after_task()
                stop_by = min(stop_by, time.monotonic() + _STOP_GRACE_SECONDS)

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._renewed

    async def _renew(self, report: PlaybookReport) -> Json | None:
        """Returns the Lease, or None on failure. Once it is gone or another process has it, the runner gives up."""

        def change(lease: Json) -> Json:
            holder = leases.holder_of(lease)
            renewal = leases.renewal(self._identity, report)
            renewal["metadata"] |= {} if holder else {"finalizers": [leases.FINALIZER]}
            return renewal if holder in ("", self._identity) else {}

        began = time.monotonic()
        with suppress(KubeError, BadInput, TimeoutError):
            async with asyncio.timeout(20):
                lease = await self._kube.edit(self._lease, change)
            is_ours = lease is not None and leases.holder_of(lease) == self._identity
            self._renewed = began if is_ours else float("-inf")
            return lease if is_ours else None
        return None


async def main(assignment: Assignment) -> None:
    async with Kube(Credentials(assignment.credentials)) as kube:
        await Runner(kube, assignment).run()


if __name__ == "__main__":
    try:
        received = Assignment.model_validate_json(sys.stdin.buffer.read())
    except ValueError:
        # The error's own text would quote the keys.
        sys.exit("The worker ended before it had handed over the playbook.")
    asyncio.run(main(received))
