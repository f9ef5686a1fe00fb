"""`@app.background`: a poller or consumer that runs for as long as its worker serves."""

import asyncio
import contextlib
import inspect
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, NamedTuple

from app_protos.errors import printable, shorten
from app_protos.link_pb2 import BackgroundTask
from app_worker.app_call import AppCall, current_call
from app_worker.app_errors import CallEndedError, report_crash
from app_worker.app_parts.failure_streak import FailureStreak
from app_worker.threads.ledger import Ledger
from app_worker.threads.threads import Threads

log = logging.getLogger("app_worker")

_FIRST_BACKOFF, _MAX_BACKOFF = 0.1, 30.0
_GRACE_SECONDS = 1.0  # for an async task to reach its next heartbeat, and again for its clean-up


class Background(NamedTuple):
    """A background task, as the app declared it."""

    name: str
    func: Callable[[], Any]
    progress_timeout: float | None


class BackgroundCall(AppCall):
    """One background task, through all its runs. It is an `AppCall` so that `context()` works in it."""

    def __init__(self, app: str, declared: Background, state: Any) -> None:
        super().__init__(app, declared.name, declared.name, 0, b"", state, 0)
        self.answered = True  # it has no caller
        self.progress_timeout = declared.progress_timeout
        self._func = func = declared.func
        self._plain = not any(map(inspect.iscoroutinefunction, (func, inspect.unwrap(func))))
        # A plain function gets a thread of its own, since it would hold a pool's slot for ever.
        self._thread = Threads(Ledger(quiet=True), "background", f"{app}-{declared.name}", 1)
        self._running = False
        self._sends_heartbeats = bool(self.progress_timeout)
        self._streak = FailureStreak()
        self._last_failure = BackgroundTask()

    @property
    def call_id(self) -> str:
        return ""

    def on_heartbeat(self) -> None:
        self._sends_heartbeats = True

    def is_overdue(self, now: float) -> bool:
        limit = self.progress_timeout
        return bool(limit and self._running and not self.ended and now > self.progressed_at + limit)

    def describe(self, now: float) -> BackgroundTask:
        if (self.task and self.task.done()) or self._streak.is_steady(now):
            return BackgroundTask(name=self.name, state=BackgroundTask.STEADY)
        if self._streak.keeps_failing(now):
            return self._last_failure
        return BackgroundTask(name=self.name, state=BackgroundTask.UNPROVEN)

    async def keep_running(self) -> None:
        """Run the task until it returns or is told to stop. If it raises, start it again after a delay."""
        current_call.set(self)
        backoff = _FIRST_BACKOFF
        while not self.ended:
            began = time.monotonic()
            self._streak.begin_run(began)
            try:
                await self._run_once()
                return
            except BaseException as error:
                if self.ended:
                    if not isinstance(error, CallEndedError | asyncio.CancelledError):
                        report_crash(error, f"background task {self.name}")
                    return
                if time.monotonic() - began > _MAX_BACKOFF:
                    backoff = _FIRST_BACKOFF
                self._note_failure(error)
                report_crash(error, f"background task {self.name}")
                log.info("background task %s starts again in %g s", self.name, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF)

    def _note_failure(self, error: BaseException) -> None:
        self._streak.fail_run(time.monotonic())
        summary = " ".join("".join(traceback.format_exception_only(error)).split())
        self._last_failure = BackgroundTask(
            name=self.name,
            state=BackgroundTask.FAILING,
            error=printable(shorten(summary, 200)),
            traceback=printable(shorten("".join(traceback.format_exception(error)).rstrip(), 16_000)),
        )

    async def _run_once(self) -> None:
        self._running, self.progressed_at = True, time.monotonic()
        try:
            if self._plain:
                result = await self._thread.submit(self._func, self._func, ()).result
            else:
                result = self._func()
            if inspect.isawaitable(result):  # a lambda or a callable object may return one too
                self._plain = False
                await result
        finally:
            self._running = False

    def tell_to_stop(self) -> None:
        """Make the task's heartbeats raise. A coroutine is cancelled too, since it may never send one."""
        if self.task and not self.ended:
            self.ended = self.cancelled = True
            if not (self._plain and self._running):
                delay = _GRACE_SECONDS if self._running and self._sends_heartbeats else 0
                self.task.get_loop().call_later(delay, self.task.cancel)

    async def wait_to_stop(self, deadline: float) -> None:
        """Wait for the task to end: until `deadline` at most, and less if it is unlikely to stop."""
        assert self.task
        now = time.monotonic()
        if not self._plain:
            deadline = min(deadline, now + 2 * _GRACE_SECONDS)
        elif self.progress_timeout:
            deadline = min(deadline, self.progressed_at + self.progress_timeout)
        elif not self._sends_heartbeats:  # with no heartbeats, it may never learn that it should stop
            deadline = min(deadline, now + _GRACE_SECONDS)
        await asyncio.wait([self.task], timeout=max(0.05, deadline - now))
        if self.task.cancel():
            log.warning("background task %s has not stopped, so the lifespan ends without it", self.name)
        self._thread.shut_down()


class BackgroundTasks:
    """All of an app's background tasks in one worker."""

    def __init__(self, app: str) -> None:
        self.calls: list[BackgroundCall] = []
        self.stop_timeout = 10.0  # the longest that the end of the lifespan waits for the tasks
        self._app = app

    @contextlib.asynccontextmanager
    async def running(self, declared: Iterable[Background], state: Any) -> AsyncIterator[None]:
        self.calls = [BackgroundCall(self._app, one, state) for one in declared]
        for call in self.calls:
            call.task = asyncio.create_task(call.keep_running(), name=call.name)
        try:
            yield
        finally:
            self.tell_to_stop()
            deadline = time.monotonic() + self.stop_timeout
            await asyncio.gather(*(call.wait_to_stop(deadline) for call in self.calls))

    def tell_to_stop(self) -> None:
        for call in self.calls:
            call.tell_to_stop()
