"""The accounts of all work given to threads. Each piece of such work is an offload.

An offload is queued, then running, then finished. If its caller gives up while it is queued, it never starts.
If its caller gives up while it runs, it is stranded, and it keeps its slot until its thread returns. Every
step takes the ledger's lock and is safe to repeat, so either order of a race is correct.
"""

import contextvars
import functools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

from app_protos.link_pb2 import Queue, Report
from app_protos.report_pb2 import PoolFigures
from app_worker.app_call import Work, current_call

log = logging.getLogger("app_worker")

_MAX_NAMES = 64  # pool names become metric labels
# Calls that arrived together expire in any order, so queued ones may give up just before the last running one
# is stranded. Work that gave up this recently still counts as wanting a slot.
_BURST_SECONDS = 0.25


class PoolTally:
    """The offloads that are queued, running and stranded in one pool."""

    def __init__(self, name: str, width: int, capped: bool, ledger: "Ledger") -> None:
        self.ledger = ledger
        self.name = name
        self.width = width
        self.capped = capped  # counts towards max_offloads
        self.queued: OrderedDict[Offload, None] = OrderedDict()
        self.running: set[Offload] = set()
        self.strands: dict[Offload, None] = {}  # oldest first
        self.gave_up_waiting_at = 0.0


class Offload(Work):
    finished = False
    succeeded = False  # it returned without an error
    stranded_at = 0.0

    def __init__(self, tally: PoolTally, func: object) -> None:
        self.tally = tally
        self.func = func  # only for its name
        self.call = current_call.get()
        self.since = time.monotonic()

    def strand(self) -> None:
        self.tally.ledger.strand(self)


class Ledger:
    """The accounts of a set of pools. `cap` is `max_offloads`, or 0. A `quiet` ledger reports no strands."""

    def __init__(self, cap: int = 0, quiet: bool = False) -> None:
        # Re-entrant: the garbage collector can cancel a future on a thread that holds it.
        self.lock = threading.RLock()
        self.cap = cap
        self.offloads = 0  # running plus queued, in capped pools
        self.refused_at = 0.0
        self.waiting = 0  # calls of `Pool.map` that wait for room under the cap
        self.changed = True
        self.on_strand: Callable[[Offload], None] = lambda _: None
        self._quiet = quiet
        self._active: set[PoolTally] = set()
        # By pool name. Entries outlive their pools, so that gauges show zero rather than vanish.
        self._widths: dict[str, int] = {}
        self._waits: dict[str, float] = {}

    def open_tally(self, name: str, width: int, capped: bool) -> PoolTally:
        with self.lock:
            if not capped and name not in self._widths and len(self._widths) >= _MAX_NAMES:
                name = "other"
            if name not in self._widths:
                self._widths[name] = width
                self._waits[name] = 0.0
                self.changed = True
        return PoolTally(name, width, capped, self)

    def has_room(self) -> bool:
        """Whether the cap allows another offload. If not, this records that work was refused."""
        if self.cap and self.offloads >= self.cap:
            self.refused_at = time.monotonic()
            self.changed = True
            return False
        return True

    def queue(self, offload: Offload) -> None:
        tally = offload.tally
        with self.lock:
            tally.queued[offload] = None
            self._active.add(tally)
            self.offloads += tally.capped
            if offload.call:
                offload.call.offloads.add(offload)
            self.changed = True

    def start(self, offload: Offload) -> bool:
        """Mark an offload as running. False if it is no longer queued, and so must not run."""
        tally = offload.tally
        with self.lock:
            if offload not in tally.queued:
                return False
            del tally.queued[offload]
            tally.running.add(offload)
            now = time.monotonic()
            self._waits[tally.name] += now - offload.since
            offload.since = now
            self.changed = True
        if offload.unwanted:  # its caller gave up, but its pool could not dequeue it
            self.strand(offload)
        return True

    def strand(self, offload: Offload) -> None:
        """Note that nothing waits for an offload. If it is queued, it becomes a strand when it starts."""
        tally = offload.tally
        with self.lock:
            offload.unwanted = True
            if offload not in tally.running or offload in tally.strands:
                return
            tally.strands[offload] = None
            offload.stranded_at = time.monotonic()
            self.changed = True
            count = len(tally.strands)
        if not self._quiet:
            self.on_strand(offload)
            log.warning(
                "%s is stranded: its caller gave up, and it keeps its %s until it returns "
                "(%d of %d in pool %s)%s",
                *(name_of(offload.func), "process" if offload.in_child else "thread"),
                *(count, tally.width, tally.name, _labels(offload)),
                extra={"call": offload.call},
            )

    def finish(self, offload: Offload) -> None:
        """Remove an offload whose function has returned, or that will never start."""
        tally = offload.tally
        with self.lock:
            if offload.finished:
                return
            offload.finished = True
            if offload in tally.queued:
                del tally.queued[offload]
                now = time.monotonic()
                if _waits_for_others(offload):
                    tally.gave_up_waiting_at = now
                self._waits[tally.name] += now - offload.since
            tally.running.discard(offload)
            tally.strands.pop(offload, None)
            if not tally.running and not tally.queued:
                self._active.discard(tally)
            self.offloads -= tally.capped
            if offload.call:
                offload.call.completed |= offload.unwanted and offload.succeeded
                offload.call.offloads.discard(offload)
            self.changed = True

    def log_strand_return(self, offload: Offload) -> None:
        """Log that a strand has returned. This is not in `finish`, whose callers may hold the lock."""
        if offload.stranded_at and not self._quiet:
            log.info(
                "%s returned after %.1f s as a strand in pool %s%s",
                *(name_of(offload.func), time.monotonic() - offload.stranded_at, offload.tally.name),
                _labels(offload),
                extra={"call": offload.call},
            )

    def running(self) -> list[Offload]:
        with self.lock:
            return [offload for tally in self._active for offload in tally.running]

    def report(self) -> Report:
        with self.lock:
            pools = {name: PoolFigures(name=name, wait_seconds=self._waits[name]) for name in self._widths}
            wedged, blocked, queues = [], set[int](), []
            for tally in self._active:
                figures = pools[tally.name]  # several of a library's pools may share a name
                figures.threads += tally.width
                figures.busy += len(tally.running)
                figures.queued += len(tally.queued)
                figures.stranded += len(tally.strands)
                wanted_at = tally.gave_up_waiting_at + _BURST_SECONDS
                if any(map(_waits_for_others, tally.queued)):
                    wanted_at = time.monotonic()
                    waiting, holding = _numbers(tally.queued), _numbers(tally.running)
                    queues.append(Queue(waiting_calls=waiting, holding_calls=holding))
                    if len(tally.running) >= tally.width and not any(map(_has_caller, tally.running)):
                        blocked.update(waiting)
                wedged.append(_wedged_since(tally.strands, tally.width, wanted_at))
            strands = [strand for tally in self._active for strand in tally.strands]
        if self.cap:
            wedged.append(_wedged_since([s for s in strands if s.tally.capped], self.cap, self.refused_at))
        for name, figures in pools.items():
            figures.threads = figures.threads or self._widths[name]
        return Report(
            pools=pools.values(),
            blocked_calls=blocked,
            queues=queues,
            wedged_since=min(filter(None, wedged), default=0),
            oldest_strand=min((strand.stranded_at for strand in strands), default=0),
        )


