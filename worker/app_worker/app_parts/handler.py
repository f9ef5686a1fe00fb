"""Run one handler for one call: async or plain, with one reply or a stream."""

import asyncio
import contextlib
import inspect
import threading
import time
import typing
from collections.abc import Callable
from typing import Any

from app_protos import report_pb2
from app_protos.errors import CallError
from app_protos.formats.headers import PROTOBUF_AS_JSON
from app_protos.transport.link import FRAME_COST
from app_worker.app_call import AppCall
from app_worker.app_errors import RefusalError
from app_worker.app_parts.encodings import Encoding, encoding_for
from app_worker.app_parts.signatures import signature_of
from app_worker.threads.pool import DEFAULT, Pool

# How far a plain generator's thread may run ahead of the loop.
_AHEAD_BYTES = 64 * 1024


class Handler:
    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        timeout: float | None,
        progress_timeout: float | None,
        idempotent: bool,
        pool: Pool | None,
    ) -> None:
        self.name = name
        self.func = func
        self.timeout = timeout
        self.progress_timeout = progress_timeout
        self.idempotent = idempotent
        self.pool = pool or DEFAULT
        # Look inside decorators too: a plain wrapper may return the wrapped function's coroutine or
        # generator.
        forms = (func, inspect.unwrap(func), type(func).__call__)
        self.streams = not inspect.iscoroutinefunction(func) and any(
            inspect.isasyncgenfunction(form) or inspect.isgeneratorfunction(form) for form in forms
        )
        self.plain = not any(
            inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms
        )
        if pool and not self.plain:
            raise TypeError(
                f"handler {name!r} is async, so it runs on the loop: only a plain `def` takes a pool"
            )
        parameters = list(signature_of(func).parameters.values())
        if len(parameters) > 1 or any(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"handler {name!r} must take one positional argument or none")
        self._parameter = parameters[0] if parameters else None
        self.request: Encoding | None = None
        self.reply: Encoding

    def prepare(self) -> None:
        """Read the annotations, once the whole module has run and their names resolve."""
        try:
            hints = typing.get_type_hints(self.func, include_extras=True)
        except NameError as error:
            raise TypeError(f"the annotations of handler {self.name!r} can't be resolved: {error}") from None
        if self._parameter:
            self.request = encoding_for(hints.get(self._parameter.name, Any))
        reply = hints.get("return", Any)
        self.reply = encoding_for(next(iter(typing.get_args(reply)), Any) if self.streams else reply)

    def describe(self, schemas: bool = False) -> report_pb2.Handler:
        return report_pb2.Handler(
            name=self.name,
            streams=self.streams,
            idempotent=self.idempotent,
            timeout=self.timeout,
            request=self.request.describe("validation" if schemas else None) if self.request else None,
            reply=self.reply.describe("serialization" if schemas else None),
            doc=inspect.getdoc(self.func) if schemas else None,
        )

    def stalled(self, call: AppCall, now: float) -> CallError | None:
        """The error for a call that has missed its `progress_timeout`, or None."""
        if self.progress_timeout and 0 < call.progressed_at < now - self.progress_timeout:
            message = (
                f"the handler's progress_timeout of {self.progress_timeout:g} s passed with no heartbeat"
            )
            return CallError("deadline_exceeded", message, retryable=self.idempotent)
        return None

    async def run(self, call: AppCall, payload: bytes) -> bytes:
        """Run the handler and return its encoded reply. A stream's items go to `call.emit` instead."""
        if self.plain:
            if self.streams:
                await self._stream_from_thread(call, payload)
                return b""
            job = call.own_offload = self.pool.threads_here().submit(self.func, self._reply, (call, payload))
            reply: bytes = await job.result
            return reply
        if not self.streams:
            return self.reply.encode(await self._start(call, payload))
        async with contextlib.aclosing(self._start(call, payload)) as items:
            paused_at = 0.0
            async for item in items:
                await call.emit(self.reply.encode(item))
                # A generator that never awaits would keep its own items, and the beats, from leaving.
                if time.monotonic() - paused_at > 0.002:
                    await asyncio.sleep(0)
                    paused_at = time.monotonic()
        return b""

    def _start(self, call: AppCall, payload: bytes) -> Any:
        # Begin before decoding, since validators are the app's code too, and may be what hangs.
        call.begin()
        if self.request is None:
            if payload.strip() not in (b"", b"null", b"{}"):
                raise RefusalError("invalid_request", f"handler {self.name} takes no argument")
            return self.func()
        if not payload and self._parameter and self._parameter.default is not self._parameter.empty:
            return self.func()
        as_json = call.headers.startswith(PROTOBUF_AS_JSON)
        return self.func((self.request.decode_json if as_json else self.request.decode)(payload))

    def _reply(self, call: AppCall, payload: bytes) -> bytes:
        return self.reply.encode(self._start(call, payload))

    async def _stream_from_thread(self, call: AppCall, payload: bytes) -> None:
        """Run a plain generator on a pool's thread, and emit its items.

        The generator keeps one thread throughout, as a SQLite connection requires. It waits while its
        reader is behind.
        """
        loop = asyncio.get_running_loop()
        threads = self.pool.threads_here()
        inbox: asyncio.Queue[bytes | asyncio.Future[Any] | None] = asyncio.Queue()  # None: the thread waits
        caught_up = threading.Semaphore(0)
        given_up = False

        def produce() -> None:
            ahead = 0
            with contextlib.closing(self._start(call, payload)) as items:
                for item in items:
                    encoded = self.reply.encode(item)
                    loop.call_soon_threadsafe(inbox.put_nowait, encoded)
                    ahead += len(encoded) + FRAME_COST
                    if ahead > _AHEAD_BYTES:
                        ahead = 0
                        loop.call_soon_threadsafe(inbox.put_nowait, None)
                        caught_up.acquire()
                    if given_up or call.ended:
                        return

        job = call.own_offload = threads.submit(self.func, produce, ())
        job.result.add_done_callback(inbox.put_nowait)
        try:
            while not isinstance(entry := await inbox.get(), asyncio.Future):
                if entry is None:
                    caught_up.release()
                else:
                    await call.emit(entry)
            entry.result()
        finally:
            given_up = True
            caught_up.release()
            job.result.cancel()
