"""Requests are named by the routes that real frameworks declare, and the names have a bound."""

import random
import re
from urllib.parse import unquote_to_bytes

import django
import flask
import pytest
from django.conf import settings
from django.conf.urls.i18n import i18n_patterns
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.urls import include, path, re_path
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from app_protos.report_pb2 import HttpRoute, Manifest
from app_supervisor.routing.endpoints.paths import UNKNOWN, Paths
from app_worker.runtime.routes.route_readers import list_routes

UUID = "0b9e6f3c-52a1-4c0e-9d55-7f1a2b3c4d5e"


def view():
    pass


def paths_of(app):
    return Paths(Manifest(routes=list_routes(app)))


def check(app, expected):
    """Each key is a request, and its value the route, or None if there is none."""
    paths = paths_of(app)
    for request, route in expected.items():
        method, _, target = request.partition(" ")
        label = f"{method or 'WEBSOCKET'} {route}" if route else UNKNOWN
        assert paths.label(method, unquote_to_bytes(target)) == label, request


def fastapi_app():
    lines, orders, api = APIRouter(), APIRouter(prefix="/orders"), FastAPI()
    lines.get("/{line:int}")(view)
    lines.websocket("/live")(view)
    orders.get("/new")(view)
    orders.get("/{id}")(view)
    orders.get("/late")(view)
    orders.post("")(view)
    orders.include_router(lines, prefix="/{id}/lines")
    api.include_router(orders, prefix="/v1")
    api.get("/café/{name}.{kind}")(view)
    api.get("/files/{name:path}/meta")(view)
    api.mount("/static", StaticFiles(directory="."))
    old = Starlette(routes=[Mount("/users/{user:uuid}", routes=[Route("/posts", view)])])
    api.mount("/old", GZipMiddleware(old))
    return api


def test_fastapi_with_routers_and_mounts():
    check(
        fastapi_app(),
        {
            "GET /v1/orders/7": "/v1/orders/{id}",
            "HEAD /v1/orders/7": "/v1/orders/{id}",
            "GET /v1/orders/new": "/v1/orders/new",
            "GET /v1/orders/late": "/v1/orders/{id}",  # which was declared first
            "GET /v1/orders/": None,
            "POST /v1/orders": "/v1/orders",
            "DELETE /v1/orders": None,
            "GET /v1/orders/a/lines/3": "/v1/orders/{id}/lines/{line}",
            "GET /v1/orders//lines/3": None,
            "GET /v1/orders/a/lines/x": None,
            " /v1/orders/a/lines/live": "/v1/orders/{id}/lines/live",
            "GET /caf%C3%A9/menu.pdf": "/café/{name}.{kind}",
            "GET /files/a/meta/b/c/d/e/f/g/h/meta": "/files/{name}/meta",
            "GET /static/css/site.css": "/static/{path}",
            f"GET /old/users/{UUID}/posts": "/old/users/{user}/posts",
            "GET /old/users/me/posts": None,
            "GET /docs": "/docs",
        },
    )


def test_a_framework_is_found_behind_middleware():
    api = fastapi_app()

    async def closure(scope, receive, send):
        await api(scope, receive, send)

    class ByProtocol:
        def __init__(self, **apps):
            self.apps = apps

        async def __call__(self, scope, receive, send):
            await self.apps[scope["type"]](scope, receive, send)

    for app in (GZipMiddleware(api), closure, ByProtocol(http=GZipMiddleware(closure)), api.__call__):
        check(app, {"GET /v1/orders/7": "/v1/orders/{id}"})
    assert list_routes(view) == []


