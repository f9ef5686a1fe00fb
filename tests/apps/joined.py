"""Routes and handlers in one worker."""

import contextlib
import threading

from fastapi import FastAPI, Request

from app_worker import App, context


@contextlib.asynccontextmanager
async def lifespan():
    yield {"pool_size": 3}


api = FastAPI()
app = App(asgi=api, lifespan=lifespan)
pool = app.pool("db", threads=1)


@api.get("/both")
async def route(request: Request):
    thread = await pool.run(lambda: threading.current_thread().name)
    return [context().app, context().state, request.state.pool_size, thread]


@app.handler
async def both():
    return context().state
