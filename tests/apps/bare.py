"""An ASGI app with no framework, which says exactly what it was given and answers exactly as it is told."""

import asyncio
import hashlib
import json
from urllib.parse import parse_qsl

from scratch import await_at, note


async def app(scope, receive, send):
    if scope["type"] != "lifespan":
        query = dict(parse_qsl(scope["query_string"].decode()))
        await (answer if scope["type"] == "http" else converse)(scope, query, receive, send)


async def answer(scope, query, receive, send):
    body, more = hashlib.sha256(), "unread" not in query
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        body.update(message["body"])
        more = message["more_body"]
    if "gate" in query:
        await await_at(query["gate"])
    seen = {key: scope[key] for key in ("method", "path", "http_version", "scheme")}
    seen |= {"body": body.hexdigest(), "client": scope["client"][0]}
    seen["headers"] = [[part.decode("latin-1") for part in pair] for pair in scope["headers"]]
    reply = bytes(int(query["size"])) if "size" in query else json.dumps(seen).encode()
    headers = [(b"X-Mixed-Case", b"kept")]
    if "length" in query:
        headers.append((b"content-length", query["length"].encode()))
    elif "chunks" not in query:
        headers.append((b"content-length", b"%d" % len(reply)))
    if "header" in query:
        headers.append(tuple(query["header"].encode().split(b":")))
    await send({"type": "http.response.start", "status": int(query.get("status", 200)), "headers": headers})
    for _ in range(int(query.get("chunks", 0))):
        await send({"type": "http.response.body", "body": reply, "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": True})
    await send({"type": "http.response.body", "body": reply})


async def converse(scope, query, receive, send):
    await receive()
    if "refuse" in query:
        return await send({"type": "websocket.close"})
    await send({"type": "websocket.accept"})
    if "deaf" in query:
        await asyncio.Future()
    while (message := await receive())["type"] == "websocket.receive":
        match message.get("text"):
            case "return":
                return
            case "close":
                await send({"type": "websocket.close", "code": 4001, "reason": "asked to"})
            case "close plainly":
                await send({"type": "websocket.close"})
            case _ if "quiet" in query:
                note(query["name"], message["text"])
            case _:
                await send(message | {"type": "websocket.send"})
    if "name" in query:
        note(query["name"], f"left with {int(message['code'])} {message.get('reason', '')}".strip())
