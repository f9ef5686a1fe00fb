"""What both doors do for a call: admit its bytes before they are read, and deliver its answer."""

from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from app_protos.errors import CallError, format_call_id
from app_protos.transport import turns
from app_supervisor.doors.net.exchange import Exchange
from app_supervisor.reporting.log.access_log import AccessLog
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.buffer import Holder
from app_supervisor.routing.calls.call import Call, new_call_id

E = TypeVar("E", bound=Exchange)

SMALL = 64 << 10  # a body that any connection may hold without asking
_ITEMS_A_STEP = 96
_LARGEST_WINDOW = 4 << 20
_FAST_PIECE = 16 << 10


class Reservation(Holder):
    """The room in an app's buffer for what one client is sending. Use it with `with`, or call `free`.

    Each method that asks for room raises CallError if the app has none, or if the size is past max_message.
    """

    def __init__(self, exchange: Exchange, queue: AppQueue) -> None:
        super().__init__()
        self.queue = queue
        self._exchange = exchange
        self._window = 0  # the part of `held` for what may arrive while nobody reads
        exchange.app, exchange.patience, exchange.connection.group = queue.name, queue.timeout, queue

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def free(self) -> None:
        self._window = 0
        self.hold(0)

    def hold(self, size: int) -> None:
        """Reserve `size` bytes, in place of the previous reservation."""
        buffer, more = self.queue.buffer, self._window + size - self.held
        if more > 0:
            if error := buffer.check_room(more):
                raise error
            buffer.hold(self, more)
        elif more:
            buffer.release(self, -more)

    def check_size(self, size: int) -> None:
        if size > self.queue.settings.max_message:
            raise self.queue.admission.too_large()

    def expect_payload(self, size: int, envelope: int = 0) -> None:
        """Reserve room for a whole payload or message. Up to `envelope` bytes of it may be other fields."""
        self.check_size(size - envelope)
        self.hold(size)
        if not self._window:  # a stream's window outlasts its message, so only `speed_up` widens that
            self._exchange.widen(min(size + 64, _LARGEST_WINDOW))

    def open_stream(self) -> None:
        """Reserve one window, for a body or messages that are read only as fast as the app takes them."""
        self._window = self._exchange.window
        self.hold(0)

    def speed_up(self, call: Call, size: int) -> None:
        """Widen the stream's window if its latest piece, of `size` bytes, is large and there is room."""
        more = call.window - self._window
        if size >= _FAST_PIECE and self._window and more > 0 and self.queue.buffer.has_room(more):
            self.queue.buffer.hold(self, more)
            self._window = call.window
            self._exchange.widen(call.window)


def submit(exchange: Exchange, queue: AppQueue, call: Call, refusal: CallError | None = None) -> None:
    """Submit `call`, or answer it with `refusal`. From then on, closing the exchange closes the call."""
    connection = exchange.connection
    call.client, call.client_port = connection.client
    connection.group = queue
    exchange.patience, exchange.call_id = queue.timeout, format_call_id(call.number).encode()
    exchange.on_close, exchange.call, exchange.silent_callers = call.close, call, queue.silent_callers
    call.heard_at = exchange.heard_at
    if refusal:
        queue.refuse(call, refusal)
    else:
        queue.submit(call)
    if not call.done:
        exchange.admitted()


def deliver(
    exchange: E,
    call: Call,
    whole: Callable[[E, Call], None],
    stream: Callable[[E, Call], Coroutine[Any, Any, None]],
) -> None:
    """Pass on a submitted call's answer: with `whole` if it comes in one piece, and otherwise with `stream`.

    Only a stream gets a task. An error that comes before any of the answer goes to the exchange's `fail`.
    """

    def on_change() -> None:
        if call.began_at:
            call.on_change = None
            exchange.run(stream(exchange, call))
        elif call.done:
            call.on_change = None
            if exchange.closed:
                return
            if call.pause:
                exchange.run(call.begun())  # waits out the pause, and then raises the error
            elif call.error:
                exchange.fail(call.error)
            else:
                try:
                    whole(exchange, call)
                except Exception as error:  # if it propagated, it would break the link and so end the worker
                    exchange.fail(error)

    call.on_change = on_change
    if call.done:
        on_change()


async def write_items(exchange: Exchange, call: Call, write: Callable[[list[Any]], None]) -> None:
    """Write a stream's items in turns, as fast as its client reads. Raises the call's error at the end."""
    with call.queue.reading(call):
        while items := await call.items():
            while items:
                await turns.wait(exchange.connection.group)
                write(items[:_ITEMS_A_STEP])
                del items[:_ITEMS_A_STEP]
            await exchange.drained()


def name_refusal(exchange: Exchange, error: CallError, method: str, status: int | str) -> None:
    """Give an error, and its exchange, the call's id.

    A request that never became a call gets a new one, and its line in the access log.
    """
    error.call_id = error.call_id or exchange.call_id.decode()
    if not error.call_id:
        error.call_id = new_call_id()
        exchange.connection.group = "refused"  # so that a flood of these shares no turns with real calls
        if access_log := AccessLog.current:
            access_log.refused(
                exchange.app, method, status, error, exchange.target, exchange.connection.client[0]
            )
    exchange.call_id = error.call_id.encode()
