"""One command at a time serves a cluster, and none beside a standing worker.

The command is the holder of the workers' Lease, and renews it. It writes to the cluster only while its last renewal is
recent, and whoever takes over first waits for longer than that. So a laptop that wakes from sleep changes nothing.
"""

import asyncio
import fcntl
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp

from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import LEASE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker.cluster_lease import BUILT_IN, CLAIM_PREFIX, CLAIMS, Claim, all_claims

_BETWEEN_RENEWALS = 2
_GOOD_FOR = 25
_LAPSES_AFTER = 30
_SEAL = "slipway.dev/database"


class Displaced(Exception):
    """Another command has the cluster."""


class Superseded(Exception):
    """A standing worker has the cluster."""


def standing_claims(lease: Json) -> list[Claim]:
    return [claim for claim in all_claims(lease).values() if claim.namespace_id != BUILT_IN]


def holder_of(lease: Json) -> str:
    """Its process id and machine."""
    return str(dig(lease, "spec", "holderIdentity", default="")).partition(" ")[0]


def is_held(lease: Json) -> bool:
    """By this machine's clock, so it is for telling people and decides nothing."""
    if not holder_of(lease):
        return False
    return (datetime.now(UTC) - datetime.fromisoformat(lease["spec"]["renewTime"])).total_seconds() < _LAPSES_AFTER


class Hold:
    def __init__(self, kube: Kube, folder: Path, *, insists: bool) -> None:
        """`insists` takes over the claims of standing workers that are gone."""
        self._kube, self._folder, self._insists = kube, folder, insists
        self.worker = f"{os.getpid()}@{socket.gethostname()}"
        self._identity = f"{self.worker} {secrets.token_hex(4)}"
        self._lapsed: Json = {}
        self._renewed = (0.0, 0.0)
        self._lost = False
        self._overwrote: list[Claim] = []
        self.seal = ""
        """What the last holder said of its database when it stopped, or nothing if it never said."""
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            self.lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise BadInput(f"Cannot write to {folder}: {error.strerror}. Set XDG_STATE_HOME.") from None

    def close(self) -> None:
        os.close(self.lock)

    async def rival(self, tell: Callable[[str], None]) -> str:
        """The command that serves the cluster now, if any. It writes nothing to the cluster."""
        if not await self._lock():
            return self._read_lock()[0] or f"unknown, which has locked {self._folder}"
        self._sign_lock(self._read_lock()[1])
        first, began = await self._spec(), time.monotonic()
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
        existing = await self._kube.ensure(LEASE, LEASE.new(CLAIMS.name, CLAIMS.namespace))
        began = time.monotonic(), time.time()
        if not (lease := await self._kube.edit(CLAIMS, take, known=existing)):
            raise Displaced("whoever deleted the Lease")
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
                            raise Displaced("whoever deleted the Lease")
                    self._renewed = began
        except (Displaced, Superseded):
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
        """They stay after the end. They say which APIs are installed, and make a standing worker wait its turn."""
        places = {"task_queue": "slipway", "namespace": "default", "address": "the built-in Temporal"}
        claim = Claim(namespace_id=BUILT_IN, worker=self.worker, since=datetime.now(UTC), **places)
        return {CLAIM_PREFIX + api: claim.model_dump_json() for api in apis}

    async def _spec(self) -> Json:
        return dict(dig(await self._kube.read(CLAIMS), "spec", default={}))

    async def _lock(self) -> bool:
        for _ in range(10):  # The Temporal of a command that was just killed has it for a moment longer.
            with suppress(BlockingIOError):
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            await asyncio.sleep(0.1)
        return False

    def _read_lock(self) -> tuple[str, str]:
        """Who has it, and who last held the Lease from this folder."""
        owner, _, holder = os.pread(self.lock, 4096, 0).decode(errors="replace").partition("\n")
        return owner, holder

    def _sign_lock(self, holder: str) -> None:
        os.ftruncate(self.lock, os.pwrite(self.lock, f"{self.worker}\n{holder}".encode(), 0))

    def _died_here(self, spec: Json) -> bool:
        """It had the lock that this process now has, so there is no need to wait for its hold to lapse."""
        same_machine = holder_of({"spec": spec}).endswith(f"@{socket.gethostname()}")
        return same_machine and self._read_lock()[1] == f"{spec['holderIdentity']} {self._folder}"


class FencedKube(Kube):
    """Writes only under a hold."""

    def __init__(self, kube: Kube, hold: Hold) -> None:
        super().__init__(kube.credentials, silence=kube.silence)
        self._hold = hold

    @asynccontextmanager
    async def open(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        if method != "GET":
            await self._hold.require_recent()
        async with super().open(method, path, **options) as response:
            yield response
