"""Reads orders from SQLite. Its handlers are plain functions, so they run in the default pool."""

import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing

from pydantic import BaseModel

from app_worker import App, AppError, context


class Order(BaseModel):
    id: int
    item: str
    city: str


@asynccontextmanager
async def lifespan() -> AsyncIterator[str]:
    rows = [(1, "kettle", "Lisbon"), (2, "teapot", "Osaka"), (3, "tray", "Lisbon")]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/orders.sqlite"
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("create table orders (id integer primary key, item text, city text)")
            database.executemany("insert into orders values (?, ?, ?)", rows)
        yield path


app = App(lifespan=lifespan)


def select(condition: str, value: object) -> Iterator[Order]:
    with closing(sqlite3.connect(context().state, timeout=5)) as database:
        for number, item, city in database.execute(f"select * from orders where {condition}", [value]):
            yield Order(id=number, item=item, city=city)


@app.handler(idempotent=True)
def get(number: int) -> Order:
    """One order, by its number."""
    if orders := list(select("id = ?", number)):
        return orders[0]
    raise AppError(f"there is no order {number}", code="NOT_FOUND")


@app.handler(idempotent=True)
def in_city(city: str) -> Iterator[Order]:
    """Every order that goes to a city."""
    yield from select("city = ?", city)
