"""One look at a running worker. It reads stacks and bytecode, and runs none of the app's code."""

import asyncio
import inspect
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import WeakSet

from app_protos.link_pb2 import Look, LookRequest
from app_protos.stack_reading import waits
from app_protos.stack_reading.blame import is_suspect
from app_worker.app_call import AppCall
from app_worker.runtime.diagnostics import backtraces, holding, references
from app_worker.runtime.diagnostics.backtraces import Backtrace
from app_worker.runtime.diagnostics.stacks import Part, Position, Stacks, as_waits

# The files between the app's line and a lock, if the app takes that lock itself.
_LOCK_FILES = re.compile(r"/(threading|contextlib|asyncio/(locks|tasks|timeouts)|anyio/.*)\.py$")
_SHARED_LOCK_FILES = re.compile(r"/(multiprocessing|filelock)/")
_SIGNALS = (waits.EVENT, waits.QUEUE, waits.THREAD, waits.FUTURE)
_PLAIN_KINDS = {waits.POOL: Look.POOL, waits.SLEEP: Look.SLEEP, waits.CLIENT: Look.CLIENT}
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Looker:
    def __init__(self, stacks: Stacks, directory: str, app: str) -> None:
        """`app` is its "module:name"."""
        self.stacks = stacks
        self.directory = directory
        self._package = re.compile(rf"-packages/{re.escape(re.split('[.:]', app)[0])}(/|\.py$)")
        self._from_start_up: WeakSet[object] = WeakSet()

    def note_start_up(self) -> None:
        """Call this once the app has started."""
        self._from_start_up = WeakSet([*asyncio.all_tasks(), *threading.enumerate()])

    def look(self, request: LookRequest, calls: Iterable[AppCall]) -> Look:
        began, wanted = time.thread_time(), set(request.calls)
        chosen = [call for call in calls if request.whole or call.number in wanted]
        sight = _Sight(self, list(self.stacks.all_parts(chosen)) if request.whole else self._parts_of(chosen))
        look = Look(places=sight.places(wanted), bystanders=sight.bystanders() if request.whole else ())
        look.seconds = time.thread_time() - began
        return look

    def _parts_of(self, calls: list[AppCall]) -> list[Part]:
        """The calls' tasks and threads, and the threads that they may be queueing for."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # this frame, which would form a cycle
        parts = [part for call in calls for part in self.stacks.parts_of(call, frames)]
        if any(part.place.queued for part in parts):
            parts += self.stacks.pool_threads(frames, besides=calls)
        return parts

    def is_own(self, file: str) -> bool:
        """Whether the file is the app's: it is not installed, or is in the package that holds the app."""
        return is_suspect(file) and ("-packages/" not in file or bool(self._package.search(file)))

    def began_later(self, part: Part) -> bool:
        """Whether a task or thread began after start-up, as a job does, and a scheduler does not."""
        threads = (thread for thread in threading.enumerate() if thread.ident == part.thread)
        owner = part.source if isinstance(part.source, asyncio.Task) else next(threads, None)
        return owner not in self._from_start_up


