"""Where each task and thread of a call stands, and which of them explains why the call waits.

Hang detection, incidents and the log of slow calls all start from `explain`, so they name the same line.
"""

import asyncio
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Self

from app_protos.blame import blame, find_culprit
from app_worker.app_call import AppCall
from app_worker.runtime.diagnostics import backtraces, waits
from app_worker.runtime.diagnostics.backtraces import Backtrace


class Position(NamedTuple):
    """Where a task, thread or child process is. Those with equal positions are reported as one group."""

    kind: str
    backtrace: Backtrace
    pool: str = ""
    stranded: bool = False
    queued: bool = False  # it waits for room in `pool`, and has no frames yet
    builtin: str = ""  # the C function that a thread is in, such as "recv", which has no frame of its own
    depth: int = 0  # 0 for a call's own task. What the call started later has a higher number.

    @classmethod
    def of_thread(cls, frame: FrameType, pool: str = "", stranded: bool = False) -> Self:
        """Where the thread is whose innermost frame is `frame`."""
        builtin = backtraces.callee(frame.f_code, frame.f_lasti)
        return cls("thread", backtraces.of_thread(frame), pool, stranded, builtin=builtin)

    @property
    def runs_off_loop(self) -> bool:
        return self.kind in ("thread", "process") and not self.queued


class Part(NamedTuple):
    """One task, thread or child process."""

    position: Position
    call: AppCall | None
    source: asyncio.Task[Any] | FrameType | None  # the task, or the thread's innermost frame
    thread: int = 0


class Reading(NamedTuple):
    """What a position shows."""

    position: Position
    likelihood: int  # how likely `place` is to be the app's own line, from 0 to 3
    place: str
    cause: str
    queue: str = ""  # the pool that the call only queues for. The rest then describes that pool's threads.

    def __str__(self) -> str:
        return f"{self.place}, on {self.cause}" if self.cause else self.place

    def rank(self) -> tuple[int, bool, bool, int]:
        # Of a call's parts, one that sleeps or listens for the client is seldom what holds it up.
        informative = self.cause not in ("", waits.SLEEP, waits.CLIENT)
        return self.likelihood, informative, self.position.kind != "cancelled", self.position.depth


def read(position: Position, directory: str) -> Reading:
    """`directory` is the app's."""
    return _read(position, directory, tuple(code.co_filename for code, _ in position.backtrace))


@functools.lru_cache(128)
def _read(position: Position, directory: str, files: tuple[str, ...]) -> Reading:
    """`files` is only for the cache's key, since the same code compares equal whatever its file."""
    frames = backtraces.describe(position.backtrace[backtraces.start_of_job(position.backtrace) :])
    likelihood, at = find_culprit(frames, directory)
    # Look for the cause from the app's own line inwards, since the frames above that only led to it.
    inner = frames[at * (likelihood > 1) :]
    cause = waits.CHILD if position.kind == "process" else waits.cause_of(inner, position.builtin)
    return Reading(position, likelihood, blame(frames, directory), cause)


def by_call(parts: Iterable[Part]) -> defaultdict[int, tuple[Position, ...]]:
    """The positions of each call's parts, by its number."""
    found: defaultdict[int, tuple[Position, ...]] = defaultdict(tuple)
    for part in parts:
        if part.call:
            found[part.call.number] += (part.position,)
    return found


def explain(positions: Sequence[Position], parts: Sequence[Part], directory: str) -> Reading:
    """Choose the reading that best explains one call, whose tasks and threads stand at `positions`.

    If the call only queues for a pool, the reading is of the threads among `parts` that fill the pool.
    """
    readings = [read(position, directory) for position in positions]
    best = max(readings, key=Reading.rank)
    queue = next((position.pool for position in positions if position.queued), "")
    if queue and not (best.position.runs_off_loop and best.cause):
        holders = Counter(one for one, *_ in parts if one.pool == queue and one.runs_off_loop)
        if not holders:
            return best._replace(cause=waits.POOL)
        most = max(holders, key=lambda one: (read(one, directory).likelihood, holders[one]))
        return read(most, directory)._replace(queue=queue)
    if not best.cause:  # the app's line may await a task or thread that runs only a library's code
        depth = best.position.depth
        inner = (one.cause for one in readings if one.position.depth > depth or one.position.runs_off_loop)
        best = best._replace(cause=next((cause for cause in inner if cause not in ("", waits.CLIENT)), ""))
    return best


def where_most_wait(calls: Iterable[tuple[Position, ...]], parts: Sequence[Part], directory: str) -> str:
    """Where most of these calls wait, such as "orders.py:41 list_orders, on a lock". Empty for no calls."""
    alike: defaultdict[tuple[int, str], list[Reading]] = defaultdict(list)  # each has a reading for each call
    for positions, count in Counter(calls).items():
        reading = explain(positions, parts, directory)
        alike[reading.likelihood, str(reading)] += [reading] * count
    if not alike:
        return ""
    most, *others = sorted(alike.values(), key=lambda group: (group[0].likelihood, len(group)), reverse=True)
    if all(queues := {reading.queue for reading in most}):
        return f"{most[0]}, which fills the pool {min(queues)} that they queue for"
    # Many may wait for a lock or a pool that a few hold while they wait for something else.
    holders = next((group for group in others if group[0].cause in (*waits.OUTSIDE, waits.CHILD)), None)
    if holders and most[0].cause in (waits.LOCK, waits.POOL):
        return f"{most[0]} (and {len(holders)} in {holders[0]})"
    return str(most[0])
