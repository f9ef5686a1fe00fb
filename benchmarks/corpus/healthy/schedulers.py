"""Apps whose start has side effects, so that a second start does harm even if it gets no call."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import flask
from apscheduler.schedulers.asyncio import AsyncIOScheduler  # type: ignore[import-untyped]
from apscheduler.schedulers.background import BackgroundScheduler  # type: ignore[import-untyped]
from fastapi import FastAPI

from benchmarks.corpus.healthy.case import LONG, SHORT, Healthy, note, seconds
from benchmarks.corpus.healthy.visit import Visit


class SchedulerMail(Healthy):
    """FastAPI and APScheduler: each start schedules a mail, which polls wait for"""

    def build(self) -> Any:
        scheduler, sent = AsyncIOScheduler(), asyncio.Event()

        async def send_digest() -> None:
            note("mailed the digest")
            sent.set()

        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            scheduler.add_job(note, args=["mailed the reminders"], misfire_grace_time=None)
            scheduler.start()
            yield
            scheduler.shutdown()

        api = FastAPI(lifespan=lifespan)

        @api.post("/digest")
        async def schedule() -> None:
            due = datetime.now() + timedelta(seconds=seconds(LONG))
            scheduler.add_job(send_digest, "date", run_date=due, misfire_grace_time=None)

        @api.get("/digest")
        async def wait_until_sent() -> bool:
            return await sent.wait()

        return api

    async def play(self, visit: Visit) -> None:
        await visit.post("/digest")
        async for _ in visit.steps(LONG):
            visit.get("/digest")


class SchedulerHoldsLock(Healthy):
    """Flask and APScheduler: a job holds the cache's lock while it refills it"""

    server = "gunicorn"

    def build(self) -> Any:
        app, scheduler = flask.Flask(__name__), BackgroundScheduler()
        lock, refilling, prices = threading.Lock(), threading.Event(), {"tea": 4}

        def refill() -> None:
            with lock:
                refilling.set()
                time.sleep(seconds(SHORT))
                prices["tea"] = 5
                note("refilled")

        @app.post("/refill")
        def refill_now() -> str:
            scheduler.add_job(refill, misfire_grace_time=None)
            return str(refilling.wait())

        @app.get("/prices")
        def read() -> str:
            with lock:
                return str(prices)

        scheduler.start()
        return app

    async def play(self, visit: Visit) -> None:
        for _ in range(10):
            await visit.get("/prices")
        await visit.post("/refill")
        async for _ in visit.steps(SHORT):
            visit.get("/prices")


class StartFailsOldJobs(Healthy):
    """FastAPI: each start marks the jobs that were running as failed"""

    def build(self) -> Any:
        running = Path(os.environ["CASE_EFFECTS"]).with_name("running")

        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            if running.exists():
                running.write_text("failed")
                note("mailed an apology")
            yield

        api = FastAPI(lifespan=lifespan)

        @api.post("/job/{state}")
        async def set_state(state: str) -> None:
            running.write_text(state)

        @api.get("/job")
        async def poll() -> str:
            while (state := running.read_text()) == "running":
                await asyncio.sleep(0.2)
            return state

        return api

    async def play(self, visit: Visit) -> None:
        await visit.post("/job/running")
        async for _ in visit.steps(LONG):
            visit.get("/job")
        visit.post("/job/done")
