"""Cases with PostgreSQL."""

import asyncio
from typing import Any

from benchmarks.corpus.hangs.case import Case, Row, signature

_DATABASE_SOCKET = "a socket to the database"


class _Asyncpg(Case):
    async def start(self) -> None:
        import asyncpg

        self.pool = await asyncpg.create_pool(self.database, min_size=3, max_size=3)

    async def work(self) -> None:
        async with self.pool.acquire() as connection:
            await connection.fetchval(self.query)


class AsyncpgLeak(_Asyncpg):
    """FastAPI: an asyncpg pool's connections are leaked"""

    # https://github.com/MagicStack/asyncpg/issues/955
    row = Row.LEAK
    waits_on = "a pool"

    async def trip(self) -> None:
        self.leaked = [await self.pool.acquire() for _ in range(3)]


class AsyncpgLeakWithTimeouts(AsyncpgLeak):
    """A handler: the same, and callers give up by a timeout of 1 s"""

    host = "handler"
    sets_timeout = True


class AsyncpgLeakOverManyRoutes(AsyncpgLeak):
    """FastAPI: the same, under ninety routes that are each called rarely"""

    warm_up_calls = 90

    @classmethod
    def path(cls, number: int) -> str:
        return f"report{number % 90}"

    def add_routes(self, api: Any) -> None:
        async def report() -> str:
            await self.work()
            return signature()

        for number in range(90):
            api.post(f"/{self.path(number)}")(report)


class AsyncpgDropped(_Asyncpg):
    """FastAPI: a firewall silently drops an asyncpg pool's connections"""

    row = Row.OTHER
    outside = "drop"
    waits_on = _DATABASE_SOCKET


class AsyncpgDroppedSeveralWorkers(AsyncpgDropped):
    """FastAPI: the same, with `workers = "1-2"` set"""

    row = Row.SEVERAL_WORKERS
    workers = "1-2"


class _Sqlalchemy(Case):
    def start(self) -> None:
        import sqlalchemy

        self.engine = sqlalchemy.create_engine(self.database.replace("://", "+psycopg://"))

    def work(self) -> None:
        with self.engine.connect() as connection:
            connection.exec_driver_sql(self.query)


class SqlalchemyLeak(_Sqlalchemy):
    """FastAPI `def`: SQLAlchemy connections are never closed"""

    # https://github.com/fastapi/fastapi/issues/27
    row = Row.LEAK
    waits_on = "a pool"

    def trip(self) -> None:
        self.leaked = [self.engine.connect() for _ in range(15)]  # its default size, with overflow


class SqlalchemyAsyncLeak(Case):
    """FastAPI: the same with SQLAlchemy's async engine, inside `run_sync`"""

    row = Row.LEAK
    stands_in = "load"
    waits_on = "a pool"

    async def start(self) -> None:
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

        url = self.database.replace("://", "+asyncpg://")
        self.engine = create_async_engine(url, pool_size=2, max_overflow=0)
        self.sessions = async_sessionmaker(self.engine)

    def load(self, session: Any) -> None:
        session.connection().exec_driver_sql(self.query)

    async def work(self) -> None:
        async with self.sessions() as session:
            await session.run_sync(self.load)

    async def trip(self) -> None:
        self.leaked = [await self.engine.connect() for _ in range(2)]


class _PsycopgPool(Case):
    host = "flask"

    def start(self) -> None:
        from psycopg_pool import ConnectionPool

        self.pool = ConnectionPool(self.database, open=True)

    def work(self) -> None:
        with self.pool.connection() as connection:
            connection.execute(self.query.encode())


class PsycopgPoolLeak(_PsycopgPool):
    """Flask: a psycopg pool's connections are leaked"""

    row = Row.LEAK
    waits_on = "a pool"

    def trip(self) -> None:
        self.leaked = [self.pool.getconn() for _ in range(self.pool.max_size)]


class PsycopgDropped(Case):
    """FastAPI `def`: a firewall silently drops the one psycopg connection"""

    # https://github.com/psycopg/psycopg2/issues/561
    row = Row.OTHER
    outside = "drop"
    waits_on = _DATABASE_SOCKET

    def start(self) -> None:
        import psycopg

        self.connection = psycopg.connect(self.database, autocommit=True)

    def work(self) -> None:
        self.connection.execute(self.query.encode())


class _Django(Case):
    host = "django"

    def start(self) -> None:
        from django.db import models

        meta = type("Meta", (), {"app_label": "corpus", "db_table": self.table})
        self.model: Any = type("Order", (models.Model,), {"__module__": __name__, "Meta": meta})

    def work(self) -> Any:
        self.model.objects.count()


class OwnTransaction(PsycopgPoolLeak):
    """Flask: the app's own forgotten transaction holds a table lock"""

    row = Row.NO_CURE
    waits_on = _DATABASE_SOCKET

    def trip(self) -> None:
        self.leaked = [self.pool.getconn()]
        self.leaked[0].execute(f"lock table {self.table}")


class OwnTransactionSeveralWorkers(OwnTransaction):
    """Flask: the same, with `workers = "1-2"` set"""

    row = Row.OUTSIDE_LOCK
    workers = "1-2"


class DjangoTableLock(_Django):
    """Django under ASGI: a migration holds a table lock"""

    row = None
    outside = "lock"
    patient = True
    waits_on = _DATABASE_SOCKET


class DjangoTableLockWithTimeouts(DjangoTableLock):
    """The same, with an async view, and callers set a timeout of 1 s"""

    patient = False
    sets_timeout = True

    async def work(self) -> None:
        await self.model.objects.acount()


class PsycopgTableLock(_PsycopgPool):
    """Flask and psycopg: a migration holds a table lock"""

    row = None
    outside = "lock"


class AsyncpgTableLock(_Asyncpg):
    """FastAPI and asyncpg: a migration holds a table lock"""

    row = None
    outside = "lock"


class SqlalchemyStoppedServer(_Sqlalchemy):
    """FastAPI `def` and SQLAlchemy: PostgreSQL is stopped, and later resumed"""

    row = None
    outside = "stop"


class DjangoStoppedServer(_Django):
    """Django under WSGI: PostgreSQL is stopped, and later resumed"""

    host = "django_wsgi"
    row = None
    outside = "stop"
    waits_on = _DATABASE_SOCKET


class AsyncpgStoppedServer(_Asyncpg):
    """FastAPI and asyncpg: PostgreSQL is stopped, and a new worker can't even start"""

    row = None
    outside = "stop"
    patient = True


class Overload(_Asyncpg):
    """FastAPI: three times the calls that the database can take"""

    row = None
    rate = 30

    async def work(self) -> None:
        async with self.pool.acquire() as connection:
            await connection.execute("select pg_sleep($1)", 0.3 * self.tripped)

    async def trip(self) -> None:
        asyncio.get_running_loop().call_later(1.5 * self.hang_timeout, setattr, self, "tripped", False)
