"""What an app's author meets without a supervisor: App and TestClient."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel, field_validator

from app_protos.errors import CallError
from app_worker import App, AppError, context, run_in_thread
from app_worker.testing import TestClient

events = []


@asynccontextmanager
async def lifespan(app):
    events.append("start")
    yield "state"
    events.append("stop")


app = App(lifespan=lifespan)
pool = app.pool("db", threads=1)


class Login(BaseModel):
    pin: int
    extra: dict[str, int] = {}

    @field_validator("pin")
    @classmethod
    def is_long(cls, pin):
        if pin < 1000:
            raise ValueError(f"{pin} is too short")
        return pin


@app.handler
async def whoami(login: Login) -> list:
    return [login.pin, context().state, await run_in_thread(lambda: context().metadata["tenant"])]


@app.handler(pool=pool)
def letters(word: str) -> Iterator[str]:
    yield from word


@app.handler
async def endless() -> AsyncIterator[int]:
    while True:
        yield 1


@app.handler(timeout=0.05)
async def slow():
    await asyncio.Event().wait()


@app.handler
async def wrong() -> int:
    return "seven"


@app.handler
def refuse():
    raise AppError("no", code="permission_denied")


def test_the_test_client_runs_lifespan_pools_and_context():
    events.clear()
    with TestClient(app) as client:
        assert client.call("whoami", Login(pin=1234), metadata={"Tenant": "acme"}) == [1234, "state", "acme"]
        assert client.call("letters", "ab") == ["a", "b"]
        items = client.stream("endless")
        assert next(items) == 1
        items.close()
        assert events == ["start"]
    assert events == ["start", "stop"]
    assert TestClient(app).call("letters", "a") == ["a"]


@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        ("nope", "unknown_handler"),
        ("slow", "deadline_exceeded"),
        ("wrong", "handler_error"),
        ("refuse", "app_error"),
    ],
)
def test_the_test_client_fails_as_a_door_does(handler, reason):
    with pytest.raises(CallError) as raised:
        TestClient(app).call(handler)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    "login", [{"pin": "x771"}, {"pin": 771}, {"pin": 1234, "extra": {"k771": "v"}}, [771]]
)
def test_no_validation_error_quotes_its_input(login):
    with pytest.raises(CallError) as raised:
        TestClient(app).call("whoami", login)
    assert raised.value.reason == "invalid_request"
    assert "771" not in raised.value.message


def test_mistakes_are_named_as_the_app_is_defined():
    async def on_the_loop():
        pass

    for mistake, complaint in [
        (lambda: app.handler(whoami), "already has a handler"),
        (lambda: app.handler(name="x")(lambda a, b: None), "one positional argument"),
        (lambda: app.handler(pool=pool)(on_the_loop), "only a plain `def`"),
        (lambda: app.handler(timeout=0), "positive"),
        (lambda: app.pool("default"), "taken"),
        (lambda: AppError("x", code="TEAPOT"), "not a gRPC error code"),
    ]:
        with pytest.raises((ValueError, TypeError), match=complaint):
            mistake()
    with pytest.raises(RuntimeError, match="only during a call"):
        context()


def test_dev_and_the_test_client_import_nothing_that_needs_linux():
    script = (
        "import sys, app_worker.testing, app_worker.runtime.boot.worker_main\n"
        "import app_supervisor.cli.debugging, app_supervisor.processes.workers.embedded\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    linux_only = ("marks", "signals", "template", "forked", "reaper", "launcher", "memory")
    assert [name for name in loaded if name.startswith("app_") and name.endswith(linux_only)] == []
