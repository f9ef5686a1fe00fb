"""A FastAPI app that never heard of the supervisor."""

import asyncio
import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

from fastapi import BackgroundTasks, FastAPI, Request, Response, UploadFile, WebSocket, WebSocketDisconnect
from fastapi.responses import PlainTextResponse, RedirectResponse, StreamingResponse
from scratch import await_at, note, wait_at


@contextlib.asynccontextmanager
async def lifespan(app):
    import anyio.to_thread

    anyio.to_thread.current_default_thread_limiter().total_tokens = 2
    note("web.life", "start")
    yield {"greeting": "hello"}
    note("web.life", "stop")


app = FastAPI(lifespan=lifespan)
private = ThreadPoolExecutor(2, thread_name_prefix="library")


def make_app():
    return app


@app.api_route("/scope/{rest:path}", methods=["GET", "POST", "PUT", "HEAD"], include_in_schema=False)
async def scope(request: Request, rest: str):
    keys = (
        "type",
        "http_version",
        "method",
        "scheme",
        "root_path",
        "path",
        "raw_path",
        "query_string",
        "asgi",
        "state",
    )
    return {
        **{key: request.scope[key] for key in keys},
        "rest": rest,
        "client": request.client.host,
        "headers": [pair for pair in request.headers.items() if pair[0] != "host"],
        "url": request.url_for("pid").path,
        "body": (await request.body()).hex(),
    }


@app.get("/pid")
async def pid():
    return os.getpid()


@app.get("/cookies")
async def cookies(response: Response):
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")


@app.get("/moved")
async def moved(request: Request):
    return RedirectResponse(request.url_for("pid").path)


@app.delete("/nothing", status_code=204)
def nothing():
    pass


@app.get("/fail")
async def fail():
    raise RuntimeError("oops")


@app.get("/torn")
async def torn():
    async def parts():
        yield b"part"
        raise RuntimeError("oops")

    return StreamingResponse(parts())


@app.get("/short")
async def short():
    return Response(b"abc", headers={"content-length": "10"})


@app.post("/form")
async def form(file: UploadFile):
    return [file.filename, hashlib.sha256(await file.read()).hexdigest()]


@app.post("/upload")
async def upload(request: Request):
    size = 0
    async for piece in request.stream():
        size += len(piece)
    return size


@app.get("/download")
async def download(megabytes: int):
    async def pieces():
        for _ in range(megabytes):
            yield bytes(1 << 20)

    return StreamingResponse(pieces())


@app.get("/big")
async def big(size: int):
    return Response(b"x" * size)


@app.get("/events")
async def events(gate: str):
    async def stream():
        try:
            yield "data: first\n\n"
            await await_at(gate)
            yield "data: second\n\n"
        finally:
            note(f"{gate}.closed")

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.get("/wait/{gate}")
async def wait(request: Request, gate: str):
    await await_at(gate)
    note(f"{gate}.finished", await request.is_disconnected())
    return os.getpid()


@app.get("/later")
async def later(tasks: BackgroundTasks, gate: str):
    tasks.add_task(await_at, gate)
    tasks.add_task(note, f"{gate}.finished")


@app.get("/stuck/def")
def stuck_def():
    wait_at("stuck")


@app.get("/stuck/private")
async def stuck_private():
    await asyncio.wrap_future(private.submit(wait_at, "stuck"))


@app.get("/block")
async def block():
    wait_at("block")


@app.websocket("/socket")
async def socket(websocket: WebSocket):
    await websocket.accept(next(iter(websocket.scope["subprotocols"]), None), [(b"x-greeting", b"hello")])
    try:
        while (message := await websocket.receive())["type"] == "websocket.receive":
            if message.get("text") == "close":
                return await websocket.close(4001, "asked to")
            await websocket.send({**message, "type": "websocket.send"})
        note("socket.closed", f"{message['code']} {message.get('reason', '')}")
    except WebSocketDisconnect:
        pass


@app.websocket("/refused")
async def refused(websocket: WebSocket):
    await websocket.close()


@app.websocket("/denied")
async def denied(websocket: WebSocket):
    await websocket.send_denial_response(PlainTextResponse("pay first", 402))
