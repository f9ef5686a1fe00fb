"""Whole HTTP responses, for the HTTP door and the metrics listener."""

import json

from app_protos.errors import CallError
from app_supervisor.doors.delivery import name_refusal
from app_supervisor.doors.net.exchange import Exchange
from app_supervisor.routing.calls.call import new_call_id

JSON = b"application/json"
TEXT = b"text/plain; charset=utf-8"

_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 405: [(b"allow", b"POST")]}


def respond(exchange: Exchange, status: int, kind: bytes, body: bytes, *more: tuple[bytes, bytes]) -> None:
    call_id = exchange.call_id or new_call_id().encode()
    head = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), (b"call-id", call_id), *more]
    exchange.start(status, head)
    exchange.end(body)


def refuse(exchange: Exchange, error: CallError, status: int = 0) -> None:
    """Answer an HTTP request with `error`, or cut the response if it has already begun."""
    if exchange.started:
        exchange.cut()
        return
    status = status or error.http_status
    name_refusal(exchange, error, exchange.method.decode("latin-1"), status)
    respond(exchange, status, JSON, json.dumps(error.as_json()).encode(), *_ADVICE.get(status, ()))
