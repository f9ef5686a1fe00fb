"""Take the stacks of a responsive worker's threads and tasks, and find the calls that they belong to."""

import asyncio
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from app_protos.errors import format_call_id, printable
from app_protos.link_pb2 import Snapshot, Wait
from app_protos.report_pb2 import Stack
from app_protos.stack_reading.blame import is_own, start_of_job
from app_protos.stack_reading.waits import WaitReading, examine
from app_worker.app_call import AppCall, Work
from app_worker.runtime.diagnostics import backtraces
from app_worker.runtime.diagnostics.backtraces import Backtrace
from app_worker.threads.ledger import Ledger, Offload, unwrap

WATCH_THREAD = "loop-watch"

_EXAMPLES = 8  # names and call ids that a reader is shown for each stack
# Limits on the record of cancelled calls: how many positions, how many calls in each, and for how long.
_MAX_POSITIONS, _MAX_CALLS_EACH, _MEMORY_SECONDS = 64, 1024, 300


class Position(NamedTuple):
    """Where a task, thread or child process is. Those with equal positions are reported as one group."""

    kind: str
    backtrace: Backtrace
    pool: str = ""
    stranded: bool = False
    queued: bool = False
    builtin: str = ""
    depth: int = 0

    @classmethod
    def of_thread(cls, frame: FrameType, pool: str = "", stranded: bool = False) -> Self:
        """Where the thread is whose innermost frame is `frame`."""
        builtin = backtraces.callee(frame.f_code, frame.f_lasti)
        return cls("thread", backtraces.of_thread(frame), pool, stranded, builtin=builtin)


class Part(NamedTuple):
    """One task, thread or child process."""

    position: Position
    name: str
    call: AppCall | None
    source: asyncio.Task[Any] | FrameType | None = None  # the task, or the thread's innermost frame
    thread: int = 0  # the id of a thread that is in no pool


