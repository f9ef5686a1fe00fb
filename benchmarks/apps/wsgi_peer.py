"""For gunicorn: its process id, with no framework in the way."""

import importlib
import os
from collections.abc import Callable
from typing import Any

for library in os.environ.get("LIBRARIES", "").split():
    importlib.import_module(library)


def app(environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
    body = b"%d" % os.getpid()
    start_response("200 OK", [("content-length", str(len(body)))])
    return [body]
