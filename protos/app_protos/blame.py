"""Pick the one line of a stack that its reader can do something about."""

import os
import re
from collections.abc import Sequence

from app_protos.report_pb2 import StackFrame

_NOT_AT_FAULT = re.compile(r"^<|/app_(worker|protos)/|/lib(64)?/python3\.\d+/(?!\w+-packages/)")


def blame(frames: Sequence[StackFrame], directory: str) -> str:
    """The innermost frame of the app's own; failing that a library's; failing that any."""
    suspects = [frame for frame in frames if not _NOT_AT_FAULT.search(frame.file)]
    own = [frame for frame in suspects if frame.file.startswith(directory) and "-packages/" not in frame.file]
    if not frames:
        return "code with no Python stack"
    frame = (own or suspects or frames)[-1]
    return f"{os.path.basename(frame.file)}:{frame.line} {frame.function}"
