"""Memory that a worker writes and the front reads, for what must get past a blocked loop or a kill.

Its first page says when the worker's next beat is due, and whether it may still start calls. Then each
call in flight has a slot. The worker writes the call's number there just before the handler starts, and
a small answer as soon as there is one. Once the worker is dead, the front knows exactly which calls
never started, and can still deliver answers that had not left.

The link's two rings lie before all that, in the same file.
"""

import mmap

from app_protos.process.memory_files import fixed_memory_file
from app_protos.transport.link_ring import RING_BYTES, Ring

_HEADER = 2 * RING_BYTES
_SLOTS = _HEADER + 4096
_SLOT = 16384
# The places of the header's 8-byte words.
_DUE = _HEADER // 8
_STOPPED = _DUE + 1  # the worker may start no calls
_LOOP_SEEN = _DUE + 2  # a time, which is negated if the loop was stuck
# A slot has two notes: the call's labels, and then its answer. Each starts with two words, the call's number
# and the note's length.
_NOTE_HEAD = 16
_ANSWER = _SLOTS + 2048
LABELS_LIMIT = 2048 - _NOTE_HEAD
ANSWER_LIMIT = _SLOT - 2048 - _NOTE_HEAD


def slate_file(slots: int) -> int:
    """Return the descriptor of a new, blank slate, for both sides to map."""
    return fixed_memory_file("slate", _SLOTS + slots * _SLOT)


class Slate:
    """A mapping of one worker's slate. Unused slots are free, since a page costs memory only once written."""

    def __init__(self, fd: int) -> None:
        self._use(mmap.mmap(fd, 0))
        self.slots = (len(self._memory) - _SLOTS) // _SLOT

    def _use(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.to_worker, self.to_front = Ring(memory, 0), Ring(memory, RING_BYTES)
        # These views move an aligned word in one step, so the other process never sees half of one.
        self._words = memoryview(memory).cast("Q")
        self._times = memoryview(memory).cast("d")

    def close(self) -> None:
        self._words.release()
        self._times.release()
        self._memory.close()

    def detach(self) -> None:
        """For a child that the app forked: switch to private memory, and refuse to start calls."""
        self._use(mmap.mmap(-1, len(self._memory), mmap.MAP_PRIVATE))
        self.stop_new_calls()

    def beat(self, next_due: float) -> None:
        self._times[_DUE] = next_due

    def beat_due(self) -> float:
        return self._times[_DUE]

    def note_loop(self, now: float, stuck: bool) -> None:
        """Record whether the loop is stuck in one piece of work. A thread calls this while a beat is late."""
        self._times[_LOOP_SEEN] = -now if stuck else now

    def loop_seen(self) -> tuple[float, bool]:
        """When `note_loop` was last called, and whether the loop was stuck then."""
        seen = self._times[_LOOP_SEEN]
        return abs(seen), seen < 0

    def stop_new_calls(self) -> None:
        """Forbid the worker to start calls. Beside its ring, this is all that the front writes."""
        self._words[_STOPPED] = 1

    def allow_new_calls(self) -> None:
        self._words[_STOPPED] = 0

    def mark_started(self, slot: int, call: int) -> bool:
        """Record that a call is starting. Returns False if new calls are stopped, so that it must not."""
        words, at = self._words, (_ANSWER + slot * _SLOT) // 8
        if words[_STOPPED]:
            return False
        words[at + 1] = 0
        words[at] = call
        # Check again. Since the first check, the front may have stopped new calls, found the call unstarted,
        # and sent it to another.
        if words[_STOPPED]:
            words[at] = 0
            return False
        return True

    def keep_answer(self, slot: int, call: int, frame: bytes) -> None:
        if len(frame) <= ANSWER_LIMIT:
            self._write(_ANSWER + slot * _SLOT, call, frame)

    def answer(self, slot: int, call: int) -> bytes | None:
        """The call's serialized END frame: None if it has not started, and b"" if no answer is stored."""
        return self._read(_ANSWER + slot * _SLOT, call)

    def keep_labels(self, slot: int, call: int, labels: bytes) -> None:
        self._write(_SLOTS + slot * _SLOT, call, labels[:LABELS_LIMIT])

    def labels(self, slot: int, call: int) -> bytes:
        return self._read(_SLOTS + slot * _SLOT, call) or b""

    def _write(self, at: int, call: int, note: bytes) -> None:
        """The number goes last, so that a kill leaves no partial note."""
        body, length = at + _NOTE_HEAD, len(note)
        self._memory[body : body + length] = note
        self._words[at // 8 + 1] = length
        self._words[at // 8] = call

    def _read(self, at: int, call: int) -> bytes | None:
        if self._words[at // 8] != call:
            return None
        body = at + _NOTE_HEAD
        return self._memory[body : body + min(self._words[at // 8 + 1], ANSWER_LIMIT)]
