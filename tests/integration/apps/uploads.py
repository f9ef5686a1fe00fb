"""A FastAPI app that knows nothing of the supervisor."""

import hashlib
from contextlib import asynccontextmanager

from fastapi import FastAPI, Form, HTTPException, Request, Response, UploadFile, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import RedirectResponse, StreamingResponse
from pydantic import BaseModel


@asynccontextmanager
async def lifespan(_):
    yield {"shelf": {1: "kettle"}}


api = FastAPI(lifespan=lifespan)
api.add_middleware(GZipMiddleware)


class Item(BaseModel):
    name: str
    price: float


@api.get("/items/{number}")
def item(number: int, request: Request):
    if number not in request.state.shelf:
        raise HTTPException(404)
    return {"name": request.state.shelf[number], "url": str(request.url), "client": request.client.host}


@api.post("/items", status_code=201)
async def add(item: Item, response: Response) -> Item:
    response.set_cookie("last", item.name)
    response.set_cookie("seen", "yes")
    return item


@api.post("/upload")
async def upload(file: UploadFile, note: str = Form()):
    return {"name": file.filename, "note": note, "sha256": hashlib.sha256(await file.read()).hexdigest()}


@api.get("/events")
def events():
    return StreamingResponse((f"data: {n}\n\n" for n in range(100)), media_type="text/event-stream")


@api.get("/old")
def old(request: Request):
    return RedirectResponse(request.url_for("item", number=1))


@api.get("/broken")
def broken():
    raise RuntimeError("on purpose")


@api.websocket("/chat")
async def chat(socket: WebSocket):
    await socket.accept("chat")
    await socket.send_text((await socket.receive_text()).upper())
    await socket.send_bytes((await socket.receive_bytes())[::-1])
    await socket.close(4000, "goodbye")
