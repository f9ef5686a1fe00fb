"""Gives back large bodies: through ASGI, WSGI and a handler."""

from app_worker import App


async def asgi(scope, receive, send):
    if scope["type"] != "http":
        return
    body, more = bytearray(), True
    while more:
        message = await receive()
        body += message.get("body", b"")
        more = message.get("more_body")
    await send({"type": "http.response.start", "status": 200, "headers": []})
    if scope["path"].endswith("/reused"):  # a buffer that is overwritten as soon as `send` returns
        await send({"type": "http.response.body", "body": memoryview(body)})
        body[:] = bytes(len(body))
    else:
        await send({"type": "http.response.body", "body": bytes(body)})


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [environ["wsgi.input"].read()]


app = App(asgi=asgi)


@app.handler
async def echo(data: bytes) -> bytes:
    return data
