"""Turn a blank process into one app's: its environment, its folder, and its code."""

import importlib
import inspect
import operator
import os
import sys
import tempfile
import traceback
from typing import Any

from app_protos.errors import printable, shorten
from app_protos.formats import app_target
from app_protos.link_pb2 import Assignment
from app_worker.app import App
from app_worker.app_parts.signatures import signature_of
from app_worker.runtime.loading import asgi_or_wsgi, name_clashes
from app_worker.runtime.patches.imports import own_files

_RUNTIME = os.path.join(own_files.RUNTIME, "app_worker")
_CLASH = "the app's module {!r} has the name of one that the worker uses; rename it"


class AppLoadError(Exception):
    """A failure to start whose message is enough, so that it is shown with no traceback."""


def load(assignment: Assignment, given_directory: str) -> App:
    """Import the app.

    `assignment.directory` is what `given_directory` resolved to at the deploy. It may be gone by now.
    """
    os.environ.update(assignment.env)
    tempfile.tempdir = None  # tempfile caches TMPDIR here
    os.chdir(next(filter(os.path.isdir, (assignment.directory, given_directory, "/"))))
    sys.path.insert(0, assignment.directory)
    name_clashes.unload_clashing_modules()
    target = app_target.parse(assignment.app)
    found = _import(target.module, target.attribute)
    if target.arguments or assignment.factory:
        positional, named = target.arguments or ([], {})
        found = found(*positional, **named)
    return _as_app(found, f"{target.module}:{target.attribute}")


def _as_app(found: Any, name: str) -> App:
    if isinstance(found, App):
        return found
    if framework := _framework_with_own_server(found):
        raise AppLoadError(
            f"{name} is {framework} app, which runs only on that framework's own server. "
            "The supervisor serves ASGI and WSGI apps."
        )
    if not callable(found):
        raise AppLoadError(
            f"{name} is {type(found).__name__}, not an app_worker.App or an ASGI app, nor WSGI"
        )
    if app := asgi_or_wsgi.as_app(found):
        return app
    raise AppLoadError(
        f"{name} takes neither (scope, receive, send) nor (environ, start_response), so it is not "
        "an ASGI or a WSGI app. If it returns the app, set `factory = true`."
    )


def _framework_with_own_server(found: object) -> str:
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(found).__mro__}
    is_async_factory = inspect.iscoroutine(found) or (
        inspect.iscoroutinefunction(found) and not signature_of(found).parameters
    )
    if "aiohttp.web_app.Application" in classes or (is_async_factory and "aiohttp.web" in sys.modules):
        return "an aiohttp"
    return "a Tornado" if "tornado.httputil.HTTPServerConnectionDelegate" in classes else ""


def _import(module_name: str, attribute: str) -> Any:
    if (top := module_name.partition(".")[0]) in sys.modules and top in name_clashes.shadowed_modules():
        raise AppLoadError(_CLASH.format(top))
    try:
        module = importlib.import_module(module_name)
    except (ImportError, AttributeError) as error:
        for name in name_clashes.shadowed_modules():
            if f"'{name}'" in str(error) or f"'{name}." in str(error):
                error.add_note(_CLASH.format(name))
        raise
    except ValueError as error:
        if "uvloop" in str(error) or "threads.loop.Loop" in str(error):
            error.add_note('For an app that patches the event loop, set `loop = "asyncio"`.')
        raise
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        raise AppLoadError(f"module {module_name} has no attribute {attribute!r}") from None


def describe_failure(error: BaseException) -> str:
    """Format an error for the app's author, with a traceback that starts at the app's first frame."""
    if isinstance(error, AppLoadError):
        return str(error)
    trace = error.__traceback__
    while trace and (
        trace.tb_frame.f_code.co_filename.startswith(_RUNTIME)
        or trace.tb_frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen", "contextlib"))
    ):
        trace = trace.tb_next
    lines = traceback.format_exception(type(error), error, trace)
    machinery = ('  File "<frozen importlib', f'  File "{os.path.dirname(own_files.__file__)}/')
    text = "".join(line for line in lines if not line.startswith(machinery))
    return printable(shorten(text.rstrip(), 16_000))
