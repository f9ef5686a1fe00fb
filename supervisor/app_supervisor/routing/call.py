"""A call, as a door holds it: submit it, read its answer, and close it."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from app_protos import link_pb2 as wire
from app_protos.errors import CallError, format_call_id
from app_protos.link import FRAME_COST

if TYPE_CHECKING:
    from app_supervisor.routing.lane import Lane, Target
    from app_supervisor.routing.route import Route

# Far above the numbers that a worker's own questions use, and unlike any other run's.
_numbers = itertools.count(1 << 62 | secrets.randbits(30) << 32)


def parse_timeout(header: str | bytes) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(header)) < 1e9:
            return seconds
    raise CallError("invalid_request", "Call-Timeout must be a positive number of seconds, such as 2.5")


class Head(NamedTuple):
    """How an ASGI response begins."""

    status: int
    headers: bytes
    subprotocol: str


class Call:
    """The defaults live in the class, so that a small unary call sets only what it uses."""

    # What the door asks. An ASGI call has a `request`, and no handler.
    request: wire.Request | None = None
    more_body = False
    takes_stream = True
    probe = False  # only waits until the app's handlers are known
    on_progress: Callable[[bytes], None] | None = None

    # Where it is.
    route: "Route"
    target: "Target | None" = None
    lane: "Lane | None" = None
    slot = 0
    ran_before = False
    span: Any = None

    # Its deadline. `limit` is the number of seconds that gave it.
    limit = 0.0
    deadline = 0.0
    until_first = False
    timer: asyncio.TimerHandle | None = None

    # Its answer.
    done = False
    error: CallError | None = None
    pause = 0.0  # before its caller hears of that error
    reply = b""
    head: Head | None = None
    close_code = 0  # a WebSocket's
    began_at = 0.0  # when its first item came
    progress = b""

    # What goes on in the worker after the answer: wanted work, or since when only strands.
    working = False
    stuck_since = 0.0
    blocking_since = 0.0  # since when that has kept another call from its key

    # Flow control. `held` is all that it has on its route's account.
    held = 0
    window = 0
    granted = 0
    credit = 0  # for what the client uploads
    left: tuple[int, bytes] | None = None  # an ASGI client has gone, with this code and reason
    _unread = _reading = _owed = 0
    _large_unread = _large_reading = False
    _items: list[bytes | str] | None = None
    _waiter: asyncio.Future[None] | None = None
    _uploader: asyncio.Future[None] | None = None

    def __init__(
        self, handler: str, payload: bytes, headers: bytes, key: str = "", timeout: float = 0
    ) -> None:
        self.number = next(_numbers)
        self.arrived = monotonic()
        self.handler = handler
        self.payload = payload
        self.headers = headers
        self.key = key
        self.timeout = timeout

    @property
    def call_id(self) -> str:
        return format_call_id(self.number)

    @property
    def may_run_again(self) -> bool:
        return bool(self.target and self.target.idempotent and not self.ran_before and not self.began_at)

    # For the door.

    def changed(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def begun(self) -> None:
        """Wait for the answer or its first part. Raises the call's error if that comes first."""
        while not (self.done or self.began_at):
            await self.changed()
        if self.error and not self.began_at:
            if self.pause:
                await asyncio.sleep(self.pause)
            raise self.error

    async def items(self) -> list[bytes | str]:
        """What has arrived, or nothing at the end. To ask again is to say that the last were written."""
        self._return_credit()
        while not self._items and not self.done:
            await self.changed()
        if not self._items and self.error:
            raise self.error
        items, self._items = self._items or [], None
        self._reading, self._unread = self._unread, 0
        self._large_reading, self._large_unread = self._large_unread, False
        return items

    async def invited(self) -> bool:
        """Wait until the app wants more from its client. False if it never will."""
        while self.credit <= 0 and not self.done:
            self._uploader = asyncio.get_running_loop().create_future()
            await self._uploader
        return not self.done

    def upload(self, payload: bytes, **fields: bool) -> None:
        if self.lane and not self.done:
            self.credit -= len(payload) + FRAME_COST
            self.deadline = self.deadline and monotonic() + self.limit
            self.lane.link.send(self.number, wire.DATA, payload, deadline=self.deadline, **fields)

    def disconnect(self, code: int = 0, reason: str = "") -> None:
        """An ASGI client has gone. Its call goes on, since only the app knows what that should mean."""
        if not self.left:
            self.left = (code, reason.encode())
            if self.lane and not self.done:
                self.lane.link.send(self.number, wire.DISCONNECT, self.left[1], status=code)

    def close(self) -> None:
        """The door is finished with it. If it has no answer yet, this cancels it."""
        if not self.done:
            self.route.cancel(self)
        if self.held:
            self.route.release_bytes(self, self.held, self.granted)

    # For its route and its lane.

    def add_item(self, item: bytes | str, size: int) -> None:
        if self._items is None:
            self._items = []
            self.wake()
        self._items.append(item)
        if size > self.window:  # on the account since its grant
            self._large_unread = True
        else:
            self._unread += size + FRAME_COST
            self.held += size + FRAME_COST
            self.route.buffered += size + FRAME_COST

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if self._uploader is not None and not self._uploader.done():
            self._uploader.set_result(None)

    def _return_credit(self) -> None:
        granted = self.granted if self._large_reading else 0
        if self.held:
            self.route.release_bytes(self, self._reading + granted, granted)
        self._owed += self._reading
        self._reading, self._large_reading = 0, False
        if self._owed > self.window // 4 and self.lane and not self.done:
            self.lane.link.send(self.number, wire.CREDIT, size=self._owed)
            self._owed = 0
