"""The Lease that says who serves a cluster. Every worker writes a claim on it for each of its APIs.

A standing worker's claim is never renewed, since its replicas share it and must outlast an API server that is down.
A newcomer overwrites it, and a worker that is alive writes it back. That is `Pairing`.

A command that is its own worker may be on a laptop that goes to sleep, so it also holds the Lease and renews it. It
writes to the cluster only while its last renewal is recent, and whoever takes over waits for longer than that. It gives
way to any standing worker's claim. That is `Hold`.
"""

import asyncio
import fcntl
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import structlog
from pydantic import AwareDatetime, ValidationError
from temporalio.client import Client
from temporalio.service import RPCError

from slipway_operator.activities.api import Conflict
from slipway_operator.activities.context import Cluster
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import LEASE, NAMESPACE, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, annotations_of, dig
from slipway_operator.core.rbac import EDIT, Grant
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import Credentials
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject
from slipway_operator.worker.settings import Settings, writing_to
from slipway_operator.worker.task_queue import (
    Identity,
    cluster_id,
    foreign_pollers,
    namespace_id_of,
    polled_by,
    shared_queue,
    this_process,
)

log = structlog.get_logger()

CLAIMS = Ref(kind=LEASE, name="slipway-workers", namespace="kube-system")
PAIRING_GRANTS = (
    Grant(NAMESPACE, ("get",), names=("kube-system",)),
    Grant(LEASE, (*EDIT, "create"), names=(CLAIMS.name,)),
)
CLAIM_PREFIX = "claim.slipway.dev/"
BUILT_IN = "built-in"
"""The namespace id in the claim of a command that is its own worker. Such a claim is never defended."""

_TIME_TO_OBJECT = timedelta(seconds=10)
_BETWEEN_LOOKS = 15
_BETWEEN_RENEWALS = 2
_GOOD_FOR = 25
_LAPSES_AFTER = 30
_SEAL = "slipway.dev/database"


class Displaced(Exception):
    """Another command has the cluster."""


class Superseded(Exception):
    """A standing worker has the cluster."""


class Uninstalled(BadInput):
    def __init__(self) -> None:
        super().__init__(
            "Slipway has been uninstalled from this cluster, or its Lease deleted, since this command began. "
            "It installs and changes nothing more.\n`slipway list` shows any work that is left."
        )


class Claim(Model):
    namespace_id: str
    """Tells Temporals apart where addresses cannot: one has many, and every laptop has localhost:7233."""
    task_queue: str
    namespace: str
    address: str
    worker: str
    since: AwareDatetime
    agent_image: str = ""
    """What its agents run on, for a plan to show."""

    def conflict(self, api: str) -> Conflict:
        return Conflict(
            f"This cluster's {api} API belongs to another Temporal or task queue: the worker {self.worker} claimed it "
            f"for the task queue {self.task_queue} in namespace {self.namespace} at {self.address}",
            "use that TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and --task-queue, "
            "or, to move, stop all of its workers and then start the new one",
        )


def all_claims(lease: Json) -> dict[str, Claim]:
    keys = [key for key in annotations_of(lease) if key.startswith(CLAIM_PREFIX)]
    return _claims(lease, [key.removeprefix(CLAIM_PREFIX) for key in keys])


def _claims(lease: Json, apis: Sequence[str]) -> dict[str, Claim]:
    found = {}
    for api in apis:
        with suppress(ValidationError):
            found[api] = Claim.model_validate_json(annotations_of(lease).get(CLAIM_PREFIX + api, ""))
    return found


def standing_claims(lease: Json) -> list[Claim]:
    return [claim for claim in all_claims(lease).values() if claim.namespace_id != BUILT_IN]


def vacated(queue_suffix: str, lease: Json) -> Json:
    """The patch that leaves to commands what was claimed for a task queue whose name ends so.

    The new claims are older than any worker, so one that still runs gives way. No command's database is current.
    """
    places = {"namespace_id": BUILT_IN, "task_queue": "slipway", "address": "the built-in Temporal"}
    claims = {
        CLAIM_PREFIX + api: claim.but(**places, since=datetime.fromtimestamp(0, UTC)).model_dump_json()
        for api, claim in all_claims(lease).items()
        if claim.task_queue.endswith(queue_suffix)
    }
    return annotate({**claims, _SEAL: None}) if claims else {}


def holder_of(lease: Json) -> str:
    """The process id and machine of the command that holds the Lease, if one does."""
    return str(dig(lease, "spec", "holderIdentity", default="")).partition(" ")[0]


def is_held(lease: Json) -> bool:
    """By this machine's clock, so it is for telling people and decides nothing."""
    if not holder_of(lease):
        return False
    return (datetime.now(UTC) - datetime.fromisoformat(lease["spec"]["renewTime"])).total_seconds() < _LAPSES_AFTER