class _Sight:
    """The tasks and threads that one look found."""

    def __init__(self, looker: Looker, parts: list[Part]) -> None:
        self._looker = looker
        self._parts = parts
        self._cancelled = looker.stacks.cancelled_waits()
        found = as_waits(parts) | self._cancelled
        self._findings = {place: waits.examine(wait, looker.directory) for place, wait in found.items()}
        self._places = {id(finding.wait): place for place, finding in self._findings.items()}
        self._samples = {part.place: part for part in parts}
        self._of_call: defaultdict[AppCall, list[Part]] = defaultdict(list)
        for part in parts:
            if part.call and part.call.number and not part.call.answered:
                self._of_call[part.call].append(part)
        self._explained: dict[tuple[Position, ...], Look.Place] = {}

    # Where calls wait.

    def places(self, wanted: set[int]) -> Iterable[Look.Place]:
        groups: defaultdict[tuple[tuple[Position, ...], bool], list[int]] = defaultdict(list)
        for call, parts in self._of_call.items():
            places = tuple(part.place for part in parts)
            has_timer = self._explain(places).waits == Look.SIGNAL and self._has_timer(call, parts)
            groups[places, has_timer].append(call.number)
        gone: defaultdict[int, list[Position]] = defaultdict(list)
        for place, wait in self._cancelled.items():
            for number in wanted.intersection(wait.calls).difference(call.number for call in self._of_call):
                gone[number].append(place)
        for number, stood in gone.items():
            groups[tuple(stood), False].append(number)
        for (places, has_timer), numbers in groups.items():
            found = Look.Place(calls=numbers, has_timer=has_timer)
            found.MergeFrom(self._explain(places))
            yield found

    def _explain(self, places: tuple[Position, ...]) -> Look.Place:
        """Where one call waits, whose tasks and threads stand at `places`."""
        if known := self._explained.get(places):
            return known
        finding, queue = waits.explain([self._findings[one] for one in places], list(self._findings.values()))
        place = self._places[id(finding.wait)]
        # The app's line may await a task that runs only a library's code.
        inner = [one for one in places if self._findings[one].cause == finding.cause and one is not place]
        innermost = place if self._findings[place].cause or not inner else inner[0]
        kind = self._kind(finding.cause, place, innermost)
        own = self._own(place.backtrace)
        found = Look.Place(waits=kind, is_queued=bool(queue), words=str(finding))
        found.hides_holder = bool(own and own[-1][0].co_flags & _GENERATOR)
        found.key = self._key(kind, finding, innermost)
        return self._explained.setdefault(places, found)

    def _key(self, kind: int, finding: waits.WaitReading, innermost: Position) -> str:
        """Many lines may use one pool or one service, so those waits are told apart by library alone."""
        if kind == Look.OWN_LOCK:
            return "its own lock"
        if kind in (Look.POOL, Look.OUTSIDE):
            files = (code.co_filename for code, _ in reversed(innermost.backtrace))
            library = next((file for file in files if is_suspect(file)), "")
            return f"{kind} {finding.cause} {'' if self._looker.is_own(library) else library}"
        return f"{kind} {finding}"

    def _kind(self, cause: str, place: Position, innermost: Position) -> "Look.Waits":
        own = self._own(place.backtrace)
        if cause == waits.LOCK:
            return self._kind_of_lock(own, innermost)
        if cause in waits.OUTSIDE:
            return Look.OUTSIDE
        if cause == waits.QUEUE and own and _takes_from_pool(*own[-1]):
            return Look.POOL
        if cause == waits.FUTURE and _waits_for_own_pool(self._samples.get(innermost)):
            return Look.POOL
        if cause in _SIGNALS or (not cause and innermost.kind in ("task", "cancelled")):
            return Look.SIGNAL
        return _PLAIN_KINDS.get(cause, Look.OTHER)

    def _kind_of_lock(self, own: Backtrace, innermost: Position) -> "Look.Waits":
        files = [code.co_filename for code, _ in innermost.backtrace]
        last_own = max((at for at, file in enumerate(files) if self._looker.is_own(file)), default=-1)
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
        timeouts = (_timeout_of_thread(part) for part in parts)
        due = [*self._timers_by_call.get(call, ()), *(call.progressed_at + one for one in timeouts if one)]
        return any(not call.deadline or at < call.deadline for at in due)

    @cached_property
    def _timers(self) -> list[references.PendingTimer]:
        return list(references.pending_timers(asyncio.get_running_loop()))

    @cached_property
    def _timers_by_call(self) -> dict[AppCall | None, list[float]]:
        found = defaultdict(list)
        for timer in self._timers:
            found[timer.call].append(timer.due)
        return found

    # What else is alive.

    def bystanders(self) -> Iterator[Look.Bystander]:
        for call, parts in self._of_call.items():
            kind = self._explain(tuple(part.place for part in parts)).waits
            yield self._bystander(kind, parts, call.number)
        for part in self._parts:
            if part.call not in self._of_call and (found := self._describe_other(part)):
                yield found
        if any(not self._releases.isdisjoint(timer.callbacks) for timer in self._timers):
            yield Look.Bystander(waits=Look.SLEEP, may_hold_lock=True)
        if any(map(_pool_fails_to_connect, self._samples.values())):
            yield Look.Bystander(waits=Look.OUTSIDE)

    def _describe_other(self, part: Part) -> Look.Bystander | None:
        """Describe a task or thread that serves no caller, unless it has nothing to do with the app."""
        place = part.place
        if place.queued:
            return None
        kind = self._kind(self._findings[place].cause, place, place)
        if kind == Look.SIGNAL and _timeout_of_thread(part):
            kind = Look.SLEEP
        files = [code.co_filename for code, _ in place.backtrace]
        is_job = bool(place.pool) or place.kind == "process" or self._looker.began_later(part)
        if self._own(place.backtrace) or place.pool or place.kind == "process":
            found = self._bystander(kind, [part])
            found.is_job = is_job
            return found
        if any("/app_worker/" in file for file in files):
            return None
        if kind == Look.SLEEP and not any(map(is_suspect, files)):  # such as a `threading.Timer`
            return Look.Bystander(waits=kind, is_job=True)
        return Look.Bystander(waits=kind) if is_job and place.kind == "task" else None

    def _bystander(self, kind: "Look.Waits", parts: Sequence[Part], call: int = 0) -> Look.Bystander:
        lines = [line for part in parts for line in part.place.backtrace]
        for frame in (frame for part in parts for frame in backtraces.frames_of(part.source)):
            lines += [(one.f_code, one.f_lineno) for one in references.suspended_generators(frame)]
        own = self._own(tuple(lines))
        return Look.Bystander(
            waits=kind,
            call=call,
            may_hold_lock=any(holding.may_hold(*line, self._releases) for line in own),
            may_hold_connection=any(holding.may_hold(*line, holding.RETURNS_CONNECTION) for line in own),
        )

    @cached_property
    def _releases(self) -> set[str]:
        return holding.names_that_release(self._looker.is_own)

    def _own(self, backtrace: Backtrace) -> Backtrace:
        return tuple(line for line in backtrace if self._looker.is_own(line[0].co_filename))


