"""Call an app's handlers in a unit test, with lifespan, pools and context, and no supervisor."""

import asyncio
import itertools
import math
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

from app_protos import payloads
from app_protos.errors import CallError
from app_protos.formats import headers
from app_worker import lifespan
from app_worker.app import App
from app_worker.app_call import AppCall, current_call
from app_worker.app_parts.background import BackgroundTasks
from app_worker.app_parts.handler import Handler
from app_worker.threads.loop import Loop
from app_worker.threads.pool import Pools

_numbers = itertools.count(1)


class _TestCall(AppCall):
    items: queue.SimpleQueue[bytes | None]

    def begin(self) -> None:
        self.progressed_at = time.monotonic()

    async def emit(self, item: bytes) -> None:
        self.items.put(item)
        self.progressed_at = math.inf
        while self.items.qsize() > 1024:  # the test's pace holds the handler back, as a reader's does
            await asyncio.sleep(0.001)
        self.progressed_at = time.monotonic()


class TestClient:
    """Calls an app's handlers in this process.

    A `with` block runs the lifespan and background tasks. Outside one, each call starts and stops them.

    Payloads are encoded and checked as they are in production. A handler's exception is raised as it is; a
    refusal or a timeout is a CallError with the reason that a caller would get.
    """

    __test__ = False  # not for pytest to collect

    def __init__(
        self,
        app: App,
        *,
        name: str = "app",
        threads: int = 8,
        pools: Mapping[str, int] | None = None,
        max_offloads: int = 0,
    ) -> None:
        self._app = app
        self._name = name
        self._limits = (threads, dict(pools or {}), max_offloads)
        self._loop: Loop | None = None
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            loop = self._loop = Loop(Pools(self._name, *self._limits))
            stack.callback(setattr, self, "_loop", None)
            stack.callback(loop.close)
            thread = threading.Thread(target=loop.run_forever, name=f"{self._name}-loop", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            stack.callback(loop.call_soon_threadsafe, loop.pools.shut_down)
            started: queue.SimpleQueue[None] = queue.SimpleQueue()
            stop = asyncio.Event()
            lifespan_run = asyncio.run_coroutine_threadsafe(self._run_lifespan(started, stop), loop)
            lifespan_run.add_done_callback(lambda _: started.put(None))
            started.get()
            if lifespan_run.done():
                lifespan_run.result()
            stack.callback(lifespan_run.result)
            stack.callback(loop.call_soon_threadsafe, stop.set)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    async def _run_lifespan(self, started: queue.SimpleQueue[None], stop: asyncio.Event) -> None:
        # One task enters and leaves the lifespan, as task groups inside it require.
        background = BackgroundTasks(self._name)
        async with (
            lifespan.running(self._app) as (self._state, _),
            background.running(self._app.background_tasks.values(), self._state),
        ):
            started.put(None)
            await stop.wait()

    def call(
        self,
        handler: str,
        request: object = None,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str | bytes] | None = None,
        response_type: Any = None,
    ) -> Any:
        """The reply, decoded as `Client.call` decodes it. For a stream, a list of its items."""
        items = list(
            self.stream(handler, request, timeout=timeout, metadata=metadata, response_type=response_type)
        )
        return items if self._app.handlers[handler].streams else items[0]

    def stream(
        self,
        handler: str,
        request: object = None,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str | bytes] | None = None,
        response_type: Any = None,
    ) -> Iterator[Any]:
        """Yield a stream's decoded items, or the one reply. Closing the iterator cancels the call."""
        found = self._app.handlers.get(handler)
        if found is None:
            raise CallError("unknown_handler", f"the app has no handler {handler!r}")
        with ExitStack() as stack:
            if self._loop is None:
                stack.enter_context(self)
            assert self._loop is not None
            limit = min(filter(None, (timeout, found.timeout)), default=None)
            packed = headers.pack_metadata((name.lower(), value) for name, value in (metadata or {}).items())
            deadline = time.monotonic() + limit if limit else 0
            call = _TestCall(self._name, handler, handler, next(_numbers), packed, self._state, deadline)
            call.items = queue.SimpleQueue()
            outcome = asyncio.run_coroutine_threadsafe(
                _run(found, call, payloads.encode(request)), self._loop
            )
            stack.callback(outcome.cancel)
            outcome.add_done_callback(lambda _: call.items.put(None))
            while (item := call.items.get()) is not None:
                yield payloads.decode(item, found.reply.kind, response_type)
            reply = outcome.result()
            if not found.streams:
                yield payloads.decode(reply, found.reply.kind, response_type)


async def _run(handler: Handler, call: AppCall, payload: bytes) -> bytes:
    current_call.set(call)
    task = asyncio.create_task(handler.run(call, payload))
    try:
        while not (await asyncio.wait([task], timeout=0.01))[0]:
            now = time.monotonic()
            if 0 < call.deadline < now:
                raise CallError("deadline_exceeded", "the timeout passed", retryable=handler.idempotent)
            if error := handler.stalled(call, now):
                raise error
        return task.result()
    finally:
        call.ended = True
        call.cancelled = task.cancel()
