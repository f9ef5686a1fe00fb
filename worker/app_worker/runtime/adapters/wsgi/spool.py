"""Let a WSGI reply run ahead of a slow client, through a temporary file, so that it frees its thread."""

import heapq
import os
import tempfile
import threading
import time
from collections import deque
from typing import IO, NamedTuple

from app_protos.transport.link import BATCH_BYTES
from app_worker.app_errors import CallEndedError
from app_worker.runtime.adapters.threaded import ThreadedCall

BLOCK = BATCH_BYTES
_REPLY_SHARE = 8  # one reply may fill this fraction of the spool, so that an endless one leaves room
# A thread waits for a quick client, which the spool would only slow down. It turns to the spool while its
# client is `_PATIENCE_SECONDS` behind that pace.
_QUICK_BYTES_A_SECOND = 50e6
_PATIENCE_SECONDS = 0.05
# A long download queues more blocks in memory, so that its thread and the loop take turns less often. Its
# client must first have read this much, so that clients who read nothing don't cost that memory.
_LONG_BYTES, _LONG_BLOCKS = 8 << 20, 3


class _Stored(NamedTuple):
    """A block that is in the spool."""

    offset: int
    size: int


class Spool:
    """One worker's temporary file, as slots for blocks. It exists only while some slot is in use."""

    def __init__(self, limit: int) -> None:
        self.slots = limit // BLOCK
        self._file: IO[bytes] | None = None
        self._used = 0
        self._free: list[int] = []  # a heap of the offsets of the unused slots within the file
        self._lock = threading.Lock()

    def put(self, block: bytes) -> _Stored | None:
        """Store a block. Returns None if the spool or the disk is full."""
        stored = None
        try:
            with self._lock:
                if self._used >= self.slots:
                    return None
                file = self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                stored = _Stored(heapq.heappop(self._free) if self._free else self._used * BLOCK, len(block))
                self._used += 1
            if os.pwrite(file.fileno(), block, stored.offset) == len(block):
                return stored
        except OSError:
            pass
        if stored:
            self.discard(stored)
        return None

    def take(self, stored: _Stored) -> bytes:
        assert self._file
        try:
            return os.pread(self._file.fileno(), stored.size, stored.offset)
        finally:
            self.discard(stored)

    def discard(self, stored: _Stored) -> None:
        with self._lock:
            self._used -= 1
            heapq.heappush(self._free, stored.offset)
            if not self._used and self._file:
                self._file.close()
                self._file, self._free = None, []


class Backlog:
    """The part of one reply's body that its thread has made and the loop has yet to send.

    The loop sends each byte as soon as the client has room. The backlog holds a few blocks in memory,
    and the rest in the spool. Once that is full, the thread waits for the client.
    """

    def __init__(self, call: ThreadedCall, spool: Spool) -> None:
        self._call = call
        self._spool = spool
        self._blocks: deque[bytes | _Stored] = deque()
        self._pieces: list[bytes] = []  # the newest bytes, which make less than a block
        self._pieces_size = 0
        self._sent_size = 0
        self._patience = _PATIENCE_SECONDS
        self._sending = False
        self._closed = False
        self._changed = threading.Condition()

    def write(self, data: bytes) -> None:
        """Add to the body, from the app's thread. Raises CallEndedError after `close`."""
        for at in range(0, len(data), BLOCK):
            piece = data[at : at + BLOCK]
            if self._pieces_size + len(piece) > BLOCK:
                self.make_room()
            with self._changed:
                if self._closed:
                    raise CallEndedError
                self._pieces.append(piece)
                self._pieces_size += len(piece)
                self._start_sending()

    def make_room(self) -> None:
        """Turn the newest bytes into a block. `waits.py` matches this method's name."""
        with self._changed:
            while not self._has_room() and self._patience > 0:
                began = time.monotonic()
                self._changed.wait(self._patience)
                self._patience = max(self._patience - (time.monotonic() - began), 0)
            block = self._take_pieces()
            if self._has_room() or not block:
                self._queue(block)
                return
        while True:
            has_share = len(self._blocks) <= self._spool.slots // _REPLY_SHARE
            stored = self._spool.put(block) if has_share else None  # unlocked, since a disk can be slow
            with self._changed:
                if stored or self._has_room():
                    self._queue(stored or block)
                    return
                self._changed.wait()

    def close(self) -> None:
        """Drop what is unsent, and wake the thread if it waits."""
        with self._changed:
            self._closed = True
            self._take_pieces()
            while self._blocks:
                if isinstance(block := self._blocks.pop(), _Stored):
                    self._spool.discard(block)
            self._changed.notify_all()

    def _has_room(self) -> bool:
        """Whether another block may be queued in memory."""
        return len(self._blocks) < (_LONG_BLOCKS if self._sent_size > _LONG_BYTES else 1)

    def _queue(self, block: bytes | _Stored) -> None:
        if not self._closed:
            self._blocks.append(block)
            self._start_sending()
        elif isinstance(block, _Stored):
            self._spool.discard(block)

    def _take_pieces(self) -> bytes:
        pieces, self._pieces, self._pieces_size = self._pieces, [], 0
        return b"".join(pieces)

    def _start_sending(self) -> None:
        if not self._sending:
            self._sending = True
            self._call.send_in_turn(self._send)

    async def _send(self) -> None:
        while True:
            with self._changed:
                if not self._blocks and not self._pieces:
                    self._sending = False
                    return
                block = self._blocks.popleft() if self._blocks else self._take_pieces()
                size = block.size if isinstance(block, _Stored) else len(block)
                self._sent_size += size
                self._patience = min(self._patience + size / _QUICK_BYTES_A_SECOND, _PATIENCE_SECONDS)
                self._changed.notify_all()
            try:
                await self._call.emit_body(self._spool.take(block) if isinstance(block, _Stored) else block)
            except BaseException:
                self.close()
                raise
