"""The worker's heartbeat. It runs on the app's own loop, so it stops when that loop does."""

import asyncio
import logging
import sys
import threading
import time

from app_protos import link_pb2 as wire
from app_protos.blame import blame
from app_protos.errors import printable
from app_protos.link_pb2 import Report
from app_worker.runtime import stacks
from app_worker.runtime.calls import Host

log = logging.getLogger("app_worker")

_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 0.75  # hundreds of idle workers should cost almost nothing
_BLOCKED_SECONDS = 1.0


class Beats:
    def __init__(self, host: Host, hang_timeout: float) -> None:
        self.report_blocking = True
        self._host = host
        self._slate = host.slate
        self._ledger = host.loop.pools.ledger
        self._idle_seconds = max(_BUSY_SECONDS, min(_IDLE_SECONDS, hang_timeout / 4))
        self._host.beat_interval = self._idle_seconds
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
        if self._host.beat_interval != _BUSY_SECONDS and self._timer:
            self._timer.cancel()
            self._schedule(_BUSY_SECONDS)

    def report(self) -> Report:
        report = self._ledger.report()
        for thread in threading.enumerate():  # faulthandler gives only their numbers
            report.thread_names[thread.ident or 0] = printable(thread.name)
        return report

    def _schedule(self, interval: float) -> None:
        self._host.beat_interval = interval
        self._timer = self._host.loop.call_later(interval, self._beat)
        self._host.alive()

    def _beat(self) -> None:
        host = self._host
        busy, self._busy = self._busy or host.calls, False
        self._schedule(_BUSY_SECONDS if busy else self._idle_seconds)
        for call in list(host.progressed):
            call.relay_progress()
        for call, handler in list(host.watched.items()):
            if call.ended:
                del host.watched[call]
            elif error := handler.stalled(call, time.monotonic()):
                host.link.send(call.number, wire.END, failure=error.as_failure(), lingers=True)
                call.cancel()
        if host.lingering:
            host.lingering = {call for call in host.lingering if not call.release_if_quiet()}
        if self._ledger.changed:
            host.link.send(0, wire.REPORT, self.report().SerializeToString())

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
            place = blame(frames, self._host.directory)
            if self._slate.beat_due() == due and place not in told:
                told.add(place)
                log.warning(
                    "the loop has been blocked for over a second in %s; give that work to a pool", place
                )
