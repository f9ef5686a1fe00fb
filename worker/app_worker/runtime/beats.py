"""The worker's heartbeat. It runs on the app's own loop, so it stops when that loop does."""

import asyncio
import threading
import time

from app_protos import link_pb2 as wire
from app_protos.errors import printable
from app_protos.link_pb2 import BackgroundTask, Report
from app_worker.app_parts.background import BackgroundCall
from app_worker.runtime.link_call import CallHost
from app_worker.runtime.loop_watch import LoopWatch
from app_worker.runtime.slow_calls.sampler import Sampler

_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 0.75  # hundreds of idle workers should cost almost nothing


class Beats:
    """Writes each beat to the slate. Each beat also relays progress, checks timeouts and reports pools."""

    def __init__(self, host: CallHost, hang_timeout: float, sampler: Sampler | None) -> None:
        self.report_blocking = True
        self._host = host
        self._hang_timeout = hang_timeout
        self._sampler = sampler
        self._ledger = host.loop.pools.ledger
        self._idle_seconds = max(_BUSY_SECONDS, min(_IDLE_SECONDS, hang_timeout / 4))
        self._busy = False
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._overdue = ""
        self._background_tasks: list[BackgroundTask] = []

    def start(self) -> None:
        self._due = time.monotonic()
        self._beat()
        if self.report_blocking:
            watch = LoopWatch(
                self._host, self._hang_timeout, self._sampler.loop_runs if self._sampler else None
            )
            self._host.loop.call_soon(watch.start)  # once READY has left, since a thread is slow to start

    def speed_up(self) -> None:
        """Switch to the busy interval, because a call has come to an idle worker."""
        self._busy = True
        if self._host.beat_interval != _BUSY_SECONDS and self._timer:
            self._timer.cancel()
            self._schedule(_BUSY_SECONDS)

    def report(self) -> Report:
        report = self._ledger.report()
        report.overdue_background = self._overdue
        report.background_tasks.extend(self._background_tasks)
        for thread in threading.enumerate():  # faulthandler gives only their numbers
            report.thread_names[thread.ident or 0] = printable(thread.name)
        return report

    def _schedule(self, interval: float) -> None:
        if self._sampler and interval != self._host.beat_interval:
            self._sampler.loop_runs.set_busy(interval == _BUSY_SECONDS)
        self._host.beat_interval = interval
        self._due = time.monotonic() + interval
        self._timer = self._host.loop.call_later(interval, self._beat)
        self._host.note_alive()

    def _beat(self) -> None:
        host = self._host
        if host.background.calls:
            self._check_background()
        busy, self._busy = self._busy or host.calls, False
        self._schedule(_BUSY_SECONDS if busy else self._idle_seconds)
        for call in list(host.unrelayed):
            call.relay_progress()
        for call, handler in list(host.progress_checked.items()):
            if call.ended:
                del host.progress_checked[call]
            elif error := handler.stalled(call, time.monotonic()):
                host.link.send(call.number, wire.END, failure=error.as_failure(), lingers=True)
                call.cancel()
        if host.lingering:
            host.lingering = {call for call in host.lingering if not call.release_if_no_strands()}
        if self._ledger.changed:
            self._ledger.changed = False  # not in `report`, since the front does not keep a snapshot's report
            host.link.send(0, wire.REPORT, self.report().SerializeToString())
        if self._sampler and busy:
            self._sampler.sample()

    def _check_background(self) -> None:
        now, calls = time.monotonic(), self._host.background.calls
        if (late := now - self._due) > _BUSY_SECONDS:  # the whole worker stood still, so no task is to blame
            for call in calls:
                call.progressed_at = min(now, call.progressed_at + late)
        overdue = next((call for call in calls if call.is_overdue(now)), None)
        if bool(overdue) != bool(self._overdue):
            self._overdue = self._describe_overdue(overdue) if overdue else ""
            self._ledger.changed = True
        if (tasks := [call.describe(now) for call in calls]) != self._background_tasks:
            self._background_tasks = tasks
            self._ledger.changed = True

    def _describe_overdue(self, call: BackgroundCall) -> str:
        missed = f"missed its progress_timeout of {call.progress_timeout:g} s"
        return f"background task {call.handler} {missed} in {self._host.stacks.place_of(call)}"
