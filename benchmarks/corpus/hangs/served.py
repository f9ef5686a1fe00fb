"""The case that `CASE` names, as an app of the framework that `CASE_HOST` names."""

import asyncio
import contextlib
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlsplit

from benchmarks.corpus.hangs.case import signature
from benchmarks.corpus.hangs.cases import CASES

_began = time.monotonic()
case = CASES[os.environ["CASE"]]()
urlpatterns: list[Any] = []


def _view(step: Callable[[], Any], respond: Callable[[str], Any], trips: bool = False) -> Callable[..., Any]:
    """Plain or async, as `step` is. It answers with the process's id."""

    def plain(*_: Any) -> Any:
        step()
        case.tripped |= trips
        return respond(signature())

    async def waiting(*_: Any) -> Any:
        await step()
        case.tripped |= trips
        return respond(signature())

    view: Callable[..., Any] = waiting if inspect.iscoroutinefunction(step) else plain
    vars(view)["__signature__"] = inspect.Signature()  # for frameworks that read it
    return view


def _views(respond: Callable[[str], Any]) -> dict[str, Callable[..., Any]]:
    return {
        "pid": _view(int, respond),
        "work": _view(case.work, respond),
        "trip": _view(case.trip, respond, trips=True),
    }


def _note_start() -> None:
    """Add a line for this process, with its start-up time."""
    with open(os.environ["CASE_STARTS"], "a") as file:
        file.write(f"{time.monotonic() - _began}\n")


@contextlib.asynccontextmanager
async def _lifespan(_: object) -> AsyncIterator[None]:
    if inspect.isawaitable(started := case.start()):
        await started
    _note_start()
    yield


def _fastapi() -> Any:
    from fastapi import FastAPI, Request
    from starlette.background import BackgroundTask

    api = FastAPI(lifespan=_lifespan)
    for name, view in _views(str).items():
        api.post(f"/{name}")(view)
    case.add_routes(api)

    async def side_by_side(functions: list[Any]) -> None:
        await asyncio.gather(*(BackgroundTask(function)() for function in functions))

    @api.middleware("http")  # most apps have some, and it moves each route to a task of its own
    async def middleware(request: Request, call_next: Any) -> Any:
        response = await call_next(request)
        if request.url.path.endswith("/trip"):
            response.background = BackgroundTask(side_by_side, case.after_trip())
        return response

    return api


def _handler() -> Any:
    from app_worker import App

    app = App(lifespan=_lifespan)
    for name, view in _views(str).items():
        app.handler(name=name, timeout=case.declared_timeout * case.hang_timeout or None)(view)
    return app


def _flask() -> Any:
    from flask import Flask

    app = Flask(__name__)
    for name, view in _views(str).items():
        app.add_url_rule(f"/{name}", name, view, methods=["POST"])
    case.start()
    _note_start()
    return app


def plain_middleware(get_response: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Like much of Django's, it is not async, so asgiref carries each request to a thread and back."""
    return lambda request: get_response(request)


def _django(wsgi: bool = False) -> Any:
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path

    url = urlsplit(case.database)
    database = {"NAME": url.path[1:], "USER": url.username, "HOST": url.hostname, "PORT": url.port}
    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["*"],
        MIDDLEWARE=[f"{__name__}.plain_middleware"],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
    )
    urlpatterns.extend(path(name, view) for name, view in _views(HttpResponse).items())
    app = get_wsgi_application() if wsgi else get_asgi_application()
    case.start()
    _note_start()
    return app


_HOSTS: dict[str, Callable[[], Any]] = {
    "fastapi": _fastapi,
    "handler": _handler,
    "flask": _flask,
    "django": _django,
    "django_wsgi": lambda: _django(wsgi=True),
}
app = _HOSTS[os.environ["CASE_HOST"]]()
