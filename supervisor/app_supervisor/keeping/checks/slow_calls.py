"""Ask workers where one app's slow calls spent their time. Log each, and keep each route's usual places."""

import logging
import math
import time
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from app_protos import link_pb2 as wire
from app_protos.errors import format_call_id
from app_protos.link_pb2 import Explanation
from app_supervisor.detection.routes.findings import with_slow_call
from app_supervisor.host.services import StartTask
from app_supervisor.keeping.plan.app_state import WorkerPhase
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, CallKind
from app_supervisor.routing.endpoints.paths import UNKNOWN
from app_supervisor.text.units import duration

log = logging.getLogger("app_supervisor")

_PLACE_SECONDS = 1  # a call that takes this long counts towards its route's places, even if it gets no line
_CALLS_PER_QUESTION = 256
_ANSWER_SECONDS = 30  # a blocked loop answers once it runs again
# Calls that still run are asked about too, to recognise long polls and in case their worker is lost.
_RUNNING_SECONDS = 0.5
_WINDOW_SECONDS, _LINES_PER_ROUTE, _LINES_PER_APP = 30, 10, 50
_CUT_SHORT = ("deadline_exceeded", "cancelled", "worker_lost")


class _Slow(NamedTuple):
    """What is needed of a slow call, which may hold a large reply."""

    number: int
    route: str
    title: str  # the route, with its method even if it is unknown
    began: float
    ended: float
    queued: Explanation  # its wait in the front
    is_stream: bool
    error: str


