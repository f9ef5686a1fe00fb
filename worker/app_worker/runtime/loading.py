"""Turn a blank process into one app's: its environment, its folder, and its code as it is on disk."""

import importlib
import inspect
import operator
import os
import sys
import tempfile
import time
import traceback
from importlib.machinery import SourceFileLoader
from typing import Any

from app_protos.errors import printable, shorten
from app_protos.link_pb2 import Assignment
from app_worker.app import App

_RUNTIME = os.path.dirname(os.path.dirname(__file__))


class StartError(Exception):
    """Its message says all; a traceback would add nothing."""


def load(assignment: Assignment) -> App:
    os.environ.update(assignment.env)
    tempfile.tempdir = None  # it caches TMPDIR
    os.chdir(assignment.directory)
    sys.path.insert(0, assignment.directory)
    sys.path_importer_cache.pop(assignment.directory, None)  # the template may have looked there
    _distrust_fresh_bytecode()
    module_name, _, attribute = assignment.app.partition(":")
    _check_not_shadowed(module_name.partition(".")[0], assignment.directory)
    module = importlib.import_module(module_name)
    try:
        found = operator.attrgetter(attribute)(module)
    except AttributeError:
        raise StartError(f"module {module_name} has no attribute {attribute!r}") from None
    if assignment.factory:
        found = found()
    if isinstance(found, App):
        return found
    if not callable(found):
        raise StartError(f"{assignment.app} is {type(found).__name__}, not an app_worker.App or an ASGI app")
    try:
        inspect.signature(found).bind("scope", "receive", "send")
    except TypeError:
        raise StartError(
            f"{assignment.app} does not take (scope, receive, send), so it is not an ASGI app. "
            "If it returns the app, set `factory = true`."
        ) from None
    return App(asgi=found)


def _check_not_shadowed(name: str, directory: str) -> None:
    loaded = sys.modules.get(name)
    own = os.path.join(directory, name)
    exists = os.path.exists(f"{own}.py") or os.path.exists(f"{own}/__init__.py")
    if loaded and exists and not (getattr(loaded, "__file__", None) or "").startswith(own):
        raise StartError(f"the app's module {name!r} has the name of one that the worker uses; rename it")


def _distrust_fresh_bytecode() -> None:
    """Python takes cached bytecode as current if its source's size and whole second match. So cache
    nothing for a file changed just now: a second edit within that second would go unseen."""
    set_data = SourceFileLoader.set_data

    def set_settled_data(self: SourceFileLoader, *args: Any, **kwargs: Any) -> None:
        if time.time() - self.path_stats(self.path)["mtime"] > 2:
            set_data(self, *args, **kwargs)

    SourceFileLoader.set_data = set_settled_data  # type: ignore[method-assign]


def module_files() -> list[str]:
    # Not by getattr, which would wake a module that imports lazily.
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [path for path in paths if isinstance(path, str)]


def describe_failure(error: BaseException) -> str:
    """The traceback, from the first frame that is the app's."""
    if isinstance(error, StartError):
        return str(error)
    trace = error.__traceback__
    while trace and (
        trace.tb_frame.f_code.co_filename.startswith(_RUNTIME)
        or trace.tb_frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen", "contextlib"))
    ):
        trace = trace.tb_next
    return printable(shorten("".join(traceback.format_exception(type(error), error, trace)).rstrip(), 16_000))
