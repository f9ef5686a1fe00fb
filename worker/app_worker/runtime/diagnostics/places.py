"""Say where calls wait, and on what kind of thing, as hang detection needs to know it."""

import asyncio
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from app_protos.blame import is_suspect
from app_protos.link_pb2 import Look
from app_worker.app_call import AppCall
from app_worker.runtime.diagnostics import holding, references, waits
from app_worker.runtime.diagnostics.backtraces import Backtrace
from app_worker.runtime.diagnostics.library_state import timeout_of_thread, waits_for_own_pool
from app_worker.runtime.diagnostics.own_code import OwnCode
from app_worker.runtime.diagnostics.positions import Part, Position, Reading, explain, read

# The files between the app's line and a lock, if the app takes that lock itself.
_LOCK_FILES = re.compile(r"/(threading|contextlib|asyncio/(locks|tasks|timeouts)|anyio/.*)\.py$")
_SHARED_LOCK_FILES = re.compile(r"/(multiprocessing|filelock)/")
_SIGNALS = (waits.EVENT, waits.QUEUE, waits.THREAD, waits.FUTURE)
_PLAIN_KINDS = {waits.POOL: Look.POOL, waits.SLEEP: Look.SLEEP, waits.CLIENT: Look.CLIENT}
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Places:
    """The tasks and threads that one look found."""

    def __init__(self, own_code: OwnCode, parts: list[Part]) -> None:
        self._own_code = own_code
        self._directory = own_code.directory
        self.parts = parts
        self.samples = {part.position: part for part in parts}
        self.by_call: defaultdict[AppCall, list[Part]] = defaultdict(list)
        for part in parts:
            if part.call and part.call.number and not part.call.answered:
                self.by_call[part.call].append(part)
        self._explained: dict[tuple[Position, ...], Look.Place] = {}

    def of_calls(self, cancelled: dict[int, tuple[Position, ...]]) -> Iterable[Look.Place]:
        """`cancelled` has where calls stood, by number, which counts for those that have no part left."""
        groups: defaultdict[tuple[tuple[Position, ...], bool], list[int]] = defaultdict(list)
        for call, parts in self.by_call.items():
            positions = tuple(part.position for part in parts)
            has_timer = self._explain(positions).waits == Look.SIGNAL and self._has_timer(call, parts)
            groups[positions, has_timer].append(call.number)
        for number in cancelled.keys() - {call.number for call in self.by_call}:
            groups[cancelled[number], False].append(number)
        for (positions, has_timer), numbers in groups.items():
            found = Look.Place(calls=numbers, has_timer=has_timer)
            found.MergeFrom(self._explain(positions))
            yield found

    def kind_of_call(self, parts: Sequence[Part]) -> "Look.Waits":
        return self._explain(tuple(part.position for part in parts)).waits

    def kind_of_part(self, part: Part) -> "Look.Waits":
        return self._kind(read(part.position, self._directory).cause, part.position, part.position)

    def _explain(self, positions: tuple[Position, ...]) -> Look.Place:
        """Where one call waits, whose tasks and threads stand at `positions`."""
        if known := self._explained.get(positions):
            return known
        reading = explain(positions, self.parts, self._directory)
        position = reading.position
        # The app's line may await a task that runs only a library's code.
        inner = [
            one for one in positions if read(one, self._directory).cause == reading.cause and one != position
        ]
        innermost = position if read(position, self._directory).cause or not inner else inner[0]
        kind = self._kind(reading.cause, position, innermost)
        own = self._own_code.lines_in(position.backtrace)
        found = Look.Place(waits=kind, is_queued=bool(reading.queue), words=str(reading))
        found.hides_holder = bool(own and own[-1][0].co_flags & _GENERATOR)
        found.key = self._key(kind, reading, innermost)
        return self._explained.setdefault(positions, found)

    def _key(self, kind: int, reading: Reading, innermost: Position) -> str:
        """Many lines may use one pool or one service, so those waits are told apart by library alone."""
        if kind == Look.OWN_LOCK:
            return "its own lock"
        if kind in (Look.POOL, Look.OUTSIDE):
            files = (code.co_filename for code, _ in reversed(innermost.backtrace))
            library = next((file for file in files if is_suspect(file)), "")
            return f"{kind} {reading.cause} {'' if self._own_code.has_file(library) else library}"
        return f"{kind} {reading}"

    def _kind(self, cause: str, position: Position, innermost: Position) -> "Look.Waits":
        own = self._own_code.lines_in(position.backtrace)
        if cause == waits.LOCK:
            return self._kind_of_lock(own, innermost)
        if cause in waits.OUTSIDE:
            return Look.OUTSIDE
        if cause == waits.QUEUE and own and _takes_from_pool(*own[-1]):
            return Look.POOL
        if cause == waits.FUTURE and waits_for_own_pool(self.samples.get(innermost)):
            return Look.POOL
        if cause in _SIGNALS or (not cause and innermost.kind in ("task", "cancelled")):
            return Look.SIGNAL
        return _PLAIN_KINDS.get(cause, Look.OTHER)

    def _kind_of_lock(self, own: Backtrace, innermost: Position) -> "Look.Waits":
        files = [code.co_filename for code, _ in innermost.backtrace]
        last_own = max((at for at, file in enumerate(files) if self._own_code.has_file(file)), default=-1)
        below = files[last_own + 1 :]
        # A multiprocessing lock's `acquire` has no frame, so it looks just like a thread lock's.
        may_be_shared = (
            innermost.builtin == "acquire" and not below and "multiprocessing.synchronize" in sys.modules
        )
        if (
            may_be_shared
            or innermost.builtin in ("flock", "lockf")
            or any(map(_SHARED_LOCK_FILES.search, below))
        ):
            return Look.OUTSIDE
        is_direct = all(map(_LOCK_FILES.search, below))
        return (
            Look.OWN_LOCK
            if is_direct and own and holding.gives_back(*own[-1], holding.RELEASES)
            else Look.POOL
        )

    def _has_timer(self, call: AppCall, parts: Sequence[Part]) -> bool:
        """Whether a timer of the call's will go off before its deadline."""
        timeouts = (timeout_of_thread(part) for part in parts)
        due = [*self._timers_by_call.get(call, ()), *(call.progressed_at + one for one in timeouts if one)]
        return any(not call.deadline or at < call.deadline for at in due)

    @cached_property
    def timers(self) -> list[references.PendingTimer]:
        return list(references.pending_timers(asyncio.get_running_loop()))

    @cached_property
    def _timers_by_call(self) -> dict[AppCall | None, list[float]]:
        found = defaultdict(list)
        for timer in self.timers:
            found[timer.call].append(timer.due)
        return found


def _takes_from_pool(code: Any, line: int) -> bool:
    """Whether the queue that this line waits on is a home-made pool, and not a source of news."""
    is_named_pool = any("pool" in name.lower() for name in (code.co_qualname, *code.co_names))
    return is_named_pool or holding.gives_back(code, line, holding.PUTS)
