"""Run a servicer's method, behind the app's interceptors: async on the loop, or plain on a pool thread."""

import contextlib
import inspect
from typing import Any

import grpc

from app_protos.errors import CallError
from app_protos.link_pb2 import Frame
from app_worker.app_errors import PUBLIC_ERRORS, CallEndedError, RefusalError
from app_worker.app_parts.servicer_registry import CallDetails, Method
from app_worker.runtime.adapters.servicers.contexts import (
    AsyncContext,
    BadMessageError,
    PlainContext,
    PlainRequests,
)
from app_worker.runtime.adapters.servicers.rpc_state import RpcState
from app_worker.runtime.link_call import CallHost
from app_worker.threads.pool import run_in_thread


class ServicerCall(RpcState):
    _raised = False  # the servicer raised, and its status has been made from that

    def __init__(self, host: CallHost, frame: Frame, payload: bytes) -> None:
        super().__init__(host, frame, payload)
        servicers = host.app.servicers
        self._method = method = servicers.methods[self.handler]
        self.streams = method.streams
        self.is_threaded = not (method.is_async or servicers.async_interceptors)

    async def serve(self) -> None:
        try:
            reply = await (self.submit(self._run_plain) if self.is_threaded else self._run_async())
        finally:
            await self.flush()
        await self.finish(reply)

    def fail(self, error: CallError, working: bool = False) -> None:
        if self._raised:
            # The trailing metadata may be invalid.
            with contextlib.suppress(RefusalError, TypeError, ValueError):
                self.send_status(error.reason)
        super().fail(error, working)

    def _set_failure(self, error: Exception, code: grpc.StatusCode, text: str) -> None:
        """Set the status for an exception that the servicer raised. `fail` sends it, after it is logged."""
        if not isinstance(error, (*PUBLIC_ERRORS, CallEndedError)):
            self._raised, self.status_text = True, text
            if self.code in (None, grpc.StatusCode.OK):
                self.code = code

    @property
    def _is_ok(self) -> bool:
        return self.code is None or self.code == grpc.StatusCode.OK

    def _intercept(self) -> Any:
        return self.host.app.servicers.intercept(CallDetails(self.handler, self.invocation_metadata))

    def _set_unimplemented(self, text: str) -> bytes:
        self.code, self.status_text = grpc.StatusCode.UNIMPLEMENTED, text
        return b""

    # On the loop.

    async def _run_async(self) -> bytes:
        self.withdraw_if_draining()
        self.begin()
        method = self._method
        try:
            if self.host.app.servicers.interceptors:
                if (handler := await self._intercept()) is None:
                    return self._set_unimplemented("Method not found!")
                method = method if handler is method.handler else Method(handler)
            if method.is_async:
                return await self._call_async(method)
        except Exception as error:
            if self.aborted:
                return b""
            self._set_failure(error, grpc.StatusCode.UNKNOWN, f"Unexpected {type(error)}: {error}")
            raise
        return await run_in_thread(self._call_plain, method)

    async def _call_async(self, method: Method) -> bytes:
        context = AsyncContext(self, method.handler)
        request = context.requests() if method.takes_stream else await context.read()
        if request is grpc.aio.EOF:
            return self._set_unimplemented(f'"{self.handler}" requires exactly one request message.')
        result = method.func(request, context)
        if inspect.isasyncgen(result):
            async with contextlib.aclosing(result):
                async for message in result:
                    await context.write(message)
            return b""
        message = await result
        if method.streams or not self._is_ok:
            return b""
        if self.streams:
            await context.write(message)
            return b""
        return context.serialize(message)

    # On a thread.

    def _run_plain(self) -> bytes:
        self.begin()
        method = self._method
        if self.host.app.servicers.interceptors:
            try:
                handler = self._intercept()
            except Exception as error:
                self._set_failure(error, grpc.StatusCode.UNKNOWN, "Error in service handler!")
                raise
            if handler is None:
                return self._set_unimplemented("Method not found!")
            method = method if handler is method.handler else Method(handler)
        return self._call_plain(method)

    def _call_plain(self, method: Method) -> bytes:
        context = PlainContext(self, method.handler)
        requests = PlainRequests(self, context)
        doing = "calling application"
        try:
            request = requests if method.takes_stream else next(requests, grpc.aio.EOF)
            if request is grpc.aio.EOF:
                return self._set_unimplemented(f'"{self.handler}" requires exactly one request message.')
            result = method.func(request, context)
            if not method.streams and not (self.streams and self._is_ok):
                return context.serialize(result) if self._is_ok else b""
            doing = "iterating responses"
            self._stream(result if method.streams else iter([result]), context)
        except Exception as error:
            if not self.aborted:
                bad_message = isinstance(error, BadMessageError)
                code = grpc.StatusCode.INTERNAL if bad_message else grpc.StatusCode.UNKNOWN
                text = str(error) if bad_message else f"Exception {doing}: {error}"
                self._set_failure(error, code, text if self.status_text is None else self.status_text)
                raise
        return b""

    def _stream(self, messages: Any, context: PlainContext) -> None:
        try:
            for message in messages:
                if message is None or self.answered:
                    return
                self.metadata_sent = True
                self.emit_from_thread(context.serialize(message))
        finally:
            if inspect.isgenerator(messages):  # close it now, so that its clean-up runs on its own thread
                messages.close()