def _takes_from_pool(code: Any, line: int) -> bool:
    """Whether the queue that this line waits on is a home-made pool, and not a source of news."""
    is_named_pool = any("pool" in name.lower() for name in (code.co_qualname, *code.co_names))
    return is_named_pool or holding.gives_back(code, line, holding.PUTS)


def _local(part: Part | None, where: str, name: str) -> Any:
    """The value of a variable in the innermost of a library's frames that matches "FILE:FUNCTION"."""
    frames: list[FrameType] = backtraces.frames_of(part.source) if part else []
    for frame in reversed(frames):
        if re.search(where, f"{frame.f_code.co_filename}:{frame.f_code.co_name}"):
            return frame.f_locals.get(name)
    return None


def _timeout_of_thread(part: Part) -> float:
    """The timeout of a thread's wait for an event, queue, future or other thread, or 0."""
    if part.place.kind != "thread":
        return 0
    timeout = _local(part, r"/threading\.py:(wait|join)$", "timeout")
    return timeout if isinstance(timeout, int | float) else 0


def _waits_for_own_pool(part: Part | None) -> bool:
    """Whether a pool's thread waits for a job that queues for that same pool, which is a deadlock."""
    job = getattr(_local(part, r"/concurrent/futures/_base\.py:result$", "self"), "offload", None)
    return bool(part and job and job in job.tally.queued and job.tally.name == part.place.pool)


def _pool_fails_to_connect(part: Part) -> bool:
    """psycopg's pool connects in the background, so in an outage it looks just as if it had leaked."""
    pool = _local(part, r"/psycopg_pool/pool(_async)?\.py:getconn$", "self")
    return pool is not None and pool.get_stats().get("connections_errors", 0) > 0