def _refusal(conflict: Conflict) -> BadInput:
    return BadInput(f"{conflict.detail}.\nTo go on, {conflict.fix}.")


async def conflicts(kube: Kube, temporal: Client, settings: Settings, apis: Sequence[str]) -> list[Conflict]:
    """What `doctor` reports. It writes nothing, so it cannot tell whether a claim's holder is alive."""
    ours = await namespace_id_of(temporal), settings.task_queue
    claims = _claims(await kube.read(CLAIMS) or {}, apis)
    found = [claim.conflict(api) for api, claim in claims.items() if (claim.namespace_id, claim.task_queue) != ours]
    shared = await shared_queue(temporal, settings.task_queue, await cluster_id(kube))
    return [*found[:1], *([shared] if shared else [])]


class Pairing:
    """A standing worker's claim to its cluster and its task queue. One that starts no workflows claims no API."""

    def __init__(self, home: Cluster, temporal: Client, settings: Settings, me: Identity, apis: Sequence[str]) -> None:
        self._home = home
        self._temporal = temporal
        self._settings = settings
        self._me = me
        self._apis = apis
        self._namespace_ids: list[str] = []
        """The last is the current one. Temporal has a new one when it has lost its database."""
        self._claimed = False
        self._trouble = ""

    async def establish(self) -> None:
        """Raises BadInput if either is taken."""
        try:
            await self._look_up_namespace()
        except RPCError as error:
            raise BadInput(f"Cannot use the Temporal namespace {self._temporal.namespace}: {error.message}") from None
        try:
            if shared := await shared_queue(self._temporal, self._settings.task_queue, self._me.cluster):
                raise _refusal(shared)
        except RPCError as error:
            self._warn(error.message)
        if self._apis:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIME_TO_OBJECT.total_seconds()):
                    if await self._try_to_claim():
                        log.info("waiting to see whether the cluster's last worker is still running")
                        await self._defend_claims()
            await self._outwait_command()

    async def _outwait_command(self) -> None:
        """A command that is its own worker holds the Lease. It lets go when it sees our claim, or its hold lapses."""

        async def released() -> bool:
            return not holder_of(await self._home.kube.read(CLAIMS) or {})

        with suppress(KubeError):
            lease = await self._home.kube.read(CLAIMS) or {}
            if holder_of(lease):
                lapse = datetime.now(UTC) + timedelta(seconds=dig(lease, "spec", "leaseDurationSeconds", default=0))
                if not await self._home.waits.until(released, deadline=lapse, poll=1):
                    await self._home.kube.edit(CLAIMS, lambda _: {"spec": {"holderIdentity": None}})

    async def hold(self) -> None:
        """Ends only with BadInput, when a rival turns out to have been there first."""
        duties = [asyncio.create_task(duty) for duty in (self._defend_claims(), self._watch_temporal())]
        try:
            await asyncio.gather(*duties)
        finally:
            for duty in duties:
                duty.cancel()

    async def _defend_claims(self) -> None:
        async def look() -> None:
            await self._claim()

        fields = f"metadata.name={CLAIMS.name}"
        subject = Subject(LEASE, CLAIMS.namespace, fields=fields, mark=annotations_of)
        while self._apis:
            try:
                await self._home.waits.until(look, subject, deadline=None)
            except KubeError as error:
                self._warn(str(error))
                await asyncio.sleep(1)

    async def _watch_temporal(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_LOOKS)
            with suppress(RPCError):
                if await self._look_up_namespace() and self._apis:
                    await self._try_to_claim()
                rivals = await foreign_pollers(self._temporal, self._settings.task_queue, self._me.cluster)
                if senior := [rival for rival in rivals if rival.since <= self._me.since]:
                    raise _refusal(polled_by(senior, self._settings.task_queue))

    async def _try_to_claim(self) -> bool:
        try:
            return await self._claim()
        except KubeError as error:
            self._warn(str(error))
            return False

    async def _claim(self) -> bool:
        """Whether it overwrote a rival's claim. One that appears after our own was written is from a live worker."""
        kube = self._home.kube
        lease = await kube.read(CLAIMS)
        if not lease and self._claimed:
            return False  # Someone deleted it. The next worker to start makes another, which wakes this one.
        lease = lease or await kube.apply(LEASE, LEASE.new(CLAIMS.name, CLAIMS.namespace))
        if self._rivals(lease):
            with suppress(RPCError):
                await self._look_up_namespace()
        rivals: dict[str, Claim] = {}

        def overwrite(current: Json) -> Json:
            nonlocal rivals
            rivals = self._rivals(current)
            ours = self._own_claim()
            claims = _claims(current, self._apis)
            for api, rival in rivals.items():
                if self._claimed and (rival.since, rival.worker) < (ours.since, ours.worker):
                    raise _refusal(rival.conflict(api))
            held = {api for api, claim in claims.items() if claim.namespace_id == ours.namespace_id} - rivals.keys()
            if not self._claimed:  # Only at the start, or an old and a new replica would take turns without end.
                held = {api for api in held if claims[api].agent_image == ours.agent_image}
            return annotate({CLAIM_PREFIX + api: ours.model_dump_json() for api in self._apis if api not in held})

        await kube.edit(CLAIMS, overwrite, known=lease)
        if rivals and self._claimed:
            log.warning("turned away a worker of another Temporal", rival=next(iter(rivals.values())).wire())
        self._claimed = True
        self._trouble = ""
        return bool(rivals)

    def _rivals(self, lease: Json) -> dict[str, Claim]:
        return {
            api: claim
            for api, claim in _claims(lease, self._apis).items()
            if claim.namespace_id not in self._namespace_ids or claim.task_queue != self._settings.task_queue
        }

    def _own_claim(self) -> Claim:
        return Claim(
            namespace_id=self._namespace_ids[-1],
            task_queue=self._settings.task_queue,
            namespace=self._temporal.namespace,
            address=self._temporal.service_client.config.target_host,
            worker=self._me.worker,
            since=datetime.fromisoformat(self._me.since),
            agent_image=self._settings.agent_image or self._settings.python_image,
        )

    async def _look_up_namespace(self) -> bool:
        """Whether its id is new."""
        found = await namespace_id_of(self._temporal)
        is_new = self._namespace_ids[-1:] != [found]
        self._namespace_ids += [found] if is_new else []
        return is_new

    def _warn(self, cause: str) -> None:
        if cause != self._trouble:
            log.warning("cannot check that this cluster and task queue have no other partner", cause=cause)
        self._trouble = cause


