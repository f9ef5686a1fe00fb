"""Tell an ASGI app from a WSGI app, by the arguments that it takes."""

import inspect
from collections.abc import Callable
from typing import Any

from app_worker.app import App
from app_worker.app_parts.signatures import signature_of


def as_app(found: Callable[..., Any]) -> App | None:
    """Wrap an ASGI or WSGI callable in an `App`. None if it is neither, as with a factory."""
    signature = signature_of(found)
    takes = {count for count in (0, 2, 3) if _binds(signature, count)}
    if any(map(inspect.iscoroutinefunction, (found, type(found).__call__))):
        return App(asgi=found) if 3 in takes else None
    if 0 not in takes:
        return App(wsgi=found) if 2 in takes else App(asgi=found) if 3 in takes else None
    if all(parameter.kind != parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
        return None
    return App(asgi=found) if _wraps_asgi(found) else App(wsgi=found)


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _wraps_asgi(wrapper: Callable[..., Any]) -> bool:
    """Whether a plain wrapper that takes `*args` holds an ASGI app. This calls the wrapper to find out.

    The app inside does not run: a WSGI app refuses a third argument, and an ASGI app's coroutine is closed
    before it starts.
    """
    try:
        result = wrapper({"type": "lifespan"}, None, None)
    except Exception:
        return False
    if inspect.iscoroutine(result):
        result.close()
    return inspect.isawaitable(result)