urlpatterns = [
    path("", view),
    path("orders/", include([path("<int:id>/", view), path("<slug:name>/", view)])),
    re_path(r"^articles/(?P<year>[0-9]{4})/(?:page-(?P<page>\d+)/)?$", view),
    re_path(r"^api/", include([re_path(r"^users/(?P<pk>[^/.]+)\.(?P<format>[a-z0-9]+)/?$", view)])),
    re_path(r"^admin/(?P<app_label>auth|sites)/$", view),
    re_path(r"^admin/(?P<url>.*)$", view),
    re_path(r"^blog/(\d+)/\w+$", view),
    re_path(r"^legacy/", view),
    re_path(r"^slow/(?P<bad>(a+)+)b$", view),
    path("media/<path:name>", view),
]


@pytest.mark.parametrize("handler", [ASGIHandler, WSGIHandler])
def test_django_with_include_and_re_path(handler):
    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, LANGUAGES=[("en", ""), ("pt-br", "")], LOGGING_CONFIG=None)
        django.setup()
        urlpatterns.extend(i18n_patterns(path("about/", view)))
    check(
        handler(),
        {
            "GET /": "/",
            "POST /orders/7/": "/orders/{id}/",
            "GET /orders/seven/": "/orders/{name}/",
            "GET /articles/2024/": "/articles/{year}/",
            "GET /articles/2024/page-2/": "/articles/{year}/page-{page}/",
            "GET /articles/new/": None,
            "GET /api/users/ann.json": "/api/users/{pk}.{format}",
            "GET /admin/auth/": "/admin/{app_label}/",
            "GET /admin/other/": "/admin/{url}",
            "GET /blog/3/title": "/blog/{arg}/{arg}",
            "GET /legacy/a/b": "/legacy/{path}",
            f"GET /slow/{'a' * 60_000}": None,  # the app's own expression would never finish
            "GET /media/a/b.png": "/media/{name}",
            "GET /pt-br/about/": "/{language}/about/",
            "GET /xx/about/": None,
        },
    )
    assert paths_of(handler()).label("MADEUP", b"/orders/7/") == "OTHER /orders/{id}/"


def test_flask_with_blueprints_takes_the_most_specific_rule():
    app, other, users = flask.Flask("app"), flask.Flask("other"), flask.Blueprint("users", "users")
    for rule in ("/<path:rest>", "/<name>", "/<name>/posts", "/<int(min=1):id>", "/me", "/<any(a, b):which>"):
        users.add_url_rule(rule, rule, view)
    app.register_blueprint(users, url_prefix="/users")
    other.add_url_rule("/ping", "ping", view, methods=["POST"])
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/other": other})
    check(
        ProxyFix(app),
        {
            "GET /users/me": "/users/me",
            "GET /users/7": "/users/{id}",
            "GET /users/a": "/users/{which}",
            "GET /users/ann": "/users/{name}",
            "GET /users/ann/posts": "/users/{name}/posts",
            "GET /users/ann/else": "/users/{rest}",
            "POST /other/ping": "/other/ping",
        },
    )


def test_labels_agree_with_a_plain_search_of_the_routes():
    chance = random.Random(1)
    parts = {"a": "a", "b": "b", "{x}": "[^/]+", "{x:int}": r"\d+"}
    for _ in range(200):
        routes = [chance.choices(list(parts), k=chance.randint(1, 3)) for _ in range(8)]
        routes = [route + ["{x:path}"] * (chance.random() < 0.2) for route in routes]
        paths = Paths(Manifest(routes=[HttpRoute(path="/" + "/".join(route)) for route in routes]))
        for _ in range(30):
            target = "/".join(chance.choices(["a", "b", "1", ""], k=chance.randint(1, 6)))
            fitting = (
                one for one in routes if re.fullmatch("/".join(parts.get(p, ".*") for p in one), target)
            )
            first = next(fitting, None)
            label = "GET /" + re.sub(r":\w+", "", "/".join(first)) if first else UNKNOWN
            assert paths.label("GET", f"/{target}".encode()) == label, (routes, target)


def test_no_path_becomes_a_label_unless_a_route_declares_it():
    assert Paths(Manifest()).label("GET", b"/users/alice") == UNKNOWN
    assert paths_of(fastapi_app()).label("GET", b"/users/alice") == UNKNOWN