class Hold:
    """A command's hold on the Lease and on the cluster's state folder."""

    def __init__(self, kube: Kube, folder: Path, *, insists: bool) -> None:
        """`insists` takes over the claims of standing workers that are gone."""
        self._kube = kube
        self._folder = folder
        self._insists = insists
        self.worker = this_process()
        self._identity = f"{self.worker} {secrets.token_hex(4)}"
        self._lapsed: Json = {}
        self._lease_uid = ""
        """Of the first Lease that it saw. If that goes, Slipway has been uninstalled since the command began."""
        self._renewed = (0.0, 0.0)
        self._lost = False
        self._overwrote: list[Claim] = []
        self.seal = ""
        """What the last holder said of its database when it stopped, or nothing if it never said."""
        with writing_to(folder):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            self.lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)

    def close(self) -> None:
        os.close(self.lock)

    async def rival(self, tell: Callable[[str], None]) -> str:
        """The command that serves the cluster now, if any. It writes nothing to the cluster."""
        await self._spec()
        if not await self._lock():
            return self._read_lock()[0] or f"unknown, which has locked {self._folder}"
        self._sign_lock(self._read_lock()[1])
        first = await self._spec()
        began = time.monotonic()
        for look in count():
            if not first.get("holderIdentity") or first == self._lapsed or self._died_here(first):
                break
            if look == 10:
                tell(f"Process {holder_of({'spec': first})} has fallen silent. Waiting for its hold to lapse.")
            await asyncio.sleep(0.5)
            if (spec := await self._spec()) != first:
                if spec.get("holderIdentity"):
                    fcntl.flock(self.lock, fcntl.LOCK_UN)
                    return holder_of({"spec": spec})
                first = spec
            elif time.monotonic() - began > first.get("leaseDurationSeconds", 0):
                break
        self._lapsed = first
        return ""

    @asynccontextmanager
    async def held(self, apis: Sequence[str]) -> AsyncIterator[None]:
        """Call `rival` first. At the end, `seal` is left on the Lease for the next holder."""
        lease = await self._take(apis)
        try:
            async with asyncio.TaskGroup() as group:
                renewing = group.create_task(self._renew(lease))
                if self._overwrote:
                    await asyncio.sleep(5 * _BETWEEN_RENEWALS)  # A worker that is alive writes its claim back.
                yield
                renewing.cancel()
        finally:
            self._lost = True
            with suppress(KubeError, TimeoutError):
                async with asyncio.timeout(3):
                    await self._kube.edit(CLAIMS, self._released)

    async def require_recent(self) -> None:
        for _ in range(_GOOD_FOR * 10):
            if self._lost:
                break
            # The monotonic clock stands still while a machine sleeps, and the other can be set back.
            if max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1]) < _GOOD_FOR:
                return
            await asyncio.sleep(0.1)
        raise KubeError(0, f"cannot renew the Lease {CLAIMS.namespace}/{CLAIMS.name}, so nothing is changed for now")

    async def _take(self, apis: Sequence[str]) -> Json:
        def take(lease: Json) -> Json:
            self._overwrote = standing_claims(lease)
            if self._overwrote and not self._insists:
                raise Superseded(self._overwrote[0].worker)
            if holder_of(lease) and lease["spec"] != self._lapsed:
                raise Displaced(holder_of(lease))
            self.seal = "" if self._overwrote else annotations_of(lease).get(_SEAL, "")
            claims = self._claims([*apis, *all_claims(lease)])
            return {"metadata": {"annotations": {**claims, _SEAL: None}}, "spec": self._renewal()}

        self._sign_lock(f"{self._identity} {self._folder}")
        if not self._lease_uid:
            self._lease_uid = (await self._kube.ensure(LEASE, LEASE.new(CLAIMS.name, CLAIMS.namespace)))["metadata"][
                "uid"
            ]
        began = time.monotonic(), time.time()
        if not (lease := await self._kube.edit(CLAIMS.but(uid=self._lease_uid), take)):
            raise Uninstalled
        self._renewed = began
        self._lost = False
        return lease

    async def _renew(self, lease: Json | None) -> None:
        def renew(current: Json) -> Json:
            if standing := standing_claims(current):
                raise Superseded(standing[0].worker)
            if dig(current, "spec", "holderIdentity") != self._identity:
                raise Displaced(holder_of(current) or "another command")
            return {"spec": self._renewal()}

        try:
            while True:
                await asyncio.sleep(_BETWEEN_RENEWALS)
                began = time.monotonic(), time.time()
                with suppress(KubeError, TimeoutError):
                    async with asyncio.timeout(_GOOD_FOR):
                        if not (lease := await self._kube.edit(CLAIMS, renew, known=lease)):
                            raise Uninstalled
                    self._renewed = began
        except (Displaced, Superseded, Uninstalled):
            self._lost = True
            raise

    def _released(self, lease: Json) -> Json:
        if dig(lease, "spec", "holderIdentity") != self._identity:
            return {}
        return {"metadata": {"annotations": {_SEAL: self.seal or None}}, "spec": {"holderIdentity": None}}

    def _renewal(self) -> Json:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        return {"holderIdentity": self._identity, "renewTime": now, "leaseDurationSeconds": _LAPSES_AFTER}

    def _claims(self, apis: Sequence[str]) -> dict[str, str]:
        """The claims outlast the command. They name the installed APIs, and make a standing worker wait its turn."""
        places = {"task_queue": "slipway", "namespace": "default", "address": "the built-in Temporal"}
        claim = Claim(namespace_id=BUILT_IN, worker=self.worker, since=datetime.now(UTC), **places)
        return {CLAIM_PREFIX + api: claim.model_dump_json() for api in apis}

    async def _spec(self) -> Json:
        lease = await self._kube.read(CLAIMS.but(uid=self._lease_uid))
        if self._lease_uid and not lease:
            raise Uninstalled
        self._lease_uid = dig(lease, "metadata", "uid", default="")
        return dict(dig(lease, "spec", default={}))

    async def _lock(self) -> bool:
        for _ in range(10):  # The Temporal of a command that was just killed has it for a moment longer.
            with suppress(BlockingIOError):
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            await asyncio.sleep(0.1)
        return False

    def _read_lock(self) -> tuple[str, str]:
        """Who has the folder's lock, and who last held the Lease from this folder."""
        owner, _, holder = os.pread(self.lock, 4096, 0).decode(errors="replace").partition("\n")
        return owner, holder

    def _sign_lock(self, holder: str) -> None:
        with writing_to(self._folder):
            os.ftruncate(self.lock, os.pwrite(self.lock, f"{self.worker}\n{holder}".encode(), 0))

    def _died_here(self, spec: Json) -> bool:
        """The Lease's holder had the folder's lock, which this process now has. So that holder is dead."""
        same_machine = holder_of({"spec": spec}).endswith(f"@{socket.gethostname()}")
        return same_machine and self._read_lock()[1] == f"{spec['holderIdentity']} {self._folder}"


class FencedKube(Kube):
    """Writes only under a hold."""

    def __init__(self, kube: Kube, hold: Hold) -> None:
        super().__init__(kube.credentials, silence=kube.silence)
        self._hold = hold

    def elsewhere(self, credentials: Credentials) -> Kube:
        return FencedKube(super().elsewhere(credentials), self._hold)

    @asynccontextmanager
    async def open(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        if method != "GET":
            await self._hold.require_recent()
        async with super().open(method, path, **options) as response:
            yield response
