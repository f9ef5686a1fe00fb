"""Take the stacks of a responsive worker's threads and tasks, and find the calls that they belong to."""

import asyncio
import sys
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from types import FrameType
from weakref import WeakKeyDictionary

from app_protos.blame import is_in_folder
from app_protos.errors import format_call_id, printable
from app_protos.link_pb2 import Snapshot
from app_protos.report_pb2 import Stack
from app_worker.app_call import AppCall, Work
from app_worker.runtime.diagnostics import backtraces
from app_worker.runtime.diagnostics.backtraces import Backtrace
from app_worker.runtime.diagnostics.positions import Part, Position, by_call, where_most_wait
from app_worker.threads.ledger import Ledger, Offload, unwrap

WATCH_THREAD = "loop-watch"

_EXAMPLES = 8  # names and call ids that a reader is shown for each stack
# Limits on the record of cancelled calls: how many positions, how many calls in each, and for how long.
_MAX_POSITIONS, _MAX_CALLS_EACH, _MEMORY_SECONDS = 64, 1024, 300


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
        for part in self._parts_of(call, {}):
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
        return tuple(entry for entry in backtrace if is_in_folder(entry[0].co_filename, self._directory))

    def snapshot(self, calls: Iterable[AppCall], wanted: Iterable[int]) -> Snapshot:
        """The whole worker's stacks, and where the calls numbered `wanted` wait, or did until cancelled."""
        parts, numbers = self.all_parts(calls), set(wanted)
        found = by_call(part for part in parts if part.call and part.call.number in numbers)
        for number, positions in self.cancelled_at(numbers).items():
            found[number] += positions
        return Snapshot(
            stacks=_as_stacks(parts), place=where_most_wait(found.values(), parts, self._directory)
        )

    def place_of(self, call: AppCall) -> str:
        parts = list(self._parts_of(call, backtraces.current_frames()))
        return where_most_wait(by_call(parts).values(), parts, self._directory)

    def cancelled_at(self, numbers: set[int]) -> dict[int, tuple[Position, ...]]:
        """Where each of these calls stood, if it was recently cancelled."""
        found: defaultdict[int, tuple[Position, ...]] = defaultdict(tuple)
        for position, (at, cancelled) in self._cancelled.items():
            if at > time.monotonic() - _MEMORY_SECONDS:
                for number in numbers.intersection(cancelled):
                    found[number] += (position,)
        return found

    def all_parts(self, calls: Iterable[AppCall]) -> list[Part]:
        frames = backtraces.current_frames()
        # A strand can outlive the release of its call.
        owners = dict.fromkeys([*calls, *(work.call for work in self._ledger.running() if work.call)])
        parts = [part for call in owners for part in self._parts_of(call, frames)]
        parts += self._pool_threads(frames, besides=owners)
        watch = {thread.ident for thread in threading.enumerate() if thread.name == WATCH_THREAD}
        for ident in frames.keys() - watch - {part.thread for part in parts}:
            parts.append(Part(Position.of_thread(frames[ident]), None, frames[ident], ident))
        for task in asyncio.all_tasks().difference(part.source for part in parts):
            backtrace, name = backtraces.of_task(task), task.get_name()
            if backtrace and not name.startswith("link") and "/_cygrpc/" not in backtrace[0][0].co_filename:
                parts.append(Part(Position("task", backtrace), None, task))
        return parts

    def parts_and_holders(self, calls: Sequence[AppCall]) -> list[Part]:
        """The calls' tasks and threads, and the threads that they may be queueing for."""
        frames = backtraces.current_frames()
        parts = [part for call in calls for part in self._parts_of(call, frames)]
        if any(part.position.queued for part in parts):
            parts += self._pool_threads(frames, besides=set(calls))
        return parts

    def _pool_threads(self, frames: dict[int, FrameType], besides: Container[AppCall]) -> Iterator[Part]:
        """The work that runs in any pool, apart from that of the calls `besides`."""
        for offload in self._ledger.running():
            if offload.call not in besides and (position := self._position_of(offload, frames)):
                yield Part(position, None, frames.get(offload.thread), offload.thread)

    def _parts_of(self, call: AppCall, frames: dict[int, FrameType]) -> Iterator[Part]:
        found = [
            (since, Part(Position("task", backtraces.of_task(task), stranded=call.cancelled), call, task))
            for task, since in call.live_tasks()
        ]
        for work in list(call.offloads):
            if position := self._position_of(work, frames):
                found.append((work.since, Part(position, call, frames.get(work.thread), work.thread)))
        depths: dict[Position, int] = {}
        for _, part in sorted(found, key=lambda entry: entry[0]):
            depth = depths.setdefault(part.position, len(depths))
            yield part._replace(position=part.position._replace(depth=depth))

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
        at = backtraces.start_of_job(position.backtrace)
        if self._app_frames(position.backtrace[at:]):
            return position
        at += bool(at)
        return position._replace(
            backtrace=position.backtrace[:at] + self._awaited_in.get(work, ()) + position.backtrace[at:]
        )


def _as_stacks(parts: Iterable[Part]) -> Iterator[Stack]:
    """The stacks that people are shown, with identical ones grouped."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    groups: defaultdict[Position, list[Part]] = defaultdict(list)
    for part in parts:
        if part.position.backtrace:
            groups[part.position._replace(depth=0, builtin="")].append(part)
    for at, group in groups.items():
        frames = backtraces.describe(at.backtrace)
        stack = Stack(kind=at.kind, count=len(group), frames=frames, pool=at.pool, stranded=at.stranded)
        for _, call, source, thread in group[:_EXAMPLES]:
            if isinstance(source, asyncio.Task):
                name = call.name if call else source.get_name()
            else:
                name = names.get(thread, at.pool or str(thread or ""))
            stack.names.append(printable(name))
            stack.call_ids.extend([format_call_id(call.number)] if call and call.number else [])
        yield stack
