"""A call, as a door holds it: submit it, read its answer, and close it."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import NamedTuple, Protocol

from app_protos import link_pb2 as wire
from app_protos.errors import CallError, format_call_id
from app_protos.formats.web_request import Request
from app_protos.transport.link import FRAME_COST, Link
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.observations import Fate
from app_supervisor.routing.calls.buffer import Buffer, Holder
from app_supervisor.routing.calls.endpoint import Endpoint
from app_supervisor.routing.calls.flow import Flow
from app_supervisor.routing.calls.phases import ANSWERED, NEXT_PHASES, CallPhase

# Call numbers start far above those of a worker's own requests to the front. The random part keeps call ids
# from repeating across fronts.
_numbers = itertools.count(1 << 62 | secrets.randbits(30) << 32)


def new_call_id() -> str:
    """Return an id for a request that is answered without becoming a call."""
    return format_call_id(next(_numbers))


def parse_timeout(header: str | bytes) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(header)) < 1e9:
            return seconds
    raise CallError("invalid_request", "Call-Timeout must be a positive number of seconds, such as 2.5")


class CallKind(Enum):
    UNARY = auto()  # to a handler, from a caller that takes one reply
    STREAM = auto()  # to a handler, from a caller that takes one reply or a stream
    HTTP = auto()  # to a hosted web app; it has a `request`, and no handler
    WEBSOCKET = auto()  # to a hosted web app, as for HTTP
    ACTIVITY = auto()  # from Temporal, to an activity or a handler; its payload is an ActivityTask
    RPC = auto()  # to a method of a gRPC servicer
    PROBE = auto()  # only waits until the app's handlers are known


# For the path of every call, as in `phases.py`.
HTTP, STREAM, ACTIVITY, RPC, PROBE = (
    CallKind.HTTP,
    CallKind.STREAM,
    CallKind.ACTIVITY,
    CallKind.RPC,
    CallKind.PROBE,
)


@dataclass(slots=True)
class Head:
    """How a hosted app's response begins."""

    status: int
    headers: bytes
    subprotocol: str


@dataclass(slots=True)
class ServicerPart:
    """What only a call to a gRPC servicer has."""

    peer: wire.Rpc
    on_head: Callable[[bytes], None] | None = None  # gets the initial metadata
    trailers: bytes | None = None  # its metadata, if it gave its status itself


class Disconnect(NamedTuple):
    """How a call's client went away, while the call goes on."""

    code: int
    reason: bytes

    def send(self, link: Link, number: int) -> None:
        link.send(number, wire.DISCONNECT, self.reason, status=self.code)


class Deadline:
    """When a call times out. `deadlines.py` sets it."""

    at: float = 0.0  # on the monotonic clock; 0 means never
    limit: float = 0.0  # the timeout, in seconds, from which `at` was set
    until_first: bool = False  # it ends with the first item
    timer: asyncio.TimerHandle | None = None


class CallQueue(Protocol):
    """An app's queue, as a call and its lane see it."""

    name: str
    settings: AppSettings
    timeout: float
    buffer: Buffer

    def cancel(self, call: "Call", error: CallError | None = None) -> None: ...
    def on_client_disconnect(self, call: "Call") -> None: ...
    def on_first_item(self, call: "Call") -> None: ...
    def finish(self, call: "Call", error: CallError | None) -> None: ...
    def requeue(self, call: "Call") -> None: ...
    def free_place(self, call: "Call") -> None: ...
    def reading(self, call: "Call") -> contextlib.AbstractContextManager[None]: ...
    def on_left_worker(self, call: "Call") -> None: ...


class CallLane(Protocol):
    """A call's lane, as the call and its queue see it."""

    link: Link
    pid: int

    def cancel(self, call: "Call") -> None: ...
    def has_started(self, call: "Call") -> bool: ...
    def is_late(self, now: float) -> bool: ...