class SlowCalls:
    def __init__(self, queue: AppQueue, start_task: StartTask) -> None:
        self._queue = queue
        self._start_task = start_task
        self._ended: defaultdict[int, list[_Slow]] = defaultdict(list)  # by pid, until that worker is asked
        self._asking: set[int] = set()  # pids
        self._so_far: defaultdict[int, dict[int, Explanation]] = defaultdict(dict)  # by pid, then by call
        self._running_at = 0.0
        self._lines = Counter[str]()  # in this window, by route
        self._window_ends_at = 0.0
        self._unlogged = 0
        queue.on_slow = self._note
        self._follow_settings()

    def review(self, workers: list[KeptWorker], now: float) -> None:
        self._follow_settings()
        self._roll_window(now)
        if wants_running := now >= self._running_at:
            self._running_at = now + _RUNNING_SECONDS
        for worker in workers:
            if worker.pid not in self._asking and worker.settings.slow_after:
                running = _running(worker, now) if wants_running else []
                if (ended := self._ended.pop(worker.pid, [])) or running:
                    self._asking.add(worker.pid)
                    self._start_task(partial(self._ask, worker, ended, running))
        for pid in self._ended.keys() - {worker.pid for worker in workers if worker.settings.slow_after}:
            self._report_unasked(pid)

    def forget(self, worker: KeptWorker) -> None:
        self._report_unasked(worker.pid)
        self._so_far.pop(worker.pid, None)

    def _follow_settings(self) -> None:
        slow_after = self._queue.settings.slow_after
        self._queue.slow_from = min(slow_after, _PLACE_SECONDS) if slow_after else math.inf

    def _note(self, call: Call) -> None:
        if not _may_be_slow(call):
            return
        waiting = self._ended[call.lane.pid if call.lane else 0]
        # Long polls often end all at once, and must leave room for other routes' calls.
        may_be_poll = self._queue.figures.tally(call.name).polled_at
        if len(waiting) < (_CALLS_PER_QUESTION // 2 if may_be_poll else _CALLS_PER_QUESTION):
            waiting.append(_describe(call, time.monotonic()))

    async def _ask(self, worker: KeptWorker, ended: list[_Slow], running: list[_Slow]) -> None:
        request = wire.SlowCalls()
        for one in (*ended, *running):
            request.calls.add(number=one.number, began=one.began, ended=one.ended, streams=one.is_stream)
        known = self._so_far[worker.pid]
        try:
            answer = await worker.process.ask(wire.EXPLAIN, _ANSWER_SECONDS, request.SerializeToString())
        finally:
            self._asking.discard(worker.pid)
        found = dict(wire.Explanations.FromString(answer or b"").calls)
        for one in ended:
            one.queued.seconds = max(one.queued.seconds, worker.started_at - one.began)
            self._report(one, found.get(one.number, known.get(one.number)))
        if answer is not None and running:
            known.clear()
        for one in running:
            if one.number in found:
                known[one.number] = found[one.number]
                self._note_if_poll(one, found[one.number])

    def _report_unasked(self, pid: int) -> None:
        for one in self._ended.pop(pid, ()):
            self._report(one, self._so_far.get(pid, {}).get(one.number))

    def _note_if_poll(self, call: _Slow, found: Explanation) -> bool:
        if found.is_poll:
            self._queue.figures.tally(call.route).polled_at = time.monotonic()
        return found.is_poll

    def _report(self, call: _Slow, found: Explanation | None) -> None:
        tally, seconds = self._queue.figures.tally(call.route), call.ended - call.began
        if seconds < self._queue.slow_from or (self._note_if_poll(call, found) if found else tally.polled_at):
            return
        # Calls wait in the front for a blocked loop too, and then the worker knows better why.
        if call.queued.seconds > (1.25 * found.seconds if found else seconds / 2):
            found = call.queued
        if found and call.error not in _CUT_SHORT:
            place = found.where, found.cause, seconds, format_call_id(call.number)
            tally.slow_places = with_slow_call(tally.slow_places, *place, time.time())
        if seconds >= (self._queue.settings.slow_after or math.inf):
            where = f", mostly {found.where}" if found else ""
            ending = f", and ended with {call.error}" if call.error else ""
            self._log(call, f"{call.title} took {duration(seconds)}{where}{ending}")

    def _log(self, call: _Slow, line: str) -> None:
        now = time.monotonic()
        self._roll_window(now)
        if not self._lines:
            self._window_ends_at = now + _WINDOW_SECONDS
        if self._lines[call.route] < _LINES_PER_ROUTE and self._lines.total() < _LINES_PER_APP:
            self._lines[call.route] += 1
            log.warning("%s", line, extra={"app": self._queue.name, "call_id": format_call_id(call.number)})
        else:
            self._unlogged += 1

    def _roll_window(self, now: float) -> None:
        if self._lines and now >= self._window_ends_at:
            if self._unlogged:
                message = (
                    "slow calls left out of the log: %d or more; `supervisor status %s` has their places"
                )
                log.warning(message, self._unlogged, self._queue.name, extra={"app": self._queue.name})
            self._lines, self._unlogged = Counter(), 0


def _may_be_slow(call: Call) -> bool:
    """A call whose client has yet to send all of it takes as long as that client does."""
    is_exempt = call.is_health_check or call.more_body or call.kind in (CallKind.WEBSOCKET, CallKind.PROBE)
    return bool(call.endpoint) and not is_exempt


def _running(worker: KeptWorker, now: float) -> list[_Slow]:
    """Each route's oldest call; or all, if the worker drains and so will exit as soon as they end."""
    is_draining = worker.state.phase is WorkerPhase.DRAINING
    chosen: dict[str | int, Call] = {}
    for call in worker.lane.calls.values():
        is_waiting = now - call.arrived >= _RUNNING_SECONDS and not (call.done or call.began_at)
        if is_waiting and _may_be_slow(call) and len(chosen) < _CALLS_PER_QUESTION:
            chosen.setdefault(call.number if is_draining else call.name, call)
    return [_describe(call, now) for call in chosen.values()]


def _describe(call: Call, now: float) -> _Slow:
    """A call is timed from the end of its request to the start of its answer."""
    assert call.endpoint
    began, ended = max(call.arrived, call.heard_at), call.began_at or now
    # A heartbeat or an item moves `sent_at`. Then only a wait for the worker's start can be known.
    waited = 0 if call.progress or call.began_at else (call.sent_at if call.lane else now) - began
    what = "its key or a worker" if call.key else "a worker"
    queued = Explanation(where=f"waiting for {what}", cause=what, seconds=waited)
    title = f"{call.request.method} {UNKNOWN}" if call.request and call.name == UNKNOWN else call.name
    error = call.error.reason if call.error else ""
    return _Slow(call.number, call.name, title, began, ended, queued, call.endpoint.streams, error)
