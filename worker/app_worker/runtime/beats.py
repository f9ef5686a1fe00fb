"""The worker's heartbeat. It runs on the app's own loop, so it stops when that loop does."""

import asyncio
import logging
import sys
import threading
import time
from typing import TYPE_CHECKING

from app_protos import link_pb2 as wire
from app_protos.blame import blame
from app_protos.errors import printable
from app_protos.link_pb2 import Report
from app_worker.handler import Handler
from app_worker.runtime import stacks

if TYPE_CHECKING:
    from app_worker.runtime.calls import LinkCall
    from app_worker.runtime.worker import Worker

log = logging.getLogger("app_worker")

_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 0.75  # hundreds of idle workers should cost almost nothing
_BLOCKED_SECONDS = 1.0


class Beats:
    def __init__(self, worker: "Worker", hang_timeout: float) -> None:
        self.report_blocking = True
        # Calls that each beat looks after.
        self.progressed: set[LinkCall] = set()  # added to by any thread
        self.watched: dict[LinkCall, Handler] = {}
        self.lingering: set[LinkCall] = set()
        self._worker = worker
        self._slate = worker.slate
        self._ledger = worker.loop.pools.ledger
        self._idle_seconds = max(_BUSY_SECONDS, min(_IDLE_SECONDS, hang_timeout / 4))
        self._interval = self._idle_seconds
        self._busy = False
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._beat()
        if self.report_blocking:
            args = (threading.get_ident(),)
            threading.Thread(target=self._watch, args=args, name="loop-watch", daemon=True).start()

    def quicken(self) -> None:
        """A call has come to an idle worker."""
        self._busy = True
        if self._interval != _BUSY_SECONDS and self._timer:
            self._timer.cancel()
            self._schedule(_BUSY_SECONDS)

    def alive(self) -> None:
        """One turn of the loop can hold many calls and no timer. Each one that ends is a sign of life."""
        self._slate.beat(time.monotonic() + self._interval)

    def relay(self, call: "LinkCall") -> None:
        self.progressed.discard(call)
        if not call.released:
            self._worker.link.send(call.number, wire.PROGRESS, call.details)

    def report(self) -> Report:
        report = self._ledger.report()
        for thread in threading.enumerate():  # faulthandler gives only their numbers
            report.thread_names[thread.ident or 0] = printable(thread.name)
        return report

    def _schedule(self, interval: float) -> None:
        self._interval = interval
        self._timer = self._worker.loop.call_later(interval, self._beat)
        self.alive()

    def _beat(self) -> None:
        busy, self._busy = self._busy or self._worker.calls, False
        self._schedule(_BUSY_SECONDS if busy else self._idle_seconds)
        for call in list(self.progressed):
            self.relay(call)
        for call, handler in list(self.watched.items()):
            if call.ended:
                del self.watched[call]
            elif error := handler.stalled(call, time.monotonic()):
                self._worker.link.send(call.number, wire.END, failure=error.as_failure(), lingers=True)
                call.cancel()
        if self.lingering:
            self.lingering = {call for call in self.lingering if not call.release_if_quiet()}
        if self._ledger.changed:
            self._worker.link.send(0, wire.REPORT, self.report().SerializeToString())

    def _watch(self, loop_thread: int) -> None:
        """On a thread of its own: say, once for each line, what blocks the loop."""
        told = set()
        while True:
            due = self._slate.beat_due()
            time.sleep(max(0.25, due + _BLOCKED_SECONDS - time.monotonic()))
            if self._slate.beat_due() != due:
                continue
            time.sleep(0.02)  # if the whole process was frozen, the loop is waking too
            frames = stacks.frames_of(sys._current_frames().get(loop_thread))
            place = blame(frames, self._worker.directory)
            if self._slate.beat_due() == due and place not in told:
                told.add(place)
                log.warning(
                    "the loop has been blocked for over a second in %s; give that work to a pool", place
                )
