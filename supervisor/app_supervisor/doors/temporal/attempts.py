"""Turn each attempt at an activity into a call, and report how it ends. Payloads cross unread."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NoReturn

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, FailureError
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from app_protos.activity_pb2 import ActivityTask
from app_protos.errors import CallError, shorten
from app_protos.formats import activity_info, headers
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, CallKind

# Where the OpenTelemetry interceptors of Temporal's SDKs put a trace's context.
_TRACE_HEADER = "_tracer-data"


@activity.defn(dynamic=True)
async def any_activity(arguments: Sequence[RawValue]) -> None:
    """Makes the SDK accept every type of activity. `Attempts` runs in its place."""


class Attempts(Interceptor):
    """Runs each activity attempt as a call. It is an interceptor because only those see a task's headers."""

    def __init__(self, queue: AppQueue, address: str) -> None:
        self.queue = queue
        self.address = address
        self.calls: set[Call] = set()

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Attempt(next, self)


class _Attempt(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, attempts: Attempts) -> None:
        super().__init__(next)
        self._attempts = attempts
        self._cancelled = False

    async def execute_activity(self, input: ExecuteActivityInput) -> RawValue:
        self._info = info = activity.info()
        task = ActivityTask(
            info=activity_info.dump_info(info),
            token=info.task_token,
            arguments=[value.payload.SerializeToString() for value in input.args[0]],
            heartbeat_details=[value.payload.SerializeToString() for value in info.heartbeat_details],
            headers={name: payload.SerializeToString() for name, payload in input.headers.items()},
            address=self._attempts.address,
        )
        self._call = call = Call(
            CallKind.ACTIVITY,
            info.activity_type,
            task.SerializeToString(),
            _trace_context(input.headers),
            _key(info),
            _timeout(info),
        )
        call.door = "temporal"
        self._attempts.calls.add(call)
        try:
            self._attempts.queue.submit(call)
            await self._heartbeat_until_over()
        finally:
            call.close()
            self._attempts.calls.remove(call)
        if call.error:
            self._raise(call.error)
        if not call.reply:
            activity.raise_complete_async()
        return RawValue(Payload.FromString(call.reply))

    @property
    def _is_sdk_activity(self) -> bool:
        catalog = self._attempts.queue.catalog
        return catalog is not None and self._call.name in catalog.activities

    async def _heartbeat_until_over(self) -> None:
        """Wait for the call to end, and send heartbeats meanwhile.

        A running SDK activity's are only relayed, so that one which hangs times out. The front makes them for
        a handler, and for any call that waits for a worker.
        """
        call, timeout = self._call, self._info.heartbeat_timeout
        interval = min(1.0, timeout.total_seconds() / 4) if timeout else 1.0
        relayed = call.progress
        while not call.done or self._is_winding_up():
            changed = call.changed()
            timer = changed.get_loop().call_later(interval, call.wake)
            try:
                await changed
            except asyncio.CancelledError:
                self._cancel()
            finally:
                timer.cancel()
            if call.done and not call.error:
                break
            if call.progress is not relayed or not (self._is_sdk_activity and call.lane):
                relayed = call.progress
                activity.heartbeat(*self._details())

    def _cancel(self) -> None:
        call, why = self._call, activity.cancellation_details()
        self._cancelled = True
        if self._is_sdk_activity and call.lane and why:
            call.disconnect(reason=json.dumps(dataclasses.asdict(why)))
            if not (why.timed_out or why.not_found):
                return  # the activity decides for itself how to end
        call.close()

    def _is_winding_up(self) -> bool:
        """Whether a cancelled call is still running, while its workflow may be waiting for it to stop."""
        why = activity.cancellation_details()
        awaited = why is not None and not (why.timed_out or why.not_found)
        return awaited and self._call.lane is not None and monotonic() < self._call.deadline.at

    def _details(self) -> Sequence[RawValue]:
        """Return the details for a heartbeat.

        Each heartbeat replaces the stored details, so the previous attempt's are repeated until this one has
        its own.
        """
        progress = self._call.progress
        if progress in (b"", b"null"):
            return self._info.heartbeat_details
        if (encoded := activity_info.load_heartbeat(json.loads(progress))) is not None:
            return [RawValue(Payload.FromString(payload)) for payload in encoded]
        return [RawValue(Payload(metadata={"encoding": b"json/plain"}, data=progress))]

    def _raise(self, error: CallError) -> NoReturn:
        if error.details:
            raise FailureError(error.message, failure=Failure.FromString(error.details))
        if self._cancelled and error.reason in ("cancelled", "deadline_exceeded"):
            raise asyncio.CancelledError
        final = error.reason in ("invalid_request", "too_large") or (
            error.reason == "app_error" and not error.retryable
        )
        details: dict[str, Any] = error.as_json() | {"message": ""}
        raise ApplicationError(
            shorten(error.message, 64 * 1024), details, type=error.reason, non_retryable=final
        )


def _trace_context(task_headers: Mapping[str, Payload]) -> bytes:
    """Return the task's trace context as packed call metadata, as the other doors carry it."""
    if _TRACE_HEADER in task_headers:
        with contextlib.suppress(ValueError, AttributeError):  # it may be encrypted, or anything else
            carrier = json.loads(task_headers[_TRACE_HEADER].data)
            return headers.pack_metadata(
                (name.lower(), value)
                for name, value in carrier.items()
                if f"{name}{value}".isprintable()
                if isinstance(value, str)
            )
    return b""


def _key(info: activity.Info) -> str:
    run_id = info.workflow_run_id or getattr(info, "activity_run_id", None)  # older SDKs have no such field
    return (
        "temporal:" + hashlib.sha256(repr((info.workflow_id, run_id, info.activity_id)).encode()).hexdigest()
    )


def _timeout(info: activity.Info) -> float:
    """Return the attempt's timeout, or 0. It uses only the server's times, in case our clock differs."""
    limits = [info.start_to_close_timeout] if info.start_to_close_timeout else []
    if info.schedule_to_close_timeout:
        limits.append(info.schedule_to_close_timeout - (info.started_time - info.scheduled_time))
    return max(1e-9, min(limits).total_seconds()) if limits else 0
