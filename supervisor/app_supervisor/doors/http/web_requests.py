"""Carry a hosted web app's requests and responses between the HTTP door and the link."""

import asyncio
import logging
from functools import partial

from app_protos.errors import CallError
from app_protos.formats import headers
from app_protos.formats.headers import Headers
from app_protos.transport.link import BATCH_BYTES
from app_supervisor.doors import delivery
from app_supervisor.doors.delivery import SMALL, Reservation
from app_supervisor.doors.http.spooled_body import SpooledBody
from app_supervisor.doors.net.exchange import Exchange, content_length
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls import deadlines
from app_supervisor.routing.calls.call import Call, Head

log = logging.getLogger("app_supervisor")

# These tasks may outlive their exchanges, and end with their calls.
_spooling: set[asyncio.Task[None]] = set()


def relay(exchange: Exchange, queue: AppQueue, call: Call, given: dict[bytes, bytes]) -> None:
    length = exchange.unread if exchange.complete else content_length(given)
    if (length or exchange.unread) > queue.settings.max_body:
        _submit(exchange, queue, call, _too_large(queue))
    elif exchange.complete:
        call.payload = exchange.take()
        _submit(exchange, queue, call)
    else:
        exchange.body_patience = deadlines.path_timeout(call.path, queue.settings.timeouts)
        if length is not None and length <= SMALL and b"expect" not in given:
            exchange.run(_read_small_body(exchange, queue, call, length))
        elif queue.catalog and queue.catalog.is_wsgi and not queue.admission.closed:
            _start_spooling(exchange, queue, call, length)
        else:
            exchange.run(_upload(exchange, queue, call))


def _submit(exchange: Exchange, queue: AppQueue, call: Call, refusal: CallError | None = None) -> None:
    delivery.submit(exchange, queue, call, refusal)
    exchange.on_close = partial(leave, call)
    delivery.deliver(exchange, call, send_whole, send_stream)
    if exchange.closed:
        leave(call)


async def _read_small_body(exchange: Exchange, queue: AppQueue, call: Call, length: int) -> None:
    """Read a small body whole, so that it goes to the worker in one frame with its request."""
    try:
        with Reservation(exchange, queue) as reservation:
            reservation.hold(length)
            while piece := await exchange.read():
                call.payload += piece
    except CallError as error:
        _submit(exchange, queue, call, error)
    else:
        _submit(exchange, queue, call)


async def _upload(exchange: Exchange, queue: AppQueue, call: Call) -> None:
    """Stream the body to the app.

    Nothing is read until the app asks, so that a call that never started can still go to another worker.
    """
    with Reservation(exchange, queue) as reservation:
        try:
            reservation.open_stream()
        except CallError as error:
            _submit(exchange, queue, call, error)
            return
        call.more_body, total = True, 0

        def pass_on(piece: bytes) -> None:
            nonlocal total
            total += len(piece)
            if total > queue.settings.max_body:
                queue.cancel(call, _too_large(queue))
            call.upload(piece, more_body=not exchange.complete)

        def on_close() -> None:
            """A client that sent all of its request and then left is served, whatever its body's size."""
            if exchange.complete and call.more_body and not call.done:
                rest = exchange.take()
                if not total:  # the call may yet go to another worker, which then needs all of it
                    queue.buffer.hold(call, len(rest))
                    call.payload = rest
                pass_on(rest)
                call.more_body = False
            leave(call)

        _submit(exchange, queue, call)
        exchange.on_close = on_close
        try:
            while call.more_body and await call.invited():
                pass_on(piece := await exchange.read())
                reservation.speed_up(call, len(piece))
        except CallError as error:
            queue.cancel(call, error.with_traceback(None))
        if call.more_body:  # it was answered early, and its client may read nothing until it has sent all
            exchange.discard_body()


def _start_spooling(exchange: Exchange, queue: AppQueue, call: Call, length: int | None) -> None:
    """Take in a WSGI request's whole body first. It is served even if its client then leaves."""
    last_piece = bytearray()

    def on_close() -> None:
        if exchange.complete:
            last_piece.extend(exchange.take())
        else:
            task.cancel()

    def on_done(task: asyncio.Task[None]) -> None:
        _spooling.discard(task)
        if not task.cancelled() and (error := task.exception()):
            exchange.fail(error)

    exchange.on_close = on_close
    task = asyncio.create_task(_spool(exchange, queue, call, length, last_piece))
    _spooling.add(task)
    task.add_done_callback(on_done)


