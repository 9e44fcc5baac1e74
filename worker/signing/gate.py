"""Stands between Temporal and each workflow. It checks all that comes in, and signs all that goes out.

An unsigned signal is dropped. A child whose end is unsigned counts as terminated. A run with an unsigned start, or an
unsigned answer from an activity, goes no further, and is reported so that it can be ended. Workflow code sees nothing
of this, so a history replays without the key.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import RetryState
from temporalio.api.failure.v1 import ApplicationFailureInfo, CanceledFailureInfo, Failure, TerminatedFailureInfo
from temporalio.bridge.proto.activity_result import ActivityResolution
from temporalio.bridge.proto.child_workflow import ChildWorkflowResult
from temporalio.bridge.proto.workflow_activation import WorkflowActivation, WorkflowActivationJob
from temporalio.bridge.proto.workflow_commands import WorkflowCommand
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner

from slipway_operator.worker.signing.key import Key, Purpose, to_answer, to_call, to_end, to_signal, to_start


@dataclass(frozen=True)
class Refusal:
    workflow_id: str
    run_id: str
    secret: bytes = field(repr=False)
    """The key that it was judged by."""


class _Unsigned(Exception): ...


@dataclass(frozen=True)
class Gate(WorkflowRunner):
    runner: WorkflowRunner
    key: Key
    report: Callable[[Refusal], object]
    """It is called from another thread."""

    def prepare_workflow(self, defn: Any) -> None:
        self.runner.prepare_workflow(defn)

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        return _Run(self.runner.create_instance(det), det.info, self)


class _Run(WorkflowInstance):
    def __init__(self, inner: WorkflowInstance, info: workflow.Info, gate: Gate) -> None:
        self._inner = inner
        self._info = info
        self._key = gate.key
        self._report = gate.report
        self._parent_run = info.parent.run_id if info.parent else ""
        self._calls: dict[int, Purpose] = {}
        self._children: dict[int, Purpose] = {}

    def activate(self, act: WorkflowActivation) -> WorkflowActivationCompletion:
        secret = self._key.secret
        try:
            for index in reversed([index for index, job in enumerate(act.jobs) if not self._admit(job)]):
                del act.jobs[index]
        except _Unsigned as error:
            self._report(Refusal(self._info.workflow_id, self._info.run_id, secret))
            failed = WorkflowActivationCompletion()
            failed.failed.failure.message = f"No worker signed {error}."
            return failed
        completion = self._inner.activate(act)
        for command in completion.successful.commands:
            self._sign(command)
        return completion

    def _admit(self, job: WorkflowActivationJob) -> bool:
        info = self._info
        match job.WhichOneof("variant"):
            case "initialize_workflow":
                runs = self._parent_run, info.continued_run_id or ""
                purpose = to_start(info.task_queue, info.workflow_id, info.workflow_type, info.raw_memo, *runs)
                if not self._key.signed(purpose, job.initialize_workflow.arguments):
                    raise _Unsigned("this workflow's start")
            case "signal_workflow":
                signal = job.signal_workflow
                return self._key.signed(to_signal(info.workflow_id, signal.signal_name), signal.input)
            case "resolve_activity":
                self._check_answer(self._calls.pop(job.resolve_activity.seq), job.resolve_activity.result)
            case "resolve_child_workflow_execution_start":
                started = job.resolve_child_workflow_execution_start
                if started.HasField("succeeded"):
                    self._children[started.seq] = to_end(started.succeeded.run_id)
            case "resolve_child_workflow_execution":
                ended = job.resolve_child_workflow_execution
                self._check_end(self._children.pop(ended.seq, ()), ended.result)
        return True

    def _check_answer(self, call: Purpose, result: ActivityResolution) -> None:
        match result.WhichOneof("status"):
            case "completed" if not self._key.signed(to_answer(call), [result.completed.result]):
                raise _Unsigned("an activity's result")
            case "failed" if not self._key.signed_failure(to_answer(call), _cause(result.failed.failure)):
                state = result.failed.failure.activity_failure_info.retry_state
                if state == RetryState.RETRY_STATE_NON_RETRYABLE_FAILURE:
                    raise _Unsigned("an activity's failure")
                # Temporal and the SDK report timeouts and shutdowns themselves, and cannot sign them.
                blank = Failure(
                    message="The activity ended with no answer from a worker.",
                    application_failure_info=ApplicationFailureInfo(),
                )
                _cause(result.failed.failure).CopyFrom(blank)
            case "cancelled":
                _blank_cancellation(result.cancelled.failure)

    def _check_end(self, end: Purpose, result: ChildWorkflowResult) -> None:
        match result.WhichOneof("status"):
            case "completed" if self._key.signed(end, [result.completed.result]):
                pass
            case "failed" if self._key.signed_failure(end, result.failed.failure.cause):
                pass
            case "cancelled":
                _blank_cancellation(result.cancelled.failure)
            case _:
                lost = result.failed.failure
                lost.child_workflow_execution_failure_info.SetInParent()
                lost.cause.CopyFrom(Failure(message="Terminated", terminated_failure_info=TerminatedFailureInfo()))

    def _sign(self, command: WorkflowCommand) -> None:
        info = self._info
        match variant := command.WhichOneof("variant"):
            case "schedule_activity" | "schedule_local_activity":
                call = getattr(command, variant)
                queue = getattr(call, "task_queue", "") or info.task_queue
                self._calls[call.seq] = to_call(queue, info.run_id, call.activity_id, call.activity_type)
                self._key.sign(self._calls[call.seq], call.arguments)
            case "start_child_workflow_execution":
                child = command.start_child_workflow_execution
                queue = child.task_queue or info.task_queue
                self._key.sign(
                    to_start(queue, child.workflow_id, child.workflow_type, child.memo, info.run_id), child.input
                )
            case "continue_as_new_workflow_execution":
                runs = self._parent_run, info.run_id
                purpose = to_start(info.task_queue, info.workflow_id, info.workflow_type, info.raw_memo, *runs)
                self._key.sign(purpose, command.continue_as_new_workflow_execution.arguments)
            case "signal_external_workflow_execution":
                signal = command.signal_external_workflow_execution
                if not signal.args:
                    signal.args.append(Payload(metadata={"encoding": b"binary/null"}))
                to = signal.child_workflow_id or signal.workflow_execution.workflow_id
                self._key.sign(to_signal(to, signal.signal_name), signal.args)
            case "complete_workflow_execution" if info.parent:
                self._key.sign(to_end(info.first_execution_run_id), [command.complete_workflow_execution.result])
            case "fail_workflow_execution" if info.parent:
                self._key.sign_failure(to_end(info.first_execution_run_id), command.fail_workflow_execution.failure)

    def get_serialization_context(self, command_info: Any) -> Any:
        return self._inner.get_serialization_context(command_info)

    def get_external_store_context(self, command_info: Any) -> Any:
        return self._inner.get_external_store_context(command_info)

    def get_info(self) -> workflow.Info:
        return self._info

    def get_thread_id(self) -> int | None:
        return self._inner.get_thread_id()


def _cause(failure: Failure) -> Failure:
    """What is inside Temporal's wrapper. A local activity's failure has none."""
    wrapped = failure.HasField("activity_failure_info") or failure.HasField("child_workflow_execution_failure_info")
    return failure.cause if wrapped else failure


def _blank_cancellation(failure: Failure) -> None:
    _cause(failure).CopyFrom(Failure(message="Cancelled", canceled_failure_info=CanceledFailureInfo()))
