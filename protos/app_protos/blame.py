"""Pick the one line of a stack that its reader can do something about."""

import os
import re
from collections.abc import Sequence

from app_protos.report_pb2 import StackFrame

_NOT_AT_FAULT = re.compile(r"^<|/app_(worker|protos)/|/lib(64)?/python3\.\d+/(?!\w+-packages/)")


def is_suspect(frame: StackFrame) -> bool:
    return not _NOT_AT_FAULT.search(frame.file)


def blame(frames: Sequence[StackFrame], directory: str) -> str:
    """The innermost frame of the app's own; failing that a library's; failing that any."""
    if not frames:
        return "code with no Python stack"
    suspects = list(filter(is_suspect, frames))
    own = [frame for frame in suspects if frame.file.startswith(directory) and "-packages/" not in frame.file]
    frame = (own or suspects or frames)[-1]
    return f"{os.path.basename(frame.file)}:{frame.line} {frame.function}"
