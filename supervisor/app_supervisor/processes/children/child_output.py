"""Read a process's output into the log, at a cost that no flood can raise past a bound."""

import asyncio
import os
import time
from collections import deque
from typing import Protocol

from app_protos.formats import output_tags
from app_protos.transport import turns

# A budget that refills each second, and can save up ten seconds' worth.
_LINES_A_SECOND = 2000
_BYTES_A_LINE = 512  # a longer line counts as several
_SAVINGS = 10 * _LINES_A_SECOND
_READ = 64 * 1024
_GATHER_SECONDS = 0.005
_LINES_A_STEP = 32


class LineSink(Protocol):
    def add(self, level: str, app: str, pid: int, call_id: str, message: str, /) -> object: ...


class ChildOutput:
    def __init__(self, logs: LineSink) -> None:
        self.app = ""
        self.pid = 0
        self._logs = logs
        self._loop = asyncio.get_running_loop()
        self._fd, self.write_end = os.pipe()
        os.set_blocking(self._fd, False)
        self._lines: deque[bytes] = deque()  # within the budget, and waiting for their turn
        self._unfinished = b""
        self._cut = False  # in the middle of a line that was too long
        self._budget = float(_SAVINGS)
        self._refilled = time.monotonic()
        self._dropped = 0
        self._listen()

    def catch_up(self) -> None:
        if self._fd >= 0:
            self._read()
        self._log_all()

    def close(self) -> None:
        self.catch_up()
        if self._fd >= 0:
            self._end()

    def _listen(self) -> None:
        if self._fd >= 0:
            self._loop.add_reader(self._fd, self._readable)

    def _readable(self) -> None:
        # Let short writes gather, rather than wake for each.
        if self._read() < _READ // 2 and self._fd >= 0:
            self._loop.remove_reader(self._fd)
            self._loop.call_later(_GATHER_SECONDS, self._listen)

    def _read(self) -> int:
        try:
            data = os.read(self._fd, _READ)
        except BlockingIOError:
            return 0
        if data:
            was_idle = not self._lines
            self._take(data)
            if was_idle and self._lines:
                turns.take(self._log_some, self)
        else:
            self._end()
        return len(data)

    def _end(self) -> None:
        self._take(b"\n")
        self._log_all()
        self._report_dropped()
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._fd = -1

    def _take(self, data: bytes) -> None:
        if self._cut:
            _, end, data = data.partition(b"\n")
            self._cut = not end
        now = time.monotonic()
        self._budget = min(_SAVINGS, self._budget + (now - self._refilled) * _LINES_A_SECOND)
        self._refilled = now
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > output_tags.LINE_LIMIT:
            lines.append(self._unfinished)
            self._unfinished, self._cut = b"", True
        for index, line in enumerate(lines):
            if self._budget < 1:
                if not self._dropped:
                    self._loop.call_later(1, self._report_dropped)
                self._dropped += len(lines) - index
                return
            self._budget -= 1 + min(len(line), output_tags.LINE_LIMIT) // _BYTES_A_LINE
            self._lines.append(line)

    def _log_some(self) -> bool:
        for _ in range(min(len(self._lines), _LINES_A_STEP)):
            line = self._lines.popleft()
            text = line[: output_tags.LINE_LIMIT].decode(errors="backslashreplace").removesuffix("\r")
            for level, call_id, message in output_tags.parse(
                text + " [cut]" * (len(line) > output_tags.LINE_LIMIT)
            ):
                self._logs.add(level, self.app, self.pid, call_id, message)
        return bool(self._lines)

    def _log_all(self) -> None:
        while self._log_some():
            pass

    def _report_dropped(self) -> None:
        if self._dropped:
            message = f"{self._dropped} lines were dropped, past the limit of {_LINES_A_SECOND} a second"
            self._logs.add("WARNING", self.app, self.pid, "", message)
            self._dropped = 0
