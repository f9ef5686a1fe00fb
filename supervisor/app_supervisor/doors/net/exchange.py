"""One request and its response, whichever version of HTTP carries them."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from email.utils import formatdate
from time import monotonic
from typing import Any

from app_protos.errors import CallError
from app_protos.formats.headers import Headers
from app_supervisor.doors.net.client_watch import ClientWatch

log = logging.getLogger("app_supervisor")

Serve = Callable[[Any], None]
"""A door's entry point. It gets each exchange, with as much body as has arrived, and must not block."""

_MOST_PIECES = 64


@functools.lru_cache(1)
def _date_at(second: float) -> bytes:
    return formatdate(second, usegmt=True).encode()


def date() -> bytes:
    return _date_at(time.time() // 1)


def content_length(given: dict[bytes, bytes]) -> int | None:
    """Return the Content-Length, if any.

    The parsers check that it fits 64 bits, but they allow any number of leading zeros, so only the last 20
    digits are read.
    """
    return int(given[b"content-length"][-20:]) if b"content-length" in given else None


@dataclass(slots=True, eq=False, repr=False)
class Exchange(ClientWatch):
    """A request and its response.

    It is `closed` once the response has left or the client has gone, and writing then does nothing.
    """

    # The request. Header names are in lower case.
    method: bytes = b""
    target: bytes = b""
    version: str = "1.1"
    headers: Headers = field(init=False)
    malformed: CallError | None = None  # why it can't be understood
    complete: bool = False  # all of its body has arrived
    unread: int = 0
    heard_at: float = 0.0  # when more of its body last came, if `read` had to wait for that
    window: int = 0  # how much unread body it can hold, beyond what its connection always may
    asks_for_websocket: bool = False

    # Set by the door.
    app: str = ""  # set only once the app is known to exist
    call_id: bytes = b""
    body_patience: float = 0  # in place of `patience`, for the wait for more of the body
    pending: bool = True  # it may yet become a call, so a drain waits for it
    on_error: Callable[[Any, CallError], None] = field(init=False)
    on_close: Callable[[], None] | None = None

    started: bool = False  # the response has begun
    ended: bool = False
    closed: bool = False

    _pieces: list[bytes] | None = None
    _discards: bool = False
    _invited: bool = False
    _reader: asyncio.Future[None] | None = None
    _writer: asyncio.Future[None] | None = None
    _tasks: tuple[asyncio.Task[None], ...] = ()

    # The request's body.

    def take(self) -> bytes:
        """Return the body that has arrived since the last `take`, and let the client send as much again."""
        if not self._pieces:
            return b""
        data, self._pieces, self.unread = b"".join(self._pieces), None, 0
        self._acknowledge(len(data))
        return data

    async def read(self, may_idle: bool = False) -> bytes:
        """Wait for more of the body, and return it. Returns b"" at the end of the body.

        Raises CallError if the body is malformed, or, unless it `may_idle`, if it has stopped arriving.
        """
        while not (self._pieces or self.complete or self.malformed):
            if not self._invited and not self.started:
                self._invited = True
                if any(
                    name == b"expect" and value.lower() == b"100-continue" for name, value in self.headers
                ):
                    self._send_continue()
            await self._wait_for_body(None if may_idle else self.body_patience or self.patience)
        if self.malformed:
            raise self.malformed
        return self.take()

    async def _wait_for_body(self, seconds: float | None) -> None:
        if seconds is None:
            self.check_output()
        self._reader, began = self.connection.loop.create_future(), monotonic()
        try:
            async with asyncio.timeout(seconds):
                await self._reader
        except TimeoutError:
            if self._behind_at < began:  # otherwise it may be reading the reply before it sends more
                message = f"the timeout of {seconds:.3g} s passed with the request's body unfinished"
                raise CallError("deadline_exceeded", message) from None
        else:
            self.heard_at = self._moved_at = monotonic()
            if self.call:
                self.call.on_input()

    def discard_body(self) -> None:
        self._discards = True
        self.take()

    def widen(self, window: int) -> None:
        """Let the client send this far ahead of `take`."""

    # The response.

    def start(self, status: int, headers: Headers) -> None:
        """Set the response's head, which is sent with the next `write` or `end`. Names are in lower case."""
        raise NotImplementedError

    def write(self, data: bytes) -> None:
        """Queue part of the response's body without waiting. Await `drained` before writing more."""
        raise NotImplementedError

    def end(self, data: bytes = b"") -> None:
        raise NotImplementedError

    @property
    def takes_raw_bytes(self) -> bool:
        """Whether the body's next bytes may go straight to the socket. Add those to its `written`."""
        return False

    def cut(self) -> None:
        """Abort the response, in a way that tells the client that it is incomplete."""
        raise NotImplementedError

    async def drained(self) -> None:
        """Wait until what was written has left. That has no time limit, but see `evict`."""
        while self._is_backed_up() and not self.closed:
            self._writer = self.connection.loop.create_future()
            await self._writer

    # Tasks and errors.

    @property
    def is_dispensable(self) -> bool:
        """Whether to cut it if its connection's descriptor is needed. A half-sent request is no call yet."""
        return (self.pending and not self.started) or self.silent_for() >= self.patience

    def admitted(self) -> None:
        """Note that the request has become a call, so that its app's caps now cover it."""
        self.pending = False

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a task that is cancelled when the exchange closes. What it raises goes to `fail`."""
        task = self.connection.loop.create_task(work)
        task.add_done_callback(self._task_ended)
        self._tasks += (task,)
        if self.closed:
            task.cancel()

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, CallError):
            log.error("a request failed in the front", exc_info=error)
            error = CallError("front_error", "the front failed; see its log", code="INTERNAL")
        if not self.ended and not self.closed:
            self.on_error(self, error.with_traceback(None))

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks = tuple(other for other in self._tasks if other is not task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    # For its driver.

    def serve_with(self, serve: Serve) -> None:
        try:
            serve(self)
        except Exception as error:
            self.fail(error)

    def add_body(self, data: bytes, complete: bool) -> None:
        self.complete = complete
        if self._discards:
            self._acknowledge(len(data))
        elif data:
            self.unread += len(data)
            if self._pieces is None:
                self._pieces = [data]
            elif len(self._pieces) < _MOST_PIECES:
                self._pieces.append(data)
            else:  # many tiny pieces would take far more memory than their bytes
                self._pieces = [b"".join([*self._pieces, data])]
        if self._reader:
            _wake(self._reader)

    def check_output(self) -> None:
        """Call this after output was written, or may have drained."""
        if not self._is_backed_up():
            _wake(self._writer)
        if self._is_quiet:
            self._stop_watching()
        if not self._watch and not self.closed:
            self._moved_at = monotonic()
            self._watch_client()

    def finish(self) -> None:
        if self.closed:
            return
        self.closed = self._discards = True
        self.pending = False
        if self._watch:
            self._stop_watching()
        self.call = None
        if self._tasks:
            for task in self._tasks:
                task.cancel()
            self._tasks = ()
        if on_close := self.on_close:
            self.on_close = None
            on_close()
        if self._pieces:
            self.take()

    def _acknowledge(self, size: int) -> None:
        raise NotImplementedError

    def _send_continue(self) -> None:
        raise NotImplementedError


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
