"""The one log: the front's records and every worker's lines. Adding to it never blocks."""

import asyncio
import contextlib
import json
import logging
import os
import select
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from app_protos.errors import format_call_id, printable, shorten
from app_supervisor.reporting.log import requests
from app_supervisor.reporting.log.requests import Request
from app_supervisor.reporting.text import escape, format_line
from app_supervisor.text.masking import mask
from app_supervisor.text.units import timestamp

_RING_BYTES = 256 * 1024
_QUEUE_BYTES = 8 << 20
_LINE_COST = 200
_SHOWN_LINES = 1000  # of one app
# The access log's lines are kept apart, so that they never push an app's own lines out of memory.
_FAILED_REQUESTS = 500  # for each app
_OTHER_REQUESTS = 20_000  # for all apps together


class Line(NamedTuple):
    time: float
    level: str
    app: str
    pid: int
    call_id: str
    message: str
    incident: dict[str, Any] | None = None
    formatted: int = 0  # if not 0, `message` is this many whole lines, ready to write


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
            oldest = self.lines.popleft()
            self._room += len(oldest.message) + _LINE_COST
            self.dropped += oldest.formatted or 1


class Follower:
    def __init__(self, app: str, call_id: str) -> None:
        self.app = app
        self.call_id = call_id
        self.unread = Lines(1 << 20)
        self.changed = asyncio.Event()

    def offer(self, line: Line) -> None:
        if self.app in ("", line.app) and self.call_id in ("", line.call_id):
            self.unread.add(line)
            self.changed.set()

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
        self._failed: defaultdict[str, deque[tuple[float, Request]]] = defaultdict(
            lambda: deque(maxlen=_FAILED_REQUESTS)
        )
        self._succeeded: deque[tuple[float, list[Request]]] = deque()
        self._succeeded_count = 0
        self._followers: set[Follower] = set()
        self._unwritten = Lines(_QUEUE_BYTES)
        self._writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, name="log writer", daemon=True).start()

    def add(self, level: str, app: str, pid: int, call_id: str, message: str, incident: Any = None) -> None:
        line = Line(time.time(), level, app, pid, call_id, mask(printable(message)), incident)
        self._rings[app].add(line)
        for follower in self._followers:
            follower.offer(line)
        self._queue(line)

    def add_requests(self, batch: list[Request]) -> None:
        now = time.time()
        text = (requests.as_json if self.as_json else requests.as_text)(batch, now)
        self._queue(Line(now, "", "", 0, "", text, formatted=len(batch)))
        for follower in self._followers:
            for request in batch:
                follower.offer(_request_line(now, request))
        if failed := [request for request in batch if request[0].failed]:
            batch = [request for request in batch if not request[0].failed]
            for request in failed:
                self._failed[request[0].app].append((now, request))
        if batch:
            self._succeeded.append((now, batch))
            self._succeeded_count += len(batch)
        while self._succeeded_count > _OTHER_REQUESTS:
            self._succeeded_count -= len(self._succeeded.popleft()[1])

    def _queue(self, line: Line) -> None:
        with self._changed:
            self._unwritten.add(line)
            if len(self._unwritten.lines) == 1:
                self._changed.notify_all()

    def emit(self, record: logging.LogRecord) -> None:
        """Log one of the front's own records, from any thread.

        `extra={"app": ...}` files it under an app, and "call_id" under a call.
        """
        app, call_id = getattr(record, "app", ""), getattr(record, "call_id", "")
        fields = (record.levelname, app, 0, call_id, self.format(record))
        if threading.get_ident() == self._loop_thread:
            self.add(*fields, getattr(record, "incident", None))
        else:
            self._loop.call_soon_threadsafe(self.add, *fields)

    def history(self, app: str, call_id: str = "") -> list[Line]:
        """The newest lines, or all that are kept of one call. An empty `app` means all."""
        apps = [app] if app else [*self._rings.keys() | self._failed.keys()]
        succeeded = [
            (when, request)
            for when, batch in self._succeeded
            for request in batch
            if not app or request[0].app == app
        ]
        rings = [self._rings[name].lines for name in apps if name in self._rings]
        groups = [succeeded, *(self._failed[name] for name in apps if name in self._failed)]
        if call_id:
            lines = [line for ring in rings for line in ring if line.call_id == call_id]
            found = [pair for group in groups for pair in group if format_call_id(pair[1][1]) == call_id]
        else:
            count = _SHOWN_LINES if app else _SHOWN_LINES // 10
            lines = [line for ring in rings for line in list(ring)[-count:]]
            found = [pair for group in groups for pair in list(group)[-count:]]
        return sorted(lines + [_request_line(*pair) for pair in found], key=lambda line: line.time)

    def last_lines(self, app: str, pid: int) -> list[str]:
        """Return one worker's last lines, for its incident."""
        lines = [line for line in self._rings[app].lines if line.pid == pid]
        return [shorten(format_line(line), 4000) for line in lines[-50:]]

    def forget(self, app: str) -> None:
        self._rings.pop(app, None)
        self._failed.pop(app, None)

    @contextlib.contextmanager
    def follow(self, app: str, call_id: str = "") -> Iterator[Follower]:
        self._followers.add(follower := Follower(app, call_id))
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    def flush(self) -> None:
        """Wait for queued lines to be written, but only briefly, in case nobody reads standard error."""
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
            time.sleep(0.005)  # let lines gather, since each wake-up takes the GIL from the loop

    def _format(self, line: Line) -> str:
        if line.formatted:
            return line.message
        if not self.as_json:
            return escape(format_line(line)) + "\n"
        fields = {name: value for name, value in line._asdict().items() if value or name == "message"}
        return json.dumps(fields | {"time": timestamp(line.time)}) + "\n"


def _request_line(when: float, request: Request) -> Line:
    outcome, number = request[:2]
    return Line(when, outcome.level, outcome.app, 0, format_call_id(number), requests.message(request))


def _with_note_of_loss(batch: Lines) -> list[Line]:
    note = Line(
        time.time(), "WARNING", "", 0, "", f"{batch.dropped} log lines were dropped: their reader is behind"
    )
    return [note, *batch.lines] if batch.dropped else list(batch.lines)