def _waits_for_others(offload: Offload) -> bool:
    """Whether a queued offload waits behind another call's work.

    It may wait only behind its own call's, as in the executor that Django gives each request.
    """
    return (
        not offload.call
        or not offload.tally.running
        or any(other.call is not offload.call for other in offload.tally.running)
    )


def _has_caller(offload: Offload) -> bool:
    return bool(offload.call and not offload.call.answered and not offload.unwanted)


def _numbers(offloads: Iterable[Offload]) -> set[int]:
    return {offload.call.number for offload in offloads if offload.call and offload.call.number}


def _wedged_since(strands: Iterable[Offload], slots: int, wanted_at: float) -> float:
    """When strands took the last of `slots`, if other work has wanted one since; otherwise 0."""
    times = sorted(strand.stranded_at for strand in strands)
    return times[slots - 1] if len(times) >= slots and wanted_at >= times[slots - 1] else 0.0


def unwrap(func: object) -> object:
    """The function inside the partials that carry its arguments and its context."""
    while isinstance(func, functools.partial):
        runs_in_context = isinstance(getattr(func.func, "__self__", None), contextvars.Context)
        if runs_in_context and func.args:
            func = func.args[0]
        elif getattr(func.func, "__qualname__", "") == "SyncToAsync.thread_handler":  # asgiref's
            func = func.args[-1]
        else:
            func = func.func
    return func


def name_of(func: object) -> str:
    """A function's name, for the log. `repr` won't do, since it shows a partial's arguments."""
    func = unwrap(func)
    return func if isinstance(func, str) else str(getattr(func, "__qualname__", type(func).__qualname__))


def _labels(offload: Offload) -> str:
    labels = offload.call.labels if offload.call else None
    return "".join(f" {name}={value}" for name, value in (labels or {}).items())
