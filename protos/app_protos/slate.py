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
_BARRED = _DUE.size  # the offset of the flag that `bar` sets
_LOOP_SEEN = 16  # the offset of a time, which is negated if the loop was stuck
# A slot has two notes: the call's labels, and then its answer. Each starts with the call's number and the
# note's length.
_NOTE = struct.Struct("QI")
_ANSWER = _HEADER + 2048
LABELS_LIMIT = 2048 - _NOTE.size
ANSWER_LIMIT = _SLOT - 2048 - _NOTE.size


class Slate:
    """A mapping of one worker's slate. Unused slots are free, since a page costs memory only once written."""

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
        """For a child that the app forked: switch to private memory, and refuse to start calls."""
        self._memory = mmap.mmap(-1, len(self._memory), mmap.MAP_PRIVATE)
        self.bar()

    def beat(self, next_due: float) -> None:
        # Write the aligned word in one step. `pack_into` zeroes it first, and the front could read that zero.
        self._memory[:8] = _DUE.pack(next_due)

    def beat_due(self) -> float:
        due: float = _DUE.unpack(self._memory[:8])[0]
        return due

    def note_loop(self, now: float, stuck: bool) -> None:
        """Record whether the loop is stuck in one piece of work. A thread calls this while a beat is late."""
        self._memory[_LOOP_SEEN : _LOOP_SEEN + _DUE.size] = _DUE.pack(-now if stuck else now)

    def loop_seen(self) -> tuple[float, bool]:
        """When `note_loop` was last called, and whether the loop was stuck then."""
        (seen,) = _DUE.unpack(self._memory[_LOOP_SEEN : _LOOP_SEEN + _DUE.size])
        return abs(seen), seen < 0

    def bar(self) -> None:
        """Forbid the worker to start calls. This flag is the only thing that the front writes."""
        self._memory[_BARRED] = 1

    def unbar(self) -> None:
        self._memory[_BARRED] = 0

    def mark_started(self, slot: int, call: int) -> bool:
        """Record that a call is starting. Returns False if the worker is barred, and so must not start it."""
        if self._memory[_BARRED]:
            return False
        _NOTE.pack_into(self._memory, _ANSWER + slot * _SLOT, call, 0)
        # Check again. Since the first check, the front may have barred this worker, found the call unstarted,
        # and sent it to another.
        if self._memory[_BARRED]:
            _NOTE.pack_into(self._memory, _ANSWER + slot * _SLOT, 0, 0)
            return False
        return True

    def keep_answer(self, slot: int, call: int, frame: bytes) -> None:
        if len(frame) <= ANSWER_LIMIT:
            self._write(_ANSWER + slot * _SLOT, call, frame)

    def answer(self, slot: int, call: int) -> bytes | None:
        """The call's serialized END frame: None if it has not started, and b"" if no answer is stored."""
        return self._read(_ANSWER + slot * _SLOT, call)

    def keep_labels(self, slot: int, call: int, labels: bytes) -> None:
        self._write(_HEADER + slot * _SLOT, call, labels[:LABELS_LIMIT])

    def labels(self, slot: int, call: int) -> bytes:
        return self._read(_HEADER + slot * _SLOT, call) or b""

    def _write(self, at: int, call: int, note: bytes) -> None:
        body = at + _NOTE.size
        self._memory[body : body + len(note)] = note
        self._memory[at:body] = _NOTE.pack(call, len(note))  # last, so a kill leaves no partial note

    def _read(self, at: int, call: int) -> bytes | None:
        body = at + _NOTE.size
        number, length = _NOTE.unpack(self._memory[at:body])
        return self._memory[body : body + min(length, ANSWER_LIMIT)] if number == call else None
