"""Find the framework behind an app's middleware, and read its routes.

This imports no framework that the app has not already imported.
"""

import contextlib
import functools
import importlib
import logging
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from app_protos.errors import printable
from app_protos.report_pb2 import HttpRoute
from app_worker.runtime.routes import path_templates

log = logging.getLogger("app_worker")

# Path templates, each with its HTTP methods. None means any method.
Routes = Iterable[tuple[str, Iterable[str] | None]]

_MAX_OBJECTS = 2000  # the most objects to examine in the search for a framework
_ANGLED = re.compile(r"<(?:(\w+)(\(.*?\))?:)?(\w+)>")  # Django's and Flask's parameters


def list_routes(app: object) -> list[HttpRoute]:
    """The app's routes, in the order in which its framework tries them. Empty for an unknown framework."""
    try:
        return [
            HttpRoute(path=printable(path), methods=sorted(methods or ())) for path, methods in _find(app)
        ]
    except Exception:
        log.warning("the app's routes can't be listed, so metrics will not tell them apart", exc_info=True)
        return []


def import_django_urls() -> None:
    """Import Django's URLconf, if the app uses Django.

    Call this outside the event loop: a URLconf may query the database as it is imported, which Django forbids
    while a loop runs.
    """
    if (registry := sys.modules.get("django.apps")) and registry.apps.ready:
        with contextlib.suppress(Exception):  # `list_routes` reports it
            importlib.import_module("django.urls").get_resolver().url_patterns  # noqa: B018


def own_prefix(app: object) -> str:
    """The prefix that the app's framework is set to use in place of an ASGI scope's `root_path`, or ""."""
    framework, _ = _nearest_framework(app)
    if "fastapi.applications.FastAPI" in _classes(framework):
        return str(framework.root_path or "")
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return str(settings.FORCE_SCRIPT_NAME or "") if settings is not None and settings.configured else ""


def _find(app: object) -> Routes:
    framework, read = _nearest_framework(app)
    return read(framework)


def _nearest_framework(app: object) -> tuple[Any, Callable[[Any], Routes]]:
    """The nearest framework's app that `app` refers to, or None, with the function that reads its routes."""
    queue, seen = deque([app]), {id(app)}
    while queue and len(seen) < _MAX_OBJECTS:
        found = queue.popleft()
        if read := next((_READERS[name] for name in _classes(found) if name in _READERS), None):
            return found, read
        for inner in _wrapped(found):
            if id(inner) not in seen and (callable(inner) or type(inner) is dict):
                seen.add(id(inner))
                queue.append(inner)
    return None, lambda _: ()


def _classes(value: object) -> list[str]:
    """The full names of a value's class and its bases. `isinstance` would evaluate a lazy proxy."""
    return [f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__]


def _wrapped(value: Any) -> Iterator[object]:
    """The objects that a piece of middleware refers to, and so may pass its requests to."""
    kind = type(value)
    if kind is dict:  # such as the apps of Channels' ProtocolTypeRouter
        yield from (item for item in list(value.values())[:16] if callable(item))
    elif kind is MethodType:
        yield value.__self__
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is FunctionType:
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                yield cell.cell_contents
        yield from map(value.__globals__.get, value.__code__.co_names)
    elif not issubclass(kind, type):
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())
        for slot in getattr(kind, "__slots__", ()):
            with contextlib.suppress(AttributeError):
                yield object.__getattribute__(value, slot)


def _with_prefix(prefix: str, routes: Routes) -> Routes:
    return ((prefix + path, methods) for path, methods in routes)


def _mounted(prefix: str, app: object) -> Routes:
    inner = list(_find(app))
    yield from _with_prefix(prefix, inner)
    if not inner:
        yield f"{prefix}/{{path:path}}", None


def _starlette(app: Any) -> Routes:
    routes = list(_starlette_routes(app))
    yield from routes
    if root := getattr(app, "root_path", ""):  # FastAPI serves its routes with and without this prefix
        yield from _with_prefix(root.rstrip("/"), routes)