@dataclass(slots=True, eq=False, repr=False)
class Call(Holder):
    """One request, from its door to its answer. Pass the fields up to `timeout`, and set the others later."""

    kind: CallKind
    handler: str
    payload: bytes
    headers: bytes
    key: str = ""
    timeout: float = 0  # the caller's own
    number: int = field(init=False, default_factory=_numbers.__next__)
    arrived: float = field(init=False, default_factory=monotonic)

    # Optional fields that the door sets.
    door: str = ""  # "http", "grpc", "temporal" or "admin"
    method: str = ""  # for the access log, if it is not the door's usual one
    client: str = ""  # the peer's address
    client_port: int = 0
    real_client: str = ""  # the address for which the peer calls, if it is a trusted proxy
    last_pids: dict[str, int] | None = None  # its connection's last worker in each app, to prefer again
    request: Request | None = None  # to a web app
    path: bytes = b""  # that request's path, decoded and without its root path
    rpc: ServicerPart | None = None
    more_body: bool = False  # its client has more to send
    is_health_check: bool = False
    on_change: Callable[[], None] | None = None  # for a door that has no task for each call

    # Routing state.
    phase: CallPhase = CallPhase.NEW  # only `enter` writes this and `done`
    done: bool = False  # its phase is an answered one; its work may still be running
    queue: CallQueue = field(init=False)
    endpoint: Endpoint | None = None
    configured_timeout: float = 0.0  # the timeout that its handler or `timeouts` gives
    deadline: Deadline = field(default_factory=Deadline)
    has_place: bool = False  # it counts towards max_calls; only `Admission` writes this
    lane: CallLane | None = None
    slot: int = 0  # its index in the worker's slate
    window: int = 0  # how many bytes the worker may send ahead of the reader
    ran_before: bool = False  # a worker started it, and then died or was a trial that declined it
    client_disconnect: Disconnect | None = None

    # Times on the monotonic clock; 0 means that the event has not happened.
    heard_at: float = 0.0  # when more of its request last came, if it did not come all at once
    sent_at: float = 0.0  # a heartbeat, an upload or an item sets this again
    began_at: float = 0.0  # when its first item came
    stranded_at: float = 0.0
    blocking_since: float = 0.0  # when, being stranded, it began to keep another call from its key

    # The answer.
    fate: Fate = Fate.WAITING  # for hang detection; a stream may succeed and go on
    error: CallError | None = None
    pause: float = 0.0  # seconds to wait before the caller is told of `error`
    reply: bytes = b""
    head: Head | None = None
    close_code: int = 0  # a WebSocket's
    progress: bytes = b""

    _flow: Flow | None = None
    _waiter: asyncio.Future[None] | None = None

    def enter(self, phase: CallPhase) -> None:
        assert phase in NEXT_PHASES[self.phase], f"a call can't go from {self.phase.name} to {phase.name}"
        self.phase = phase
        self.done = phase >= ANSWERED

    @property
    def credit(self) -> int:
        """How many more bytes the client may upload."""
        return self._flow.credit if self._flow else 0

    @property
    def call_id(self) -> str:
        return format_call_id(self.number)

    @property
    def name(self) -> str:
        """The name of the call's handler or HTTP route, or "" if the app has no such endpoint."""
        return self.endpoint.name if self.endpoint else ""

    @property
    def may_run_again(self) -> bool:
        return bool(self.endpoint and self.endpoint.idempotent and not self.ran_before and not self.began_at)

    @property
    def awaits_client(self) -> bool:
        """Whether the call is waiting for its client, to send more of the body or to read the response."""
        if self.granted or (self.more_body and self.credit > 0):
            return True
        return bool(self._flow and (self._flow.unread_size or self._flow.taken_size))

    @property
    def is_wanted(self) -> bool:
        """Whether the call still has useful work: it is unanswered, or its background task is running."""
        return not self.done or self.phase is CallPhase.BACKGROUND

    # For the door.

    def changed(self) -> asyncio.Future[None]:
        """Return a future that resolves at the call's next change. Only one task may wait at a time."""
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
        """Wait for items and return them, or [] at the end of the stream.

        Each call returns the credit for the previous batch, so write that batch first.
        """
        self.return_credit()
        while not self.has_items and not self.done:
            await self.changed()
        if not self.has_items and self.error:
            raise self.error
        return self.take_items()

    @property
    def has_items(self) -> bool:
        return bool(self._flow and self._flow.unread)

    def take_items(self) -> list[bytes | str]:
        """Return the items that have arrived, without waiting. Call `return_credit` once they are written."""
        return self._flow.take() if self._flow else []

    def return_credit(self) -> None:
        if (flow := self._flow) is None:
            return
        size, granted = flow.taken_size, self.granted if flow.is_large_taken else 0
        flow.finish_writing()
        if self.held:
            self.queue.buffer.release(self, size + granted, granted)
        if flow.written_size > self.window // 4 and self.lane and not self.done:
            self.lane.link.send(self.number, wire.CREDIT, size=flow.written_size)
            flow.written_size = 0

    async def invited(self) -> bool:
        """Wait until the app wants more from its client. Returns False if the call has ended."""
        flow = self._open_flow()
        while flow.credit <= 0 and not self.done:
            flow.uploader = asyncio.get_running_loop().create_future()
            await flow.uploader
        return not self.done

    def on_input(self) -> None:
        """Note that more of the request has come. The app's limits don't count the time that it takes."""
        self.heard_at = monotonic()
        if self.deadline.until_first and self.deadline.at:
            self.count_from_last_input()

    def count_from_last_input(self) -> None:
        """Move the deadline, though not past the caller's own."""
        self.deadline.at = self.heard_at + self.deadline.limit
        if self.timeout:
            self.deadline.at = min(self.deadline.at, self.arrived + self.timeout)

    def upload(self, payload: bytes, more_body: bool = False, text: bool = False) -> None:
        if self.lane and not self.done:
            self._open_flow().credit -= len(payload) + FRAME_COST
            self.on_input()
            self.more_body = more_body
            if self.kind is not CallKind.WEBSOCKET:  # its client may go on sending to an app that is stuck
                self.sent_at = self.heard_at
            frame = self.lane.link.send(self.number, wire.DATA, payload)
            frame.deadline, frame.more_body, frame.text = self.deadline.at, more_body, text

    def disconnect(self, code: int = 0, reason: str = "") -> None:
        """Tell a hosted app that its client has gone.

        The call goes on, since the app decides how to react.
        """
        if not self.client_disconnect:
            self.client_disconnect = Disconnect(code, reason.encode())
            if self.lane and not self.done:
                self.client_disconnect.send(self.lane.link, self.number)
                self.queue.on_client_disconnect(self)

    def close(self) -> None:
        """Release the call's buffer space, and cancel it if it has no answer yet.

        The door calls this last.
        """
        if not self.done:
            self.queue.cancel(self)
        if self.held:
            self.queue.buffer.release(self, self.held, self.granted)

    # For its queue and its lane.

    def add_item(self, item: bytes | str, size: int) -> None:
        flow = self._open_flow()
        self.queue.buffer.hold(self, flow.add(item, size, self.window))
        if len(flow.unread) == 1:
            self.wake()

    def add_credit(self, size: int) -> None:
        self._open_flow().credit += size
        self.wake()

    def drop_payload(self) -> None:
        """Free the request's payload, once the call can no longer be sent to another worker."""
        if self.held and self.payload:
            self.queue.buffer.release(self, len(self.payload))
        self.payload = b""

    def on_grant(self) -> None:
        if self.lane:
            self.lane.link.send(self.number, wire.GRANT)

    def wake(self) -> None:
        if self.on_change:
            self.on_change()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if self._flow and self._flow.uploader and not self._flow.uploader.done():
            self._flow.uploader.set_result(None)

    def _open_flow(self) -> Flow:
        if self._flow is None:
            self._flow = Flow()
        return self._flow
