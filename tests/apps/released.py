"""A web app for deploys. `releases.py` copies it into each release, with its own VERSION and FAULT."""

import asyncio
import os
import sys
import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from app_worker import App

VERSION, FAULT = "", ""
OUTAGE = Path(os.environ["SCRATCH"], "outage")


async def home(request):
    return PlainTextResponse(VERSION, 503 if OUTAGE.exists() else 200)


async def order(request):
    if FAULT == "fails":
        raise RuntimeError("broken")
    if FAULT == "crashes":
        os.abort()
    if FAULT == "blocks":
        time.sleep(600)
    await asyncio.sleep({"hangs": 600, "is slow": 0.2}.get(FAULT, 0))
    return await home(request)


async def facts(request):
    return PlainTextResponse(f"{VERSION} {os.environ.get('COLOUR')} {os.getcwd()} {sys.prefix}")


routes = [Route("/", home), Route("/facts", facts)]
web = Starlette(routes=routes if FAULT == "is gone" else [*routes, Route("/orders/{number}", order)])


async def bare(scope, receive, send):
    """The same, with no declared routes."""
    if scope["type"] == "http":
        reply = await (order if "/orders/" in scope["path"] else home)(None)
        await reply(scope, receive, send)


handlers = App()


@handlers.handler
async def version() -> str:
    if FAULT:
        raise RuntimeError("broken")
    return VERSION
