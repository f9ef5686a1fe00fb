"""Pick the line of a stack that the app's author is most likely able to fix.

The front reads stack dumps with this, and a worker its own stacks.
"""

import os
import re
from collections.abc import Sequence

from app_protos.report_pb2 import StackFrame

_NOT_AT_FAULT = re.compile(r"^<|/app_(worker|protos)/|/lib(64)?/python3\.\d+/(?!\w+-packages/)")
_PACKAGE = re.compile(r".*-packages/(\w+)")
# Libraries that call an app's code. If the app is itself an installed package, it is the first package in the
# stack that is not one of these.
_CALLERS = re.compile(
    "anyio|asgiref|channels|corsheaders|ddtrace|django|falcon|fastapi|flask|grpc|litestar|nest_asyncio|"
    "newrelic|ninja|opentelemetry|prometheus_fastapi_instrumentator|quart|rest_framework|sentry_sdk|"
    "starlette|temporalio|uvicorn|uvloop|werkzeug|whitenoise|wrapt"
)


def is_suspect(file: str) -> bool:
    """Whether the file belongs to the app or a library, rather than to Python or the worker's runtime."""
    return not _NOT_AT_FAULT.search(file)


def is_in_folder(file: str, directory: str) -> bool:
    """Whether the file is in the app's folder, and not in a virtualenv inside that folder."""
    return file.startswith(directory) and "-packages/" not in file and is_suspect(file)


def find_culprit(frames: Sequence[StackFrame], directory: str) -> tuple[int, int]:
    """Choose the frame to blame. Returns how likely it is to be the app's, from 0 to 3, and its index.

    The choice is the innermost frame in the app's folder (3); failing that, in other code that is not
    installed (2); failing that, in the package that the framework called (1).
    """
    suspects = {at: frame.file for at, frame in enumerate(frames) if is_suspect(frame.file)}
    packages = {at: match[1] for at, file in suspects.items() if (match := _PACKAGE.match(file))}
    called = next((name for name in packages.values() if not _CALLERS.fullmatch(name)), None)
    for likelihood, found in (
        (3, [at for at, file in suspects.items() if is_in_folder(file, directory)]),
        (2, [at for at in suspects if at not in packages]),
        (1, [at for at, name in packages.items() if name == called]),
    ):
        if found:
            return likelihood, found[-1]
    return 0, max(suspects, default=len(frames) - 1)


def blame(frames: Sequence[StackFrame], directory: str) -> str:
    """Describe the frame that `find_culprit` chooses, as in "orders.py:41 list_orders"."""
    if not frames:
        return "code with no Python stack"
    frame = frames[find_culprit(frames, directory)[1]]
    return f"{os.path.basename(frame.file)}:{frame.line} {frame.function}"
