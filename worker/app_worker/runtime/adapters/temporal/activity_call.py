"""Run `@activity.defn` functions as the Temporal SDK's own worker does. The front does the polling.

The SDK's `ActivityEnvironment` supplies what `activity.info()`, `heartbeat()` and their kin read.
"""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import json
import threading
import time
from collections.abc import Iterable
from typing import Any

from temporalio import activity, common, converter, exceptions
from temporalio.api.common.v1 import Payload
from temporalio.testing import ActivityEnvironment
from temporalio.worker import ActivityInboundInterceptor, ActivityOutboundInterceptor, ExecuteActivityInput

from app_protos import link_pb2
from app_protos.activity_pb2 import ActivityTask
from app_protos.errors import CallError
from app_protos.formats import activity_info
from app_worker.app_errors import PUBLIC_ERRORS, report_crash
from app_worker.runtime.adapters.temporal.activity_registry import activities_of
from app_worker.runtime.adapters.temporal.converters import fail_with, with_contexts
from app_worker.runtime.link_call import CallHost, LinkCall

_INFO_CLASSES = vars(converter) | vars(common)
_CANCELLED = (asyncio.CancelledError, exceptions.CancelledError)


def _complete_async_signal() -> type[BaseException]:
    """What `raise_complete_async` raises, which the SDK gives no public name."""
    try:
        activity.raise_complete_async()
    except BaseException as signal:
        return type(signal)


_COMPLETE_ASYNC = _complete_async_signal()