async def _spool(
    exchange: Exchange, queue: AppQueue, call: Call, length: int | None, last_piece: bytearray
) -> None:
    window = queue.buffer.window(len(queue.calls) + len(_spooling))
    with SpooledBody(queue, window) as body:
        try:
            with Reservation(exchange, queue) as reservation:
                body.check_room(length or 0)
                reservation.open_stream()
                call.window, is_last = window, False
                while not is_last:
                    piece, is_last = await exchange.read(), exchange.complete
                    if body.size + len(piece := piece + last_piece) > queue.settings.max_body:
                        raise _too_large(queue)
                    reservation.speed_up(call, len(piece))
                    await body.add(piece, is_last)
                    reservation.hold(body.held)
        except CallError as error:
            exchange.discard_body()
            _submit(exchange, queue, call, error.with_traceback(None))
            return
        if length is None:
            pairs = [pair for pair in headers.unpack(call.headers) if pair[0] != b"transfer-encoding"]
            call.headers = headers.pack([*pairs, (b"content-length", b"%d" % body.size)])
        call.payload, call.more_body = body.take_unwritten(), body.is_on_disk
        _submit(exchange, queue, call)
        left = body.size
        try:
            while call.more_body and await call.invited():
                left -= len(piece := await body.read(max(call.credit, BATCH_BYTES)))
                call.upload(piece, more_body=left > 0)
        except CallError as error:
            queue.cancel(call, error.with_traceback(None))


def _too_large(queue: AppQueue) -> CallError:
    return CallError("too_large", f"the body is larger than max_body, {queue.settings.max_body} bytes")


def leave(call: Call, code: int = 0, reason: str = "") -> None:
    """Handle the exchange's close: if the app is still working, tell it, and drop its further output."""
    if not call.done:
        call.disconnect(code, reason)
        call.on_change = partial(_drop_output, call)
    _drop_output(call)


def _drop_output(call: Call) -> None:
    if call.done:
        call.on_change = None
        call.close()
    else:
        call.take_items()
        call.return_credit()


def response_headers(exchange: Exchange, head: Head) -> tuple[Headers, list[bytes]]:
    """Return the app's headers, with our Call-Id unless it set one, and each Content-Length that holds."""
    pairs, lengths, has_id, is_chunked = headers.unpack(head.headers), [], False, False
    for name, value in pairs:
        if name == b"content-length":
            lengths.append(value.strip())
        elif name == b"transfer-encoding":
            is_chunked = True
        elif name == b"call-id":
            has_id = True
    if not has_id:
        pairs.append((b"call-id", exchange.call_id))
    if is_chunked:  # which overrides a length, by RFC 9112
        return [pair for pair in pairs if pair[0] != b"content-length"], []
    return pairs, lengths


def _start(exchange: Exchange, call: Call) -> int | None:
    """Start the response. Returns the body's required length: None if any will do, or -1 if invalid."""
    assert call.head
    status, (pairs, lengths) = call.head.status, response_headers(exchange, call.head)
    exchange.start(status, pairs)
    if not lengths or exchange.method == b"HEAD" or status in (204, 304):
        return None
    if len(lengths) > 1 and len({length.lstrip(b"0") for length in lengths}) > 1:
        return -1
    return int(lengths[-1]) if lengths[-1].isdigit() and len(lengths[-1]) < 20 else -1


def send_whole(exchange: Exchange, call: Call) -> None:
    if call.head is None:  # the app was told that its client had gone
        exchange.cut()
    elif (length := _start(exchange, call)) is None or length == len(call.reply):
        exchange.end(call.reply)
    else:
        if length > len(call.reply):
            exchange.write(call.reply)
        _cut_for_length(exchange, call)


async def send_stream(exchange: Exchange, call: Call) -> None:
    left = _start(exchange, call)

    def count(data: bytes, is_last: bool = False) -> bytes:
        nonlocal left
        if left is not None:
            left -= len(data)
            if left < 0 or (is_last and left):
                _cut_for_length(exchange, call)
        return data

    def write(pieces: list[bytes]) -> None:
        # Small pieces share a write. Large ones would only be copied for nothing.
        for data in pieces if min(map(len, pieces)) >= SMALL else [b"".join(pieces)]:
            exchange.write(count(data))

    if not call.has_items:  # send the head now, since there is no item for it to go with
        exchange.write(count(b""))
    await delivery.write_items(exchange, call, write)
    exchange.end(count(call.reply, is_last=True))


def _cut_for_length(exchange: Exchange, call: Call) -> None:
    if not exchange.closed:
        message = "call %s sent a bad response: its body is not as long as its Content-Length says"
        log.error(message, call.call_id, extra={"app": call.queue.name})
        exchange.cut()
