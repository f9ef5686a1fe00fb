"""Turn a call into its first frame, and a worker's frames into the call's answer."""

from time import monotonic

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.transport.link import Link
from app_supervisor.routing.calls.call import ACTIVITY, RPC, Call, Head
from app_supervisor.routing.lanes.outcomes import WAITING, Outcomes

_FIRST_CLOSE_CODE = 1000  # a status from here on is a WebSocket's close code


def send_open(link: Link, call: Call) -> None:
    frame = link.send(call.number, wire.OPEN, call.payload)
    frame.slot = call.slot
    frame.deadline = call.deadline.at
    frame.until_first = call.deadline.until_first
    frame.size = call.window
    frame.headers = call.headers
    if call.request is not None:
        frame.request = call.request.pack()
    else:
        frame.handler = call.handler
        if call.rpc is not None:
            frame.rpc.CopyFrom(call.rpc.peer)
            if call.timeout:
                frame.rpc.deadline = call.deadline.at
        elif call.kind is ACTIVITY:
            frame.activity = True
    if call.more_body:
        frame.more_body = True
    if call.client_disconnect:
        call.client_disconnect.send(link, call.number)


def read_part(call: Call, frame: wire.Frame, payload: bytes, outcomes: Outcomes) -> None:
    """Take in a frame that comes before the call's END."""
    if frame.kind == wire.DATA:
        if frame.status:
            _read_head(call, frame)
        else:
            if not call.began_at:
                call.queue.on_first_item(call)
            outcomes.note_item(call)
            call.add_item(payload.decode() if frame.text else payload, len(payload))
    elif frame.kind == wire.CREDIT:
        call.add_credit(frame.size)
    elif frame.kind == wire.ASK:
        if call.fate is WAITING:  # the reply is ready, so any further wait is the front's doing
            outcomes.note_reply(call)
        call.queue.buffer.ask(call, frame.size)
    elif frame.kind == wire.PROGRESS:
        call.progress, call.sent_at = payload, monotonic()
        if call.kind is ACTIVITY:  # its door relays heartbeats
            call.wake()


def _read_head(call: Call, frame: wire.Frame) -> None:
    if call.kind is RPC:
        if call.rpc and call.rpc.on_head and frame.status == 200:
            call.rpc.on_head(frame.headers)
        if not (call.endpoint and call.endpoint.streams):  # its one reply is still to come
            return
    else:
        call.head = Head(frame.status, frame.headers, frame.subprotocol)
    if not call.began_at:
        call.queue.on_first_item(call)


def read_end(call: Call, frame: wire.Frame, payload: bytes, outcomes: Outcomes) -> None:
    """Answer the call from its END."""
    if call.rpc is not None and frame.status:
        call.rpc.trailers = frame.headers
    if frame.HasField("failure"):
        failure = frame.failure
        error = CallError(failure.reason, failure.message, code=failure.code, retryable=failure.retryable)
        error.details = failure.details
        if call.fate is WAITING:
            outcomes.note_error(call, error.http_status)
        call.queue.finish(call, error)
        return
    if (status := frame.status if call.request is not None else 0) >= _FIRST_CLOSE_CODE:
        call.close_code = status
    elif status:
        call.head = Head(status, frame.headers, "")
    if call.client_disconnect and call.request and not status and not frame.completed:
        outcomes.note_given_up(call)  # the app dropped it when its client left, as Django does
    elif call.began_at:
        outcomes.note_end_of_stream(call)
    elif call.close_code:
        outcomes.note_error(call, 403)  # a WebSocket that was closed before it was accepted
    elif call.fate is WAITING:
        outcomes.note_reply(call)
    call.reply = payload
    call.queue.finish(call, None)
