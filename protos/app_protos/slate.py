"""Memory that a worker writes and the front reads, for what must get past a blocked loop or a kill.

The first page says when the worker's next beat is due, and whether it may still start calls. Then each
call in flight has a slot. The worker writes the call's number there just before the handler starts, and
a small answer as soon as there is one. Once the worker is dead, the front knows exactly which calls
never started, and can still deliver answers that had not left.
"""

import mmap
import os
import struct

_HEADER = 4096
_SLOT = 16384
_DUE = struct.Struct("d")
_BARRED = _DUE.size
_LOOP_SEEN = 16
# A slot has two notes, labels and then the answer. Each opens with its call's number and its length.
_NOTE = struct.Struct("QI")
_ANSWER = _HEADER + 2048
LABELS_LIMIT = 2048 - _NOTE.size
ANSWER_LIMIT = _SLOT - 2048 - _NOTE.size


class Slate:
    """Pages cost memory only once they are written."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, 0)
        self.slots = (len(self._memory) - _HEADER) // _SLOT

    @classmethod
    def create(cls, fd: int, slots: int) -> "Slate":
        os.ftruncate(fd, _HEADER + slots * _SLOT)
        return cls(fd)

    def close(self) -> None:
        self._memory.close()

    def detach(self) -> None:
        """In a process that the app forked: write where the front does not look, and start no call."""
        self._memory = mmap.mmap(-1, len(self._memory), mmap.MAP_PRIVATE)
        self.bar()

    def beat(self, next_due: float) -> None:
        # One copy of an aligned word. `pack_into` would show the reader a zero first.
        self._memory[:8] = _DUE.pack(next_due)

    def beat_due(self) -> float:
        due: float = _DUE.unpack(self._memory[:8])[0]
        return due

    def note_loop(self, now: float, stuck: bool) -> None:
        """From another thread, while a beat is late: whether the loop has stayed in one piece of work."""
        self._memory[_LOOP_SEEN : _LOOP_SEEN + _DUE.size] = _DUE.pack(-now if stuck else now)

    def loop_seen(self) -> tuple[float, bool]:
        """The last `note_loop`'s time, and whether the loop was stuck."""
        (seen,) = _DUE.unpack(self._memory[_LOOP_SEEN : _LOOP_SEEN + _DUE.size])
        return abs(seen), seen < 0

    def bar(self) -> None:
        """The one thing that the front writes: the worker may start no more calls."""
        self._memory[_BARRED] = 1

    def unbar(self) -> None:
        self._memory[_BARRED] = 0

    def mark_started(self, slot: int, call: int) -> bool:
        """False if the call must not start."""
        if self._memory[_BARRED]:
            return False
        _NOTE.pack_into(self._memory, _ANSWER + slot * _SLOT, call, 0)
        # The front may have barred us, found no mark and sent the call elsewhere, all since the first look.
        if self._memory[_BARRED]:
            _NOTE.pack_into(self._memory, _ANSWER + slot * _SLOT, 0, 0)
            return False
        return True

    def keep_answer(self, slot: int, call: int, frame: bytes) -> None:
        if len(frame) <= ANSWER_LIMIT:
            self._write(_ANSWER + slot * _SLOT, call, frame)

    def answer(self, slot: int, call: int) -> bytes | None:
        """None if the call has not started; otherwise its END frame, or nothing if there is none."""
        return self._read(_ANSWER + slot * _SLOT, call)

    def keep_labels(self, slot: int, call: int, labels: bytes) -> None:
        self._write(_HEADER + slot * _SLOT, call, labels[:LABELS_LIMIT])

    def labels(self, slot: int, call: int) -> bytes:
        return self._read(_HEADER + slot * _SLOT, call) or b""

    def _write(self, at: int, call: int, note: bytes) -> None:
        body = at + _NOTE.size
        self._memory[body : body + len(note)] = note
        self._memory[at:body] = _NOTE.pack(call, len(note))  # last, since a kill can come between

    def _read(self, at: int, call: int) -> bytes | None:
        body = at + _NOTE.size
        number, length = _NOTE.unpack(self._memory[at:body])
        return self._memory[body : body + min(length, ANSWER_LIMIT)] if number == call else None
