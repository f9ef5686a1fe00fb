"""psycopg's pool while PostgreSQL is out. Logins are in memory, so a fresh process would turn users away."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import flask
from fastapi import FastAPI, HTTPException
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from benchmarks.corpus.dependencies import Postgres
from benchmarks.corpus.healthy.case import SHORT, Healthy, seconds
from benchmarks.corpus.healthy.visit import Visit


class FrozenDatabase(Healthy):
    """Flask and psycopg's pool: PostgreSQL freezes, and callers wait"""

    server = "gunicorn"
    needs_database = True
    patience: float | None = None

    def build(self) -> Any:
        app, logins = flask.Flask(__name__), set[str]()
        url, check = os.environ["CASE_DATABASE"], ConnectionPool.check_connection
        pool = ConnectionPool(url, check=check, timeout=seconds(6), open=True)

        @app.post("/login/<user>")
        def log_in(user: str) -> str:
            logins.add(user)
            return "welcome"

        @app.route("/orders/<user>", methods=["GET", "POST"])
        def orders(user: str) -> Any:
            if user not in logins:
                return flask.redirect("/login")
            with pool.connection() as connection:
                return str(connection.execute("select 7").fetchone())

        return app

    def outage(self, database: Postgres) -> contextlib.AbstractContextManager[None]:
        return database.stopped()

    async def play(self, visit: Visit) -> None:
        assert visit.database
        await visit.post("/login/ada")
        for _ in range(5):
            await asyncio.gather(visit.get("/orders/ada"), visit.post("/orders/ada"))
        with contextlib.ExitStack() as outage:
            await asyncio.to_thread(outage.enter_context, self.outage(visit.database))
            async for _ in visit.steps(SHORT - 0.4):
                visit.get("/orders/ada", self.patience)
                if self.patience:
                    visit.post("/orders/ada", self.patience)
            await visit.pause(0.4)
            await asyncio.to_thread(outage.close)
        async for _ in visit.steps(1):
            visit.get("/orders/ada")


class FrozenDatabaseImpatient(FrozenDatabase):
    """Flask and psycopg's pool: the same, and callers give up"""

    patience = 0.3
    may_be_tried = True


class DatabaseDown(FrozenDatabase):
    """FastAPI and psycopg's pool: PostgreSQL is shut down for a while, and callers wait"""

    server = "uvicorn"
    may_be_tried = True  # a pool with no connections looks just as a leaked one does

    def build(self) -> Any:
        url, check = os.environ["CASE_DATABASE"], AsyncConnectionPool.check_connection
        pool, logins = AsyncConnectionPool(url, check=check, timeout=seconds(6), open=False), set[str]()

        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with pool:
                yield

        api = FastAPI(lifespan=lifespan)

        @api.post("/login/{user}")
        async def log_in(user: str) -> None:
            logins.add(user)

        @api.api_route("/orders/{user}", methods=["GET", "POST"])
        async def orders(user: str) -> Any:
            if user not in logins:
                raise HTTPException(401)
            async with pool.connection() as connection:
                return await (await connection.execute("select 7")).fetchone()

        return api

    def outage(self, database: Postgres) -> contextlib.AbstractContextManager[None]:
        return database.shut_down()


class DatabaseDownImpatient(DatabaseDown):
    """FastAPI and psycopg's pool: the same, and callers give up"""

    patience = 0.3
