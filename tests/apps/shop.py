"""A FastAPI app with a route for each way that a request can end, and handlers beside it."""

import asyncio
import os

from fastapi import FastAPI, Response

from app_worker import App, AppError

api = FastAPI()
app = App(asgi=api)


@api.get("/orders/{id}")
async def order(id: str, status: int = 200, seconds: float = 0):
    print("looking up an order")
    await asyncio.sleep(seconds)
    return Response(status_code=status)


@api.post("/broken/{id}")
async def broken(id: str):
    raise LookupError("an error's own text")


@app.handler
async def fine() -> int:
    return 1


@app.handler
async def refuse() -> None:
    raise AppError("an error's own text", code="NOT_FOUND")


@app.handler
async def unavailable() -> None:
    raise AppError("the database is down", code="UNAVAILABLE")


@app.handler
async def crash() -> None:
    os._exit(3)


async def bare(scope, receive, send):
    """No framework. It has only /items/..., and /hang."""
    if scope["type"] == "http":
        path = scope["path"].removeprefix(scope["root_path"])
        await asyncio.sleep(60 if path == "/hang" else 0)
        await send({"type": "http.response.start", "status": 200 if path.startswith("/items/") else 404})
        await send({"type": "http.response.body"})
