"""Calls that are slow in many ways, and long polls, which only look slow.

A comment on a line names the calls that should be found there.
"""

import asyncio
import os
import queue
import re
import threading
import time
from collections.abc import AsyncIterator

import asyncpg
import flask
import httpx
import psycopg
import requests
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse
from django.urls import path
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from lab_pb2_grpc import LabServicer, add_LabServicer_to_server

from app_worker import App

SECONDS = 2
DATABASE, UPSTREAM = os.environ.get("DATABASE", ""), os.environ.get("UPSTREAM", "")
SLEEP = f"select pg_sleep({SECONDS})"


def query():
    with psycopg.connect(DATABASE) as connection:
        connection.execute(SLEEP)  # query


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end: sum(range(1000))  # compute  # fmt: skip  # noqa: E701


api = FastAPI()


@api.middleware("http")
async def passes_on(request, call_next):
    return await call_next(request)


@api.get("/asyncpg")
async def with_asyncpg():
    connection = await asyncpg.connect(DATABASE)
    await connection.execute(SLEEP)  # asyncpg
    await connection.close()


@api.get("/psycopg")
async def with_psycopg():
    async with await psycopg.AsyncConnection.connect(DATABASE) as connection:
        await connection.execute(SLEEP)  # psycopg


@api.get("/plain")
def plain():
    query()


@api.get("/to_thread")
async def to_thread():
    await asyncio.to_thread(query)


@api.get("/httpx")
async def with_httpx():
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
        await client.get(UPSTREAM)  # httpx


@api.get("/requests")
def with_requests():
    with requests.Session() as session:
        session.trust_env = False
        session.get(UPSTREAM)  # requests


@api.get("/steps")
async def steps():
    await asyncio.sleep(SECONDS / 4)
    for _ in range(10):
        await asyncio.sleep(SECONDS / 10)  # steps
    await asyncio.sleep(SECONDS / 4)


@api.get("/thread_computes")
def thread_computes():
    compute(SECONDS)


@api.get("/computes")
async def computes():
    compute(SECONDS)


@api.get("/computes_in_turns")
async def computes_in_turns():
    for _ in range(50):
        compute(SECONDS / 50)
        await asyncio.sleep(0)


@api.get("/blocks")
async def blocks():
    query()


@api.get("/holds_gil")
async def holds_gil():
    began, length = time.monotonic(), 20
    while time.monotonic() < began + SECONDS:
        re.match("(a+)+b", "a" * (length := length + 1))  # holds_gil


@api.get("/sleep")
async def sleep(seconds: float = 0):
    await asyncio.sleep(seconds)  # sleep


@api.post("/upload")
async def upload(request: Request):
    await request.body()


@api.get("/poll/event")
async def poll_event(seconds: float = SECONDS):
    asyncio.get_running_loop().call_later(seconds, (news := asyncio.Event()).set)
    await asyncio.wait_for(news.wait(), 60)


@api.get("/poll/then_work")
async def poll_then_work():
    await poll_event(5)
    await asyncio.sleep(1.5)


@api.get("/poll/future")
async def poll_future():
    loop = asyncio.get_running_loop()
    loop.call_later(SECONDS, (news := loop.create_future()).set_result, None)
    await news


@api.get("/poll/loop")
async def poll_loop():
    asyncio.get_running_loop().call_later(SECONDS, (news := []).append, 1)
    while not news:
        await asyncio.sleep(0.05)


@api.get("/poll/queue")
def poll_queue():
    threading.Timer(SECONDS, (news := queue.Queue()).put, [1]).start()
    news.get()


@api.get("/poll/stream")
async def stream():
    async def events():
        yield "data: 1\n\n"
        await asyncio.sleep(SECONDS)
        yield "data: 2\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


site = flask.Flask(__name__)


@site.get("/query")
def flask_query():
    query()
    return ""


@site.get("/quick")
def flask_quick():
    return ""


settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
urlpatterns = [path("query", lambda _: HttpResponse(query()))]
django = get_asgi_application()

app = App(grpc=lambda server: add_LabServicer_to_server(Lab(), server))


@app.handler
def plain_handler() -> None:
    query()


@app.handler
async def async_handler() -> None:
    await asyncio.sleep(SECONDS)  # async_handler


@app.handler
async def ticks() -> AsyncIterator[int]:
    await asyncio.sleep(SECONDS)
    yield 1


class Lab(LabServicer):
    def One(self, request, context):
        query()
        return request
