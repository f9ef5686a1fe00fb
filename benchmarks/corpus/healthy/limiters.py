"""Rate limiters. Only a timer holds the quota, and a second process would spend it again."""

import asyncio
import threading
from typing import Any

import flask
from aiolimiter import AsyncLimiter
from fastapi import FastAPI

from benchmarks.corpus.healthy.case import LONG, SHORT, Healthy, note, seconds
from benchmarks.corpus.healthy.visit import Visit

_QUOTA = 15


class LeakyBucket(Healthy):
    """FastAPI and aiolimiter: after a burst, calls wait for the bucket to drain"""

    def build(self) -> Any:
        api, limiter = FastAPI(), AsyncLimiter(5, 5 * seconds(1.3))

        @api.post("/send/{text}")
        async def send(text: str) -> str:
            async with limiter:
                note(f"sent {text}")
                return text

        return api

    async def play(self, visit: Visit) -> None:
        for number in range(5):
            await visit.post(f"/send/early{number}")
        for number, pause in enumerate([0, 0, 1.15]):
            await visit.pause(pause)
            visit.post(f"/send/late{number}")


class CallLaterQuota(Healthy):
    """FastAPI: a semaphore that `call_later` releases"""

    period = SHORT

    def build(self) -> Any:
        api, quota = FastAPI(), asyncio.Semaphore(_QUOTA)

        @api.post("/send/{text}")
        async def send(text: str) -> str:
            await quota.acquire()
            asyncio.get_running_loop().call_later(seconds(self.period), quota.release)
            note(f"sent {text}")
            return text

        return api

    async def play(self, visit: Visit) -> None:
        for number in range(_QUOTA):
            await visit.post(f"/send/early{number}")
        async for number in visit.steps(self.period):
            visit.post(f"/send/late{number}")


class LongQuota(CallLaterQuota):
    """FastAPI: the same, with a period of over three times `hang_timeout`"""

    period = LONG


class TimerQuota(CallLaterQuota):
    """Flask: a semaphore that a `threading.Timer` releases"""

    server = "gunicorn"

    def build(self) -> Any:
        app, quota = flask.Flask(__name__), threading.Semaphore(_QUOTA)

        @app.post("/send/<text>")
        def send(text: str) -> str:
            quota.acquire()
            threading.Timer(seconds(self.period), quota.release).start()
            note(f"sent {text}")
            return text

        return app