def _starlette_routes(app: Any) -> Routes:
    # Newer versions of FastAPI keep an included router whole, and offer this to look inside it.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for entry in flatten(app.routes):
        classes = _classes(getattr(entry, "original_route", entry))
        # In FastAPI 0.141, an included route that is not an API route has its full path only there.
        route = getattr(entry, "starlette_route", None) or entry
        if "starlette.routing.Host" in classes:
            yield from _find(route.app)
        elif path := getattr(route, "path_format", None):
            for name, convertor in route.param_convertors.items():
                path = path.replace(f"{{{name}}}", path_templates.parameter(name, convertor.regex))
            if "starlette.routing.Mount" in classes:
                yield from _mounted(path.removesuffix("/{path:path}"), route.app)
            else:
                yield path, ["WEBSOCKET"] if "starlette.routing.WebSocketRoute" in classes else route.methods


def _django(_: object) -> Routes:
    resolver = importlib.import_module("django.urls").get_resolver()
    return _with_prefix("/", _django_routes(resolver.url_patterns))


def _django_routes(entries: Iterable[Any]) -> Routes:
    for entry in entries:
        included = getattr(entry, "url_patterns", None)
        inner = [("", None)] if included is None else list(_django_routes(included))
        for prefix in _django_templates(entry.pattern, included is None):
            yield from _with_prefix(prefix, inner)


def _django_templates(pattern: Any, is_endpoint: bool) -> list[str]:
    classes = _classes(pattern)
    if "django.urls.resolvers.LocalePrefixPattern" in classes:
        codes = "|".join(code for code, _ in sys.modules["django.conf"].settings.LANGUAGES)
        return [f"{{language:{codes}}}/"] + [""] * (not pattern.prefix_default_language)
    if "django.urls.resolvers.RoutePattern" in classes:
        converters = pattern.converters
        return [
            _ANGLED.sub(lambda at: path_templates.parameter(at[3], converters[at[3]].regex), str(pattern))
        ]
    return path_templates.from_regex(str(pattern), is_endpoint)


def _flask(app: Any) -> Routes:
    def parameter(match: re.Match[str]) -> str:
        if match[1] == "any":
            return path_templates.parameter(match[3], "|".join(re.findall(r"[\w-]+", match[2])))
        return path_templates.parameter(match[3], app.url_map.converters[match[1] or "default"].regex)

    yield from _werkzeug_mounts(getattr(app, "wsgi_app", None))
    routes = [
        (_ANGLED.sub(parameter, rule.rule), ["WEBSOCKET"] if rule.websocket else rule.methods)
        for rule in app.url_map.iter_rules()
    ]
    yield from sorted(routes, key=lambda route: _vagueness(route[0]))


def _vagueness(path: str) -> list[tuple[bool, bool, bool, bool]]:
    """A sort key for Flask's rules. Flask tries the most specific first, whatever order they came in."""
    return [
        ("{" in text, ":path}" in text, text.startswith("{") and text.endswith("}"), ":" not in text)
        for text in [*path.split("/"), "{end:path}"]
    ]


def _werkzeug_mounts(app: Any) -> Routes:
    if _DISPATCHER in _classes(app):
        for prefix, mounted in sorted(app.mounts.items(), reverse=True):  # the longest first
            yield from _mounted(prefix, mounted)


def _werkzeug_dispatcher(app: Any) -> Routes:
    yield from _werkzeug_mounts(app)
    yield from _find(app.app)


_DISPATCHER = "werkzeug.middleware.dispatcher.DispatcherMiddleware"
_READERS: dict[str, Callable[[Any], Routes]] = {
    "starlette.applications.Starlette": _starlette,
    "starlette.routing.Router": _starlette,
    "django.core.handlers.base.BaseHandler": _django,
    "flask.app.Flask": _flask,
    "flask.sansio.app.App": _flask,  # Quart too
    _DISPATCHER: _werkzeug_dispatcher,
}