class Stacks:
    def __init__(self, ledger: Ledger, directory: str) -> None:
        self._ledger = ledger
        self._directory = directory
        # For each position, when a call was last cancelled there, and the calls' numbers.
        self._cancelled: OrderedDict[Position, tuple[float, deque[int]]] = OrderedDict()
        self._awaited_in: WeakKeyDictionary[Work, Backtrace] = WeakKeyDictionary()
        ledger.on_strand = lambda strand: self._remember_waiter(strand, strand.call)

    def remember_wait(self, call: AppCall) -> None:
        """Record where a call waits. Call this before cancelling it, which leaves no stack behind."""
        for work in list(call.offloads):
            if work.thread:
                self._remember_waiter(work, call)
        for part in self.parts_of(call, {}):
            if part.position.kind == "task" or part.position.queued:
                position = part.position._replace(kind="cancelled", stranded=False)
                _, numbers = self._cancelled.pop(position, None) or (0, deque(maxlen=_MAX_CALLS_EACH))
                numbers.append(call.number)
                self._cancelled[position] = (time.monotonic(), numbers)
        while len(self._cancelled) > _MAX_POSITIONS:
            self._cancelled.popitem(last=False)

    def _remember_waiter(self, work: Work, call: AppCall | None) -> None:
        """Record the app's line that awaits `work`. A thread for `to_thread(sock.recv)` has no app frame."""
        if call and work not in self._awaited_in:
            running = backtraces.of_thread(sys._getframe())
            waiting = [backtraces.of_task(task) for task, _ in reversed(call.live_tasks())]
            # The task that is running now awaits nothing, so its frames are on this thread's stack.
            for backtrace in (running, *waiting):
                if own := self._app_frames(backtrace):
                    self._awaited_in[work] = own[-1:]
                    return

    def _app_frames(self, backtrace: Backtrace) -> Backtrace:
        return tuple(entry for entry in backtrace if is_own(entry[0].co_filename, self._directory))

    def snapshot(self, calls: Iterable[AppCall]) -> Snapshot:
        """A snapshot of the whole worker, including the calls that were recently cancelled."""
        parts = list(self.all_parts(list(calls)))
        waits = [*as_waits(parts).values(), *self.cancelled_waits().values()]
        return Snapshot(stacks=_as_stacks(parts), waits=waits)

    def snapshot_of(self, call: AppCall) -> Snapshot:
        return Snapshot(waits=as_waits(self.parts_of(call, backtraces.current_frames())).values())

    def cancelled_waits(self) -> dict[Position, Wait]:
        """Where the calls that were recently cancelled stood."""
        return {
            position: _wait(position, list(numbers), len(numbers))
            for position, (at, numbers) in self._cancelled.items()
            if at > time.monotonic() - _MEMORY_SECONDS
        }

    def all_parts(self, calls: list[AppCall]) -> Iterator[Part]:
        frames = backtraces.current_frames()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        threads, tasks = set(frames), asyncio.all_tasks()
        running = self._ledger.running()
        # A strand can outlive the release of its call.
        for call in dict.fromkeys([*calls, *(offload.call for offload in running if offload.call)]):
            tasks.difference_update(task for task, _ in call.live_tasks())
            threads.difference_update(work.thread for work in list(call.offloads))
            yield from self.parts_of(call, frames, names)
        threads.difference_update(offload.thread for offload in running)
        yield from self.pool_threads(frames, [offload.call for offload in running if offload.call], names)
        for ident in threads:
            if (name := names.get(ident, str(ident))) != WATCH_THREAD:
                yield Part(Position.of_thread(frames[ident]), name, None, frames[ident], ident)
        for task in tasks:
            backtrace, name = backtraces.of_task(task), task.get_name()
            if backtrace and not name.startswith("link") and "/_cygrpc/" not in backtrace[0][0].co_filename:
                yield Part(Position("task", backtrace), name, None, task)

    def parts_and_holders(self, calls: Sequence[AppCall]) -> list[Part]:
        """The calls' tasks and threads, and the threads that they may be queueing for."""
        frames = backtraces.current_frames()
        parts = [part for call in calls for part in self.parts_of(call, frames)]
        if any(part.position.queued for part in parts):
            parts += self.pool_threads(frames, besides=calls)
        return parts

    def pool_threads(
        self, frames: dict[int, FrameType], besides: Iterable[AppCall], names: dict[Any, str] | None = None
    ) -> Iterator[Part]:
        """The work that runs in any pool, apart from that of the calls `besides`."""
        others = set(besides)
        for offload in self._ledger.running():
            if offload.call not in others and (position := self._position_of(offload, frames)):
                name = (names or {}).get(offload.thread, offload.tally.name)
                yield Part(position, name, None, frames.get(offload.thread))

    def parts_of(
        self, call: AppCall, frames: dict[int, FrameType], names: dict[Any, str] | None = None
    ) -> Iterator[Part]:
        found: list[tuple[float, Position, str, Any]] = [
            (since, Position("task", backtraces.of_task(task), stranded=call.cancelled), call.name, task)
            for task, since in call.live_tasks()
        ]
        for work in list(call.offloads):
            if position := self._position_of(work, frames):
                name = (names or {}).get(work.thread, position.pool)
                found.append((work.since, position, name, frames.get(work.thread)))
        depths: dict[Position, int] = {}
        for _, position, name, source in sorted(found, key=lambda entry: entry[0]):
            yield Part(position._replace(depth=depths.setdefault(position, len(depths))), name, call, source)

    def _position_of(self, work: Work, frames: dict[int, FrameType]) -> Position | None:
        pool, stranded, func = "", work.unwanted, None
        if isinstance(work, Offload):
            pool, stranded, func = work.tally.name, bool(work.stranded_at), unwrap(work.func)
            if work in work.tally.queued:
                return Position("thread", (), pool, queued=True)
        if work.in_child:
            code = getattr(func, "__code__", None)
            position = Position("process", ((code, code.co_firstlineno),) if code else (), pool, stranded)
        elif frame := frames.get(work.thread):
            position = Position.of_thread(frame, pool, stranded)
        else:
            return None
        at = start_of_job([code.co_name for code, _ in position.backtrace])
        if self._app_frames(position.backtrace[at:]):
            return position
        at += bool(at)
        return position._replace(
            backtrace=position.backtrace[:at] + self._awaited_in.get(work, ()) + position.backtrace[at:]
        )


def _as_stacks(parts: Iterable[Part]) -> Iterable[Stack]:
    """The stacks that people are shown, with identical ones grouped."""
    groups: dict[Position, Stack] = {}
    for position, name, call, *_ in parts:
        if position.backtrace:
            position = position._replace(depth=0, builtin="")
            if position not in groups:
                groups[position] = _stack(position, 0)
            stack = groups[position]
            stack.count += 1
            if stack.count <= _EXAMPLES:
                stack.names.append(printable(name))
                stack.call_ids.extend([format_call_id(call.number)] if call and call.number else [])
    return groups.values()


def as_waits(parts: Iterable[Part]) -> dict[Position, Wait]:
    groups: dict[Position, list[AppCall | None]] = {}
    for part in parts:
        groups.setdefault(part.position, []).append(part.call)
    return {
        position: _wait(position, [call.number for call in calls if call], len(calls))
        for position, calls in groups.items()
    }


def examine_all(waits: dict[Position, Wait], directory: str) -> dict[Position, WaitReading]:
    return {position: examine(wait, directory) for position, wait in waits.items()}


def _wait(position: Position, numbers: list[int], count: int) -> Wait:
    stack = _stack(position, count)
    return Wait(
        stack=stack, calls=numbers, depth=position.depth, queued=position.queued, builtin=position.builtin
    )


def _stack(position: Position, count: int) -> Stack:
    frames = backtraces.describe(position.backtrace)
    return Stack(
        kind=position.kind, count=count, frames=frames, pool=position.pool, stranded=position.stranded
    )
