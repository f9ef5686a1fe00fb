"""Long polls for a job that only one process knows of."""

import asyncio
import threading
import time
from typing import Any

import flask
from django.http import HttpResponse
from fastapi import FastAPI, HTTPException

from benchmarks.corpus.healthy.case import LONG, SHORT, Healthy, note, seconds
from benchmarks.corpus.healthy.django_site import django_site
from benchmarks.corpus.healthy.visit import Visit


class TimedPoll(Healthy):
    """FastAPI: polls wait for a job with a timeout, on a route that is often quick"""

    has_timer = True
    quick_polls = 10
    job_takes = LONG

    def build(self) -> Any:
        api, jobs = FastAPI(), dict[str, asyncio.Event]()

        @api.post("/jobs/{name}")
        async def submit(name: str) -> None:
            jobs[name] = asyncio.Event()

        @api.post("/jobs/{name}/finish")
        async def finish(name: str) -> None:
            jobs[name].set()

        @api.get("/jobs/{name}")
        async def poll(name: str) -> str:
            if name not in jobs:
                raise HTTPException(404)
            await asyncio.wait_for(jobs[name].wait(), seconds(5) if self.has_timer else None)
            note(f"delivered {name}")
            return f"{name} is done"

        return api

    async def play(self, visit: Visit) -> None:
        for path in ("/jobs/old", "/jobs/old/finish", "/jobs/new"):
            await visit.post(path)
        for _ in range(self.quick_polls):
            await visit.get("/jobs/old")
        async for _ in visit.steps(self.job_takes):
            visit.get("/jobs/new")
        visit.post("/jobs/new/finish")


class UntimedPoll(TimedPoll):
    """FastAPI: polls with no timeout, on a route that has never been quick"""

    has_timer = False
    quick_polls = 0


class UntimedQuickPoll(TimedPoll):
    """FastAPI: polls with no timeout, on a route that is often quick"""

    has_timer = False
    job_takes = SHORT


class OverduePoll(UntimedQuickPoll):
    """FastAPI: the same, for so long that it looks like a hang"""

    job_takes = 4.5
    may_be_tried = True


class FlaskPoll(TimedPoll):
    """Flask: polls wait on a `threading.Event`, with a timeout"""

    server = "gunicorn"

    def build(self) -> Any:
        app, jobs = flask.Flask(__name__), dict[str, threading.Event]()

        @app.post("/jobs/<name>")
        def submit(name: str) -> str:
            jobs[name] = threading.Event()
            return "submitted"

        @app.post("/jobs/<name>/finish")
        def finish(name: str) -> str:
            jobs[name].set()
            return "finished"

        @app.get("/jobs/<name>")
        def poll(name: str) -> str:
            if name not in jobs:
                flask.abort(404)
            return f"{name} is done: {jobs[name].wait(seconds(5) if self.has_timer else None)}"

        return app


class FlaskUntimedPoll(FlaskPoll, UntimedPoll):
    """Flask: the same with no timeout, on a route that has never been quick"""


class DjangoPoll(TimedPoll):
    """Django under ASGI: a plain view sleeps in a loop until its job is done"""

    def build(self) -> Any:
        is_done: dict[str, bool] = {}

        def job(request: Any, name: str) -> Any:
            if request.method == "POST":
                is_done[name] = False
            while request.method == "GET" and is_done.get(name) is False:
                time.sleep(0.2)
            return HttpResponse(name, status=200 if name in is_done else 404)

        def finish(_: Any, name: str) -> Any:
            is_done[name] = True
            return HttpResponse("finished")

        return django_site({"jobs/<name>": job, "jobs/<name>/finish": finish}, self.server)
