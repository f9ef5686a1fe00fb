"""The one log: the front's records and every worker's lines. Adding to it never blocks."""

import asyncio
import contextlib
import json
import logging
import os
import re
import select
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from app_protos.errors import printable
from app_supervisor.reporting.text import escape, format_line, timestamp

_RING_BYTES = 256 * 1024
_QUEUE_BYTES = 8 << 20
_LINE_COST = 200
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)[^\s/]{1,1024}@")


class Line(NamedTuple):
    time: float
    level: str
    app: str
    pid: int
    call_id: str
    message: str
    incident: dict[str, Any] | None = None


def mask(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text) if "://" in text else text


class Lines:
    """The newest lines, up to a number of bytes."""

    def __init__(self, limit: int = _RING_BYTES) -> None:
        self.lines: deque[Line] = deque()
        self.dropped = 0
        self._room = limit

    def add(self, line: Line) -> None:
        self.lines.append(line)
        self._room -= len(line.message) + _LINE_COST
        while self._room < 0 and len(self.lines) > 1:
            self._room += len(self.lines.popleft().message) + _LINE_COST
            self.dropped += 1


class Follower:
    def __init__(self, app: str) -> None:
        self.app = app
        self.unread = Lines(1 << 20)
        self.changed = asyncio.Event()

    async def read(self) -> list[Line]:
        await self.changed.wait()
        self.changed.clear()
        unread, self.unread = self.unread, Lines(1 << 20)
        return _with_note_of_loss(unread)


class Logs(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._rings: defaultdict[str, Lines] = defaultdict(Lines)
        self._followers: set[Follower] = set()
        self._unwritten = Lines(_QUEUE_BYTES)
        self._writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, name="log writer", daemon=True).start()

    def add(self, level: str, app: str, pid: int, call_id: str, message: str, incident: Any = None) -> None:
        line = Line(time.time(), level, app, pid, call_id, mask(printable(message)), incident)
        self._rings[app].add(line)
        for follower in self._followers:
            if follower.app in ("", app):
                follower.unread.add(line)
                follower.changed.set()
        with self._changed:
            self._unwritten.add(line)
            if len(self._unwritten.lines) == 1:
                self._changed.notify_all()

    def emit(self, record: logging.LogRecord) -> None:
        """The front's own records, from any thread. `extra={"app": ...}` files one under an app."""
        fields = (record.levelname, getattr(record, "app", ""), 0, "", self.format(record))
        if threading.get_ident() == self._loop_thread:
            self.add(*fields, getattr(record, "incident", None))
        else:
            self._loop.call_soon_threadsafe(self.add, *fields)

    def recent(self, app: str) -> list[Line]:
        rings = [self._rings[app]] if app else self._rings.values()
        return sorted(
            (line for ring in rings for line in list(ring.lines)[-(1000 if app else 100) :]), key=_when
        )

    def forget(self, app: str) -> None:
        self._rings.pop(app, None)

    @contextlib.contextmanager
    def follow(self, app: str) -> Iterator[Follower]:
        self._followers.add(follower := Follower(app))
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    def flush(self) -> None:
        """Gives up if nobody is reading."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten.lines and not self._writing, 0.5)

    def _write(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._unwritten.lines)
                batch, self._unwritten, self._writing = self._unwritten, Lines(_QUEUE_BYTES), True
            data = memoryview("".join(map(self._format, _with_note_of_loss(batch))).encode())
            with contextlib.suppress(OSError):  # a closed pipe or a full disk fails no call
                while data:
                    select.select([], [2], [])  # whoever shares the pipe may have made it non-blocking
                    data = data[os.write(2, data) :]
            time.sleep(0.005)  # each wake-up takes the GIL from the loop

    def _format(self, line: Line) -> str:
        if not self.as_json:
            return escape(format_line(line)) + "\n"
        fields = {name: value for name, value in line._asdict().items() if value or name == "message"}
        return json.dumps(fields | {"time": timestamp(line.time)}) + "\n"


def _when(line: Line) -> float:
    return line.time


def _with_note_of_loss(batch: Lines) -> list[Line]:
    note = Line(
        time.time(), "WARNING", "", 0, "", f"{batch.dropped} log lines were dropped: their reader is behind"
    )
    return [note, *batch.lines] if batch.dropped else list(batch.lines)