class ActivityCall(LinkCall):
    """One attempt at an activity.

    Temporal's cancellation is only a request, and comes as DISCONNECT: the activity may clean up, or return a
    result after all. CANCEL means that nobody waits for the activity any more.
    """

    _interrupted = False
    _heartbeat_error: Exception | None = None
    _unsent_details: tuple[Any, ...] | None = None  # the newest heartbeat's details
    _sending: asyncio.Task[None] | None = None

    def __init__(self, host: CallHost, frame: link_pb2.Frame, payload: bytes) -> None:
        super().__init__(host, frame, payload)
        self._registry = activities_of(host.app)
        self._converter = self._registry.converter
        # A plain function gets a second environment, on its thread, while its interceptors run on the loop.
        self._on_loop: ActivityEnvironment | None = None
        self._on_thread = ActivityEnvironment()
        self._thread_is_done = threading.Lock()

    async def serve(self) -> None:
        self.withdraw_if_draining()
        task, self.payload = ActivityTask.FromString(self.payload), b""
        fields = activity_info.load_info(task.info, _INFO_CLASSES)
        self.metadata = activity_info.metadata(self.headers, fields)
        known = self._registry.definitions
        self._definition = known.get(fields["activity_type"]) or known[activity_info.DYNAMIC]
        if self._definition.is_async:
            self.begin()
        try:
            try:
                result = await self._execute(task, fields)
            finally:
                if self._sending and not self.cancelled:
                    await self._sending
            (payload,) = await self._converter.encode([result])
        except _COMPLETE_ASYNC:
            self.answer()  # an empty answer, which no result is, says that another process completes it
        except PUBLIC_ERRORS:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if self.ended:
                raise asyncio.CancelledError from None
            await self._report(error)
        else:
            await self.reply(payload.SerializeToString())

    async def _execute(self, task: ActivityTask, fields: dict[str, Any]) -> Any:
        namespace = fields["namespace"] = fields.get("namespace") or fields["workflow_namespace"]
        context = converter.ActivitySerializationContext
        wanted = activity_info.known_fields(context, fields | {"activity_task_queue": fields["task_queue"]})
        blank: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(context))
        own_context = context(**blank | wanted)
        self._converter = with_contexts(self._registry.converter, own_context, fields)
        arguments = await self._decode_arguments(task)
        try:
            details = await self._decode(task.heartbeat_details)
        except Exception as error:
            raise exceptions.ApplicationError(
                "Failed decoding heartbeat details", non_retryable=True
            ) from error
        if nexus := fields.get("nexus_serialization_context"):  # the outcome goes to a Nexus caller
            self._converter = with_contexts(self._registry.converter, nexus, fields)
        self._heartbeat_converter = with_contexts(
            self._registry.converter, nexus or own_context, fields, for_heartbeats=True
        )
        client = await self._registry.client(task.address, namespace) if self._definition.is_async else None
        self._on_loop = environment = ActivityEnvironment(client)
        environment.info = dataclasses.replace(
            environment.info,
            **activity_info.known_fields(activity.Info, fields),
            task_token=task.token,
            heartbeat_details=details,
        )
        environment.payload_converter = self._on_thread.payload_converter = self._converter.payload_converter
        if self._interrupted:
            raise asyncio.CancelledError
        if self.host.draining:
            self._tell_of_shutdown()
        headers = {name: Payload.FromString(value) for name, value in task.headers.items()}
        request = ExecuteActivityInput(self._definition.fn, arguments, None, headers)
        return await environment.run(self._intercept, request, environment.info)

    async def _decode_arguments(self, task: ActivityTask) -> list[Any]:
        hints, dynamic = self._definition.arg_types, not self._definition.name
        if dynamic:
            hints = [common.RawValue] * len(task.arguments)
        elif hints and len(hints) != len(task.arguments):
            hints = None
        try:
            arguments = await self._decode(task.arguments, hints)
        except Exception as error:
            raise exceptions.ApplicationError("Failed decoding arguments") from error
        return [arguments] if dynamic else arguments

    async def _decode(self, serialized: Iterable[bytes], hints: list[type] | None = None) -> list[Any]:
        payloads = [Payload.FromString(payload) for payload in serialized]
        return await self._converter.decode(payloads, hints) if payloads else []

    async def _intercept(self, request: ExecuteActivityInput, info: activity.Info) -> Any:
        inbound: ActivityInboundInterceptor = _Innermost(self)
        for interceptor in reversed(self._registry.interceptors):
            inbound = interceptor.intercept_activity(inbound)
        inbound.init(_Outermost(self, info))
        return await inbound.execute_activity(request)

    def connect(self, outbound: ActivityOutboundInterceptor) -> None:
        """Send the activity's `info()` and `heartbeat()` through its interceptors."""

        async def heartbeat(*details: Any) -> None:
            outbound.heartbeat(*details)

        def heartbeat_from_thread(*details: Any) -> None:
            asyncio.run_coroutine_threadsafe(heartbeat(*details), self.host.loop).result(10)

        assert self._on_loop
        self._on_loop.info = self._on_thread.info = outbound.info()
        self._on_loop.on_heartbeat = outbound.heartbeat
        self._on_thread.on_heartbeat = heartbeat_from_thread

    async def invoke(self, request: ExecuteActivityInput) -> Any:
        func = request.fn
        if inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__):
            return await func(*request.args)

        @functools.wraps(func, updated=())
        def run() -> Any:
            try:
                if self._interrupted:
                    raise exceptions.CancelledError
                return self._on_thread.run(func, *request.args)
            finally:
                self._thread_is_done.acquire()  # so that no cancellation is raised in the pool's code

        self._thread_is_done = threading.Lock()  # an interceptor may run the function more than once
        return await self.run_on_thread(run)

    async def _report(self, error: BaseException) -> None:
        if isinstance(error, _CANCELLED) and self._heartbeat_error:
            error = self._heartbeat_error
        elif isinstance(error, _CANCELLED) and self._interrupted:
            self.fail(CallError("cancelled", "the activity was cancelled"))
            return
        if getattr(error, "category", None) != exceptions.ApplicationErrorCategory.BENIGN:
            report_crash(error, self.handler, self.call_id)
        await fail_with(self, error, self._converter)

    # Heartbeats.

    def heartbeat(self, details: tuple[Any, ...]) -> None:
        if not self.ended:
            self._unsent_details = details
            if self._sending is None:
                self._sending = self.host.loop.create_task(self._send_heartbeats())

    async def _send_heartbeats(self) -> None:
        """Encode heartbeats one at a time, so that a slow codec can't put an older one after a newer one."""
        try:
            while (details := self._unsent_details) is not None:
                self._unsent_details = None
                payloads = await self._heartbeat_converter.encode(details) if details else []
                self.details = activity_info.dump_heartbeat(
                    payload.SerializeToString() for payload in payloads
                )
                self.on_heartbeat()
        except Exception as error:
            self._heartbeat_error = error
            self._interrupt()
        finally:
            self._sending = None

    # Cancellation and shutdown.

    def receive(self, frame: link_pb2.Frame, payload: bytes) -> None:
        if frame.kind == link_pb2.DISCONNECT:
            self._interrupt(
                **activity_info.known_fields(activity.ActivityCancellationDetails, json.loads(payload))
            )
        else:
            super().receive(frame, payload)

    def cancel(self) -> None:
        expired = 0 < self.deadline <= time.monotonic()
        self._interrupt(**{"timed_out" if expired else "worker_shutdown": True})
        super().cancel()

    def withdraw_if_queued(self) -> None:
        super().withdraw_if_queued()
        if self.host.draining:
            self._tell_of_shutdown()

    def _tell_of_shutdown(self) -> None:
        for environment in filter(None, (self._on_loop, self._on_thread)):
            with _ignoring_thread_exit():
                environment.worker_shutdown()

    def _interrupt(self, **why: bool) -> None:
        self._interrupted = True
        details = activity.ActivityCancellationDetails(**why)
        if self._on_loop and self._definition.is_async:
            self._on_loop.cancel(details)
        elif self._thread_is_done.acquire(blocking=False):
            with _ignoring_thread_exit():
                self._on_thread.cancel(details)
            self._thread_is_done.release()


def _ignoring_thread_exit() -> contextlib.AbstractContextManager[None]:
    """Ignore "set changed size": an environment iterates over its activities, and a thread may end then."""
    return contextlib.suppress(RuntimeError)


class _Innermost(ActivityInboundInterceptor):
    def __init__(self, call: ActivityCall) -> None:
        self._call = call

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._call.connect(outbound)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        return await self._call.invoke(input)


class _Outermost(ActivityOutboundInterceptor):
    def __init__(self, call: ActivityCall, info: activity.Info) -> None:
        self._call = call
        self._info = info

    def info(self) -> activity.Info:
        return self._info

    def heartbeat(self, *details: Any) -> None:
        self._call.heartbeat(details)
