"""Replace the standard streams and logging's last resort, so that each line is tagged with its call."""

import contextlib
import io
import logging
import os
import sys
import threading

from app_protos.errors import shorten
from app_protos.formats import output_tags
from app_worker.app_call import current_call

# The runtime's own, and those that the usual servers set up. Apps log to these, and borrow their handlers.
_SERVER_LOGGERS = ("app_worker", "uvicorn", "uvicorn.access", "gunicorn.error")


class _TaggedStream(io.TextIOWrapper):
    """Writes whole lines, each tagged, which covers `print` and any log handler of the app's own."""

    mode = "w"

    def __init__(self, fd: int, name: str) -> None:
        file = io.FileIO(fd, "w", closefd=False)
        file.name = name
        super().__init__(file, "utf-8", "backslashreplace", write_through=True)
        # Kept for each thread, since `print` writes its text and its line end separately.
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        lines, end, self._unfinished.text = (getattr(self._unfinished, "text", "") + text).rpartition("\n")
        if end:
            self._write_lines(lines)
        if len(self._unfinished.text) > output_tags.LINE_LIMIT:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if text := getattr(self._unfinished, "text", ""):
            self._unfinished.text = ""
            self._write_lines(text)

    def _write_lines(self, lines: str) -> None:
        call = current_call.get()
        tag = output_tags.tag("", call.call_id if call else "")
        _write(self.fileno(), tag + lines.replace("\n", f"\n{tag}"))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            call = getattr(record, "call", None) if record.name == "app_worker" else None
            call = call or current_call.get()
            text = shorten(self.format(record), output_tags.LINE_LIMIT - 1000).replace(
                "\n", output_tags.BREAK
            )
            _write(2, output_tags.tag(record.levelname.replace(" ", ""), call.call_id if call else "") + text)
        except Exception:
            self.handleError(record)


def _write(fd: int, line: str) -> None:
    data = memoryview(f"{line}\n".encode(errors="backslashreplace"))
    # The app may have made the pipe non-blocking. A lost line fails no call.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]


class _OwnLogger(logging.Logger):
    """A logger that can't be disabled. By default `dictConfig` disables every logger that it finds."""

    disabled = property(lambda _: False, lambda *_: None)


def capture() -> None:
    # Setting `__stdout__` and `__stderr__` keeps these streams from being collected, and so closed, when an
    # app replaces `sys.stdout` with a new wrapper around its buffer.
    sys.stdout = sys.__stdout__ = _TaggedStream(1, "<stdout>")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _TaggedStream(2, "<stderr>")  # type: ignore[misc]
    logging.getLogger("app_worker").__class__ = _OwnLogger
    for name in _SERVER_LOGGERS:
        logger = logging.getLogger(name)
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # Python uses this for a record that finds no handler. Its own would lose the record's level.
    logging.lastResort = _Handler(logging.WARNING)
    logging.lastResort.setFormatter(logging.Formatter("%(name)s: %(message)s"))


def show_django_errors() -> None:
    """Log the exception behind a Django app's 500. With no LOGGING setting, Django would only e-mail it.

    Call this after the app's import, which resets Django's loggers.
    """
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    if settings is not None and settings.configured and not (settings.LOGGING or settings.DEBUG):
        logger = logging.getLogger("django.request")
        if not logger.handlers:
            handler = _Handler(logging.ERROR)
            handler.addFilter(lambda _: not logging.root.handlers)  # or the error would be logged twice
            logger.addHandler(handler)
