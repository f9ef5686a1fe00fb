"""Tag what a worker prints and logs with the call that it came from."""

import contextlib
import io
import logging
import os
import sys
import threading

from app_protos import output
from app_protos.errors import shorten
from app_worker.call import current_call


class _TaggedStream(io.TextIOWrapper):
    """Writes whole lines, each tagged, which covers `print` and any log handler of the app's own."""

    def __init__(self, fd: int) -> None:
        super().__init__(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        # By thread, since `print` writes its text and its line end apart.
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        lines, end, self._unfinished.text = (getattr(self._unfinished, "text", "") + text).rpartition("\n")
        if end:
            self._write_lines(lines)
        if len(self._unfinished.text) > output.LINE_LIMIT:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if text := getattr(self._unfinished, "text", ""):
            self._unfinished.text = ""
            self._write_lines(text)

    def _write_lines(self, lines: str) -> None:
        call = current_call.get()
        tag = output.tag("", call.call_id if call else "")
        _write(self.fileno(), tag + lines.replace("\n", f"\n{tag}"))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            call = getattr(record, "call", None) if record.name == "app_worker" else None
            call = call or current_call.get()
            text = shorten(self.format(record), output.LINE_LIMIT - 1000).replace("\n", output.BREAK)
            _write(2, output.tag(record.levelname.replace(" ", ""), call.call_id if call else "") + text)
        except Exception:
            self.handleError(record)


def _write(fd: int, line: str) -> None:
    data = memoryview(f"{line}\n".encode(errors="backslashreplace"))
    # The app may have made the pipe non-blocking. A lost line fails no call.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]


def capture() -> None:
    sys.stdout, sys.stderr = _TaggedStream(1), _TaggedStream(2)
    own = logging.getLogger("app_worker")
    own.addHandler(_Handler())
    own.setLevel(logging.INFO)
    own.propagate = False


def adopt_logging() -> None:
    """After the import, so that an app's own set-up wins."""
    logging.getLogger("app_worker").disabled = False  # `dictConfig` disables the loggers that it finds
    if not logging.root.handlers:
        logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s", handlers=[_Handler()])
