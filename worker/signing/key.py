"""The key that a cluster's workers share, and signatures that hold for one purpose only."""

import base64
import hmac
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure

from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.rbac import Grant
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

KEY_SECRET = "slipway-signing-key"
KEY_GRANTS = (Grant(SECRET, ("get", "patch", "create"), names=(KEY_SECRET,), at_home=True),)
"""A server-side apply can be granted by name, even when it creates."""
_SIGNATURE = "slipway-signature"
_LENGTH = 32

Purpose = tuple[str | bytes, ...]


def to_start(
    queue: str, workflow_id: str, workflow_type: str, memo: Mapping[str, Payload], parent_run: str = "", after: str = ""
) -> Purpose:
    """`after` is the run that continued as new. Temporal itself says which runs a run comes from."""
    notes = (part for name in sorted(memo) for part in (name, *_content(memo[name])))
    return ("start", queue, workflow_id, workflow_type, parent_run, after, *notes)


def to_signal(workflow_id: str, name: str) -> Purpose:
    return ("signal", workflow_id, name)


def to_call(queue: str, run_id: str, activity_id: str, activity_type: str) -> Purpose:
    return ("call", queue, run_id, activity_id, activity_type)


def to_answer(call: Purpose) -> Purpose:
    return ("answer", *call)


def to_beat(call: Purpose) -> Purpose:
    return ("heartbeat", *call)


def to_end(first_run_id: str) -> Purpose:
    return ("end", first_run_id)


class Key:
    def __init__(self) -> None:
        self.secret = secrets.token_bytes(_LENGTH)
        self.made = datetime.now(UTC)

    async def refresh(self) -> None:
        """A key that is stored nowhere never changes."""

    def sign(self, purpose: Purpose, payloads: Sequence[Payload]) -> None:
        """The signature goes in the first payload's metadata, so the Temporal UI still shows the data."""
        payloads[0].metadata[_SIGNATURE] = self._of_payloads(purpose, payloads)

    def signed(self, purpose: Purpose, payloads: Sequence[Payload]) -> bool:
        given = payloads[0].metadata.get(_SIGNATURE, b"") if payloads else b""
        return hmac.compare_digest(given, self._of_payloads(purpose, payloads))

    def sign_failure(self, purpose: Purpose, failure: Failure) -> None:
        """A failure has no metadata, and nothing reads its source."""
        failure.source = self._of_failure(purpose, failure).decode()

    def signed_failure(self, purpose: Purpose, failure: Failure) -> bool:
        return hmac.compare_digest(failure.source.encode(), self._of_failure(purpose, failure))

    def _of_payloads(self, purpose: Purpose, payloads: Sequence[Payload]) -> bytes:
        return self._digest(purpose, [part for payload in payloads for part in _content(payload)])

    def _of_failure(self, purpose: Purpose, failure: Failure) -> bytes:
        bare = Failure()
        bare.CopyFrom(failure)
        bare.ClearField("source")
        return self._digest(("failure", *purpose), [bare.SerializeToString(deterministic=True)])

    def _digest(self, purpose: Purpose, content: Sequence[bytes]) -> bytes:
        """Each part follows its length, so that no two lists of parts give the same text."""
        parts = [each.encode() if isinstance(each, str) else each for each in (str(len(purpose)), *purpose, *content)]
        text = b"".join(len(part).to_bytes(4) + part for part in parts)
        return base64.b64encode(hmac.digest(self.secret, text, "sha256")[:18])


def key_ref(namespace: str) -> Ref:
    return Ref(kind=SECRET, name=KEY_SECRET, namespace=namespace)


class StoredKey(Key):
    def __init__(self, kube: Kube, namespace: str) -> None:
        super().__init__()
        self._kube = kube
        self._ref = key_ref(namespace)

    async def refresh(self) -> None:
        """Takes the key from the Secret. Where there is none, it stores the one in hand, which is new at first."""
        stored = await self._kube.read(self._ref) or await self._store()
        try:
            secret, made = (base64.b64decode(stored["data"][name]) for name in ("key", "made"))
            if len(secret) < _LENGTH:
                raise ValueError
            self.made = datetime.fromisoformat(made.decode()).astimezone(UTC)
            self.secret = secret
        except (KeyError, ValueError):
            raise BadInput(
                f"The Secret {self._ref.namespace}/{KEY_SECRET} holds no signing key. "
                "Delete it, and the worker makes another."
            ) from None

    async def _store(self) -> Json:
        """It is immutable, so of two workers that start at once, the second cannot replace the first one's."""
        fields = {"key": self.secret, "made": self.made.isoformat().encode()}
        data = {name: base64.b64encode(value).decode() for name, value in fields.items()}
        try:
            return await self._kube.apply(
                SECRET, SECRET.new(KEY_SECRET, self._ref.namespace) | {"immutable": True, "data": data}
            )
        except KubeError as error:
            if error.code in (409, 422) and (theirs := await self._kube.read(self._ref)):
                return theirs
            raise


def _content(payload: Payload) -> tuple[bytes, bytes]:
    return payload.metadata.get("encoding", b""), payload.data
