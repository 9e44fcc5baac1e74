"""A client that signs its starts and signals, and whose workers check each activity's input and sign its outcome.

The SDK's serialization context names no run, and cannot tell an input from a result, so this is done in interceptors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from temporalio import activity, client, worker
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.contrib.pydantic import PydanticPayloadConverter, pydantic_data_converter
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    DefaultFailureConverter,
    PayloadConverter,
    SerializationContext,
)
from temporalio.exceptions import ApplicationError

from slipway_operator.worker.signing.key import Key, Purpose, to_answer, to_beat, to_call, to_signal, to_start

_PLAIN = pydantic_data_converter.payload_converter


def signing(temporal: Client, key: Key) -> Client:
    """It shares the connection of `temporal`."""

    class Failures(DefaultFailureConverter):
        def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
            super().to_failure(exception, payload_converter, failure)
            if activity.in_activity() and not isinstance(exception, _Unsigned):
                key.sign_failure(to_answer(_call(activity.info())), failure)

    config = temporal.config()
    config["data_converter"] = DataConverter(_Payloads, failure_converter_class=Failures)
    config["interceptors"] = [_Signing(key)]
    return Client(**config)


def key_of(temporal: Client) -> Key:
    (key,) = (each.key for each in temporal.config()["interceptors"] if isinstance(each, _Signing))
    return key


class _Unsigned(ApplicationError):
    """It is not signed either, so that a stranger gets no signature by asking."""


class _Unopened(NamedTuple):
    payload: Payload
    shape: type | None


class _Payloads(PydanticPayloadConverter):
    def with_context(self, context: SerializationContext) -> Any:
        """Only an activity's worker knows its id."""
        return _UNOPENED if isinstance(context, ActivitySerializationContext) and context.activity_id else self


class _LeftUnopened(PydanticPayloadConverter):
    """An activity's input, and the details of its last heartbeat, are parsed only once they have been checked."""

    def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        return [_Unopened(each, type_hints[index] if type_hints else None) for index, each in enumerate(payloads)]


_UNOPENED = _LeftUnopened()


class _Signing(client.Interceptor, worker.Interceptor):
    """A worker applies its client's interceptors before its own."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _Requests(next, self.key)

    def intercept_activity(self, next: worker.ActivityInboundInterceptor) -> worker.ActivityInboundInterceptor:
        return _Activity(next, self.key)


class _Requests(client.OutboundInterceptor):
    def __init__(self, next: client.OutboundInterceptor, key: Key) -> None:
        super().__init__(next)
        self._key = key

    async def start_workflow(self, input: client.StartWorkflowInput) -> client.WorkflowHandle[Any, Any]:
        memo = {name: _PLAIN.to_payload(value) for name, value in (input.memo or {}).items()}
        input.args = _signed(self._key, to_start(input.task_queue, input.id, input.workflow, memo), input.args)
        if input.start_signal:
            purpose = to_signal(input.id, input.start_signal)
            input.start_signal_args = _signed(self._key, purpose, input.start_signal_args)
        return await super().start_workflow(input)

    async def signal_workflow(self, input: client.SignalWorkflowInput) -> None:
        input.args = _signed(self._key, to_signal(input.id, input.signal), input.args)
        await super().signal_workflow(input)


class _Activity(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, key: Key) -> None:
        super().__init__(next)
        self._key = key

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        super().init(_Heartbeats(outbound, self._key))

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> RawValue:
        call = _call(activity.info())
        payloads = [each.payload for each in input.args]
        if not self._key.signed(call, payloads):
            await self._key.refresh()
            if not self._key.signed(call, payloads):
                raise _Unsigned("No worker signed this activity's input.", type="Unsigned", non_retryable=True)
        result = await super().execute_activity(
            replace(input, args=[_PLAIN.from_payload(*each) for each in input.args])
        )
        return _signed(self._key, to_answer(call), [result])[0]


class _Heartbeats(worker.ActivityOutboundInterceptor):
    def __init__(self, next: worker.ActivityOutboundInterceptor, key: Key) -> None:
        super().__init__(next)
        self._key = key
        info = next.info()
        self._purpose = to_beat(_call(info))
        if details := info.heartbeat_details:
            trusted = details if key.signed(self._purpose, [each.payload for each in details]) else []
            info = replace(info, heartbeat_details=[_PLAIN.from_payload(*each) for each in trusted])
        self._info = info

    def info(self) -> activity.Info:
        return self._info

    def heartbeat(self, *details: Any) -> None:
        super().heartbeat(*(_signed(self._key, self._purpose, details) if details else ()))


def _call(info: activity.Info) -> Purpose:
    return to_call(info.task_queue, info.workflow_run_id or "", info.activity_id, info.activity_type)


def _signed(key: Key, purpose: Purpose, values: Sequence[Any]) -> list[RawValue]:
    """A signal that says nothing gets a null to carry its signature."""
    payloads = _PLAIN.to_payloads(values or [None])
    key.sign(purpose, payloads)
    return [RawValue(each) for each in payloads]
