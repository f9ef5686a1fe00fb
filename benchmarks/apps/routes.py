"""A FastAPI app, for uvicorn and for the supervisor alike."""

import functools
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import StreamingResponse

from benchmarks.apps.typed import total

app = FastAPI()
app.post("/total")(total)


@app.post("/echo")
async def echo(request: Request) -> Response:
    return Response(await request.body())


@app.post("/plain")
def plain() -> int:
    return 1


@app.post("/bytes/{size}")
async def of_size(size: int) -> Response:
    return Response(_filler(size))


@app.post("/events")
async def events() -> Response:
    async def hundred() -> AsyncIterator[bytes]:
        for _ in range(100):
            yield b"data: hello\n\n"

    return StreamingResponse(hundred(), media_type="text/event-stream")


@app.websocket("/socket")
async def socket(websocket: WebSocket) -> None:
    await websocket.accept()
    async for text in websocket.iter_text():
        await websocket.send_text(text)


@functools.cache
def _filler(size: int) -> bytes:
    return b"x" * size
