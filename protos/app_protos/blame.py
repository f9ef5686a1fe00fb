"""Pick the one line of a stack that its reader can do something about."""

import os
import re
from collections.abc import Sequence

from app_protos.report_pb2 import StackFrame

_NOT_AT_FAULT = re.compile(r"^<|/app_(worker|protos)/|/lib(64)?/python3\.\d+/(?!\w+-packages/)")
_PACKAGE = re.compile(r".*-packages/(\w+)")
# Libraries that call an app's code. An app that is itself installed is the first package past these.
_CALLERS = re.compile(
    "anyio|asgiref|channels|corsheaders|ddtrace|django|falcon|fastapi|flask|grpc|litestar|nest_asyncio|"
    "newrelic|ninja|opentelemetry|prometheus_fastapi_instrumentator|quart|rest_framework|sentry_sdk|"
    "starlette|temporalio|uvicorn|uvloop|werkzeug|whitenoise|wrapt"
)


def is_suspect(file: str) -> bool:
    """Whether it is the app's or a library's, and not Python's or the worker's own."""
    return not _NOT_AT_FAULT.search(file)


def is_own(file: str, directory: str) -> bool:
    """Whether it is in the app's folder, and not in a virtualenv there."""
    return file.startswith(directory) and "-packages/" not in file and is_suspect(file)


def start_of_job(functions: Sequence[str]) -> int:
    """Where a thread's present job starts in its stack.

    asgiref runs a view's blocking calls on top of the middleware that waits for that view.
    """
    return max((at for at, name in enumerate(functions) if name == "run_until_future"), default=0)


def find_culprit(frames: Sequence[StackFrame], directory: str) -> tuple[int, int]:
    """How likely the best frame is to be the app's, from 0 to 3, and that frame's index.

    It is the innermost frame in the app's folder; failing that, in other code that is not installed;
    failing that, in the package that the framework called.
    """
    suspects = {at: frame.file for at, frame in enumerate(frames) if is_suspect(frame.file)}
    packages = {at: match[1] for at, file in suspects.items() if (match := _PACKAGE.match(file))}
    called = next((name for name in packages.values() if not _CALLERS.fullmatch(name)), None)
    for likelihood, found in (
        (3, [at for at, file in suspects.items() if is_own(file, directory)]),
        (2, [at for at in suspects if at not in packages]),
        (1, [at for at, name in packages.items() if name == called]),
    ):
        if found:
            return likelihood, found[-1]
    return 0, max(suspects, default=len(frames) - 1)


def blame(frames: Sequence[StackFrame], directory: str) -> str:
    """Such as "orders.py:41 list_orders"."""
    if not frames:
        return "code with no Python stack"
    frame = frames[find_culprit(frames, directory)[1]]
    return f"{os.path.basename(frame.file)}:{frame.line} {frame.function}"
