"""Calls that are slow only because their clients are."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import flask
from fastapi import FastAPI, HTTPException, Request

from benchmarks.corpus.healthy.case import LONG, Healthy, note
from benchmarks.corpus.healthy.visit import Visit


class SlowUploads(Healthy):
    """FastAPI: uploads pause half-way, on a route that is often quick"""

    def build(self) -> Any:
        api, albums = FastAPI(), set[str]()

        @api.post("/albums/{name}")
        async def create(name: str) -> None:
            albums.add(name)

        @api.post("/albums/{name}/photos")
        async def upload(name: str, request: Request) -> int:
            if name not in albums:
                raise HTTPException(404)
            note(f"stored {(size := len(await request.body()))} bytes")
            return size

        return api

    async def play(self, visit: Visit) -> None:
        signal_is_back = asyncio.Event()

        async def photo() -> AsyncIterator[bytes]:
            yield bytes(100_000)
            await signal_is_back.wait()
            yield bytes(100_000)

        await visit.post("/albums/holiday")
        for _ in range(10):
            await visit.post("/albums/holiday/photos", body=b"small")
        async for _ in visit.steps(LONG):
            visit.post("/albums/holiday/photos", body=photo())
        signal_is_back.set()


class FlaskSlowUploads(SlowUploads):
    """Flask: the same"""

    server = "gunicorn"

    def build(self) -> Any:
        app, albums = flask.Flask(__name__), set[str]()

        @app.post("/albums/<name>")
        def create(name: str) -> str:
            albums.add(name)
            return name

        @app.post("/albums/<name>/photos")
        def upload(name: str) -> str:
            if name not in albums:
                flask.abort(404)
            note(f"stored {(size := len(flask.request.get_data()))} bytes")
            return str(size)

        return app
