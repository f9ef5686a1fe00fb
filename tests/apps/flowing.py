"""Bodies of any size in both directions, for slow callers: through ASGI, WSGI, handlers and a servicer."""

import asyncio
import hashlib
import itertools
import random
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

import grpc
from scratch import await_at, note

from app_worker import App

PIECE = 50_000
_NOISE = random.Random(0).randbytes(PIECE)


def pieces(size):
    """A body in which any lost, repeated or moved piece shows. A size of -1 has no end."""
    for at in itertools.count(0, PIECE) if size < 0 else range(0, size, PIECE):
        yield (at.to_bytes(8) + _NOISE)[: PIECE if size < 0 else min(PIECE, size - at)]


def body(size):
    return b"".join(pieces(size))


def digest(data):
    return hashlib.sha256(data).hexdigest().encode()


async def asgi(scope, receive, send):
    if scope["type"] == "lifespan":
        return
    query = dict(parse_qsl(scope["query_string"].decode()))
    size = int(query.get("size", 0))
    if scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
        for piece in pieces(size):
            await send({"type": "websocket.send", "bytes": piece})
        while (message := await receive())["type"] != "websocket.disconnect":
            if "text" in message:
                await send({"type": "websocket.send", "text": message["text"]})
        return
    headers = [(b"content-length", b"%d" % size)] * int(query.get("lengths", 0))
    headers += [tuple(pair.encode().split(b":")) for pair in query.get("headers", "").split()]
    headers += [(b"content-type", b"text/event-stream")] * ("events" in query)
    start = {"type": "http.response.start", "status": int(query.get("status", 200)), "headers": headers}
    if scope["method"] == "PUT":
        return await take_upload(query, start, receive, send)
    await receive()
    left = asyncio.create_task(receive())
    await send(start)
    for number, piece in enumerate(pieces(size)):
        if left.done():
            return
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        if "gate" in query and not number:
            gate = asyncio.create_task(await_at(query["gate"]))
            await asyncio.wait([gate, left], return_when=asyncio.FIRST_COMPLETED)
            if gate.cancel():
                return note(query["gate"], "left")
        if "fail" in query:
            raise ValueError("part-way")
    await send({"type": "http.response.body"})


async def take_upload(query, start, receive, send):
    if "early" in query:
        await send(start)
    data, more = b"", True
    while more:
        if (message := await receive())["type"] == "http.disconnect":
            return
        data, more = data + message["body"], message["more_body"]
    if "early" not in query:
        await send(start)
    await send({"type": "http.response.body", "body": digest(data)})


def wsgi(environ, start_response):
    query = dict(parse_qsl(environ["QUERY_STRING"]))
    if environ["REQUEST_METHOD"] == "PUT":
        reply = [digest(environ["wsgi.input"].read())]
        note(query.get("name", "uploads"), reply[0].decode())
    else:
        reply = pieces(int(query.get("size", 0)))
    start_response("200 OK", [])
    return reply


def register(server):
    def gather(requests, _):
        return digest(b"".join(requests))

    methods = {
        "Rows": grpc.unary_stream_rpc_method_handler(lambda size, _: pieces(int(size))),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "Gather": grpc.stream_unary_rpc_method_handler(gather),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Flow", methods)])


app = App(asgi=asgi)
servicer = App(grpc=register)


@app.handler
async def whole(size: int) -> bytes:
    return body(size)


@app.handler
async def rows(size: int) -> AsyncIterator[bytes]:
    for piece in pieces(size):
        yield piece


@app.handler
async def take(data: bytes) -> bytes:
    return digest(data)
