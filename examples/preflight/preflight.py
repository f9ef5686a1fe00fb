"""Checks a customer's database before a job is accepted, with a driver that can hang for ever.

    supervisor serve --apps examples/preflight/apps.toml
    supervisor call preflight check '{"host": "black-hole"}' --apps examples/preflight/apps.toml

The caller has its answer at the probe's budget. The thread stays stranded, and its slot comes back
when the worker is replaced: after `strand_timeout`, or sooner if strands keep other probes waiting.
"""

import asyncio
import threading

from pydantic import BaseModel, Field

from app_worker import App, context


class Source(BaseModel):
    host: str
    budget: float = Field(1, gt=0, le=30)


class Finding(BaseModel):
    reachable: bool
    detail: str


def connect(host: str) -> str:
    """Stands in for a driver whose handshake ignores its own timeout."""
    if host == "black-hole":
        threading.Event().wait()
    return "connected"


app = App()
probes = app.pool("probe", threads=2)


@app.handler(idempotent=True)
async def check(source: Source) -> Finding:
    context().label(host=source.host)
    try:
        async with asyncio.timeout(source.budget):
            return Finding(reachable=True, detail=await probes.run(connect, source.host))
    except TimeoutError:
        return Finding(reachable=False, detail=f"no answer within {source.budget:g} s")
