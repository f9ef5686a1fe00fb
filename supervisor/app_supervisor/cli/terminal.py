"""Write a command's result, and its progress while the operator waits."""

import contextlib
import json
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any, Self, TextIO

from app_supervisor.cli import CommandError
from app_supervisor.reporting.text import escape


def show(arguments: Namespace, value: Any, text: str) -> None:
    if arguments.json:
        print_json(value)
    else:
        print(escape(text))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None), flush=True)


class Progress:
    """Within its `with` block, shows a line on standard error once the wait is noticeable."""

    def __init__(self, doing: str, detail: Callable[[], str] = str) -> None:
        """`detail` says how things stand. It is called on another thread, and may raise CommandError."""
        self.detail = detail
        self._doing = doing
        self._is_live = sys.stderr.isatty()
        self._done = threading.Event()
        self._writing = threading.Lock()
        self._teller = threading.Thread(target=self._tell, daemon=True)

    def __enter__(self) -> Self:
        self._teller.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._done.set()
        self._teller.join(1)

    def say(self, text: str, file: TextIO) -> None:
        """Write lines that stay, above the progress line."""
        self._write(f"{escape(text)}\n", file)

    def _tell(self) -> None:
        began, pause = time.monotonic(), 1
        while not self._done.wait(pause):
            line = f"{self._doing}, {time.monotonic() - began:.0f} s"
            with contextlib.suppress(CommandError):
                line += f": {detail}" if (detail := self.detail()) else ""
            self._write(line if self._is_live else f"{line}\n", sys.stderr)
            pause = 1 if self._is_live else 5
        self._write("", sys.stderr)

    def _write(self, text: str, file: TextIO) -> None:
        # A reader that has gone must not change how the command ends.
        with self._writing, contextlib.suppress(OSError):
            if self._is_live:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            print(text, end="", file=file, flush=True)
