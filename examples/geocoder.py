"""Turns a place's name into a point, through a blocking client that somebody forgot to give a timeout."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel

from app_worker import App, AppError, context


class Address(BaseModel):
    text: str


class Point(BaseModel):
    lat: float
    lon: float


class Gazetteer:
    def __init__(self, port: int) -> None:
        self.port = port

    def request(self, method: str, path: str) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path)
            return json.load(connection.getresponse())

    def geocode(self, text: str) -> Point:
        found = self.request("GET", f"/{quote(text)}")
        if found is None:
            raise AppError("no such place", code="NOT_FOUND")
        return Point(lat=found[0], lon=found[1])


@asynccontextmanager
async def lifespan() -> AsyncIterator[Gazetteer]:
    # Each worker brings its own stand-in service, so that the example needs nothing else running.
    service = await asyncio.create_subprocess_exec(
        sys.executable, "gazetteer.py", stdout=asyncio.subprocess.PIPE
    )
    assert service.stdout
    yield Gazetteer(int(await service.stdout.readline()))
    service.terminate()


app = App(lifespan=lifespan)
geocoding = app.pool("geocode", threads=4)


@app.handler(idempotent=True)
async def lookup(request: Address) -> Point:
    """Where is this place?"""
    return await geocoding.run(context().state.geocode, request.text)


@app.handler
async def batch(request: list[str]) -> AsyncIterator[Point]:
    """The same for many, in order."""
    async for point in geocoding.map(context().state.geocode, request):
        yield point


@app.handler
def stall() -> str:
    """Tell the service to stop answering."""
    return str(context().state.request("POST", "/stall"))
