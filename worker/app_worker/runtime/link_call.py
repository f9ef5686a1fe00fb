"""A call that came over the link: its start, its output under credit, its answer and its release.

An adapter subclasses `LinkCall` and writes `serve`, which must:

1. call `begin` just before the app's code runs, on the thread that runs it. Until then the front may
   give the call to another worker;
2. send a stream's items with `emit`;
3. end with `reply`, `answer` or `fail`, or raise. An `AppError` reaches the caller as written, and
   any other exception is logged and becomes a `handler_error`.

Cancellation cancels the task that runs `serve`. The call is released once its threads have returned too.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.formats.headers import pack
from app_protos.link_pb2 import Assignment, Frame
from app_protos.transport.link import FRAME_COST, Link, Payload
from app_protos.transport.slate import ANSWER_LIMIT, Slate
from app_worker.app import App
from app_worker.app_call import AppCall, current_call
from app_worker.app_errors import PUBLIC_ERRORS, CallEndedError, RefusalError, report_crash
from app_worker.app_parts.background import BackgroundTasks
from app_worker.app_parts.handler import Handler
from app_worker.runtime.diagnostics.stacks import Stacks
from app_worker.threads import forks
from app_worker.threads.loop import Loop
from app_worker.threads.pool import DEFAULT, Pool

log = logging.getLogger("app_worker")

T = TypeVar("T")

_LINGER_SECONDS = 0.005


class _TooLate(BaseException):
    """The deadline passed, or the worker was replaced, before the handler could start."""


class CallHost:
    """What one worker's calls share."""

    def __init__(self, app: App, assignment: Assignment, loop: Loop, link: Link, slate: Slate) -> None:
        self.app = app
        self.name = assignment.name
        self.directory = assignment.directory
        self.max_message = assignment.max_message
        self.max_spooled = assignment.max_spooled
        self.pid = os.getpid()
        self.loop = loop
        self.link = link
        self.slate = slate
        link.use_rings(slate.to_front, slate.to_worker)
        self.state: Any = None  # what the lifespan yielded
        self.asgi_state: dict[str, Any] = {}
        self.stacks = Stacks(loop.pools.ledger, self.directory)
        self.background = BackgroundTasks(self.name)
        self.draining = False
        self.beat_interval = 0.0
        self.calls: dict[int, LinkCall] = {}  # each stays until it is released
        self.held_heads: list[Callable[[], None]] = []  # each sends a head that has had no body to go with
        # Calls that the next beat attends to.
        self.unrelayed: set[LinkCall] = set()  # those with a heartbeat to relay; any thread may add one
        self.progress_checked: dict[LinkCall, Handler] = {}  # those with a progress_timeout
        self.lingering: set[LinkCall] = set()  # those that wait for their threads to return

    def note_alive(self) -> None:
        """Tell the front that the loop is running, by moving the time at which the next beat is due."""
        self.slate.beat(time.monotonic() + self.beat_interval)


class LinkCall(AppCall):
    failure = ""
    # True if the call runs wholly on one thread, as under a threaded server. It then sees none of the context
    # variables that the app set as it was imported.
    is_threaded = False
    _granted = False

    def __init__(self, host: CallHost, frame: Frame, payload: bytes, route: str = "") -> None:
        handler = frame.handler
        name = handler or route
        super().__init__(host.name, handler, name, frame.call, frame.headers, host.state, frame.deadline)
        self.host = host
        self.released = False
        self._entered = False
        self._emitted = False
        self._changed: asyncio.Event | None = None
        self.payload = payload
        self.slot = frame.slot
        self.until_first = frame.until_first
        self.window = self.credit = frame.size

    @property
    def keeps_caller_waiting(self) -> bool:
        """Whether no part of its answer has been sent, and somebody still wants one."""
        return not (self._emitted or self.answered or self.ended)

    async def serve(self) -> None:
        raise NotImplementedError

    def start(self, wrap: Callable[["LinkCall"], Coroutine[Any, Any, None]] | None = None) -> None:
        """Start the call's task, in a copy of the current context. `wrap`, if given, must await `run`."""
        task = self.host.loop.start_call(wrap(self) if wrap else self.run())
        self.task = None if task.done() else task  # an app's eager task factory may have finished it

    async def run(self) -> None:
        self._entered = True
        current_call.set(self)
        try:
            if not self.ended:
                await self.serve()
        except _TooLate:
            self._withdraw()
        except PUBLIC_ERRORS as error:
            if error.reason == "handler_error":
                log.error("%s: %s", self.name, error)
            self.fail(error)
        except BaseException as error:
            forks.exit_if_forked(self.host.pid, error)
            if not (self.ended and isinstance(error, asyncio.CancelledError | CallEndedError)):
                self._report_crash(error)
        finally:
            self.task = self.own_offload = None
            self.ended = True
            if not self.released:
                self._release_or_linger()

    def _report_crash(self, error: BaseException) -> None:
        if isinstance(error, CallEndedError):  # it saw its deadline pass; the front's CANCEL is on its way
            return
        report_crash(error, self.name, self.call_id)
        name = type(error).__name__
        self.fail(
            CallError("handler_error", f"the handler raised {name}; see call {self.call_id} in the app's log")
        )

    def _release_or_linger(self) -> None:
        """Release a call whose task has ended, or let it linger while its threads or processes run."""
        if not self.answered and not self.cancelled:
            return  # `cancel` calls this again when the front's CANCEL comes
        if not self.offloads:
            self.release()
            return
        for work in list(self.offloads):
            if work.awaited or self.failure == "handler_error":  # other work may be fire-and-forget
                work.strand()
        self.host.link.send(self.number, wire.RELEASE, lingers=True)
        self.host.lingering.add(self)
        # A library's thread may be given up a few turns of the loop after the task that awaited it ends.
        self.host.loop.call_later(_LINGER_SECONDS, self.release_if_no_strands)

    def begin(self) -> None:
        self.progressed_at = now = time.monotonic()
        if 0 < self.deadline <= now or not self.host.slate.mark_started(self.slot, self.number):
            raise _TooLate

    def withdraw_if_draining(self) -> None:
        """During a drain, hand the call back rather than let it join a queue that was just emptied."""
        if self.host.draining:
            raise _TooLate

    async def run_on_thread(self, func: Callable[[], T], pool: Pool = DEFAULT) -> T:
        """Run the whole call on one of a pool's threads. This calls `begin`, once a thread is free."""

        def run() -> T:
            self.begin()
            return func()

        self.withdraw_if_draining()
        job = self.own_offload = pool.threads_here().submit(func, run, ())
        result: T = await job.result
        return result

    def on_heartbeat(self) -> None:
        self.host.unrelayed.add(self)

    def on_labels(self) -> None:
        if self.labels and not (self.released or self.answered):  # after that, another call may have the slot
            pairs = [[text.encode(errors="replace") for text in pair] for pair in self.labels.items()]
            self.host.slate.keep_labels(self.slot, self.number, pack(pairs))

    # Frames from the front.

    def receive(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == wire.CREDIT:
            self.credit += frame.size
        elif frame.kind == wire.GRANT:
            self._granted = True
        elif frame.kind == wire.CANCEL:
            self.host.link.discard(self.number)
            self.cancel()
        elif frame.kind == wire.DRAIN:
            self.withdraw_if_queued()
        self.wake()

    def cancel(self) -> None:
        self.ended = self.cancelled = True
        if self.task is None:
            self._release_or_linger()
        elif self._entered:  # a task cancelled before its first step would skip `run`'s clean-up
            if not self.answered:
                self.host.stacks.remember_wait(self)
            self.interrupt()

    def interrupt(self) -> None:
        """Cancel the call's task. Its threads and child processes that still run become strands."""
        if self.task:
            self.task.cancel()
        for work in list(self.offloads):
            work.strand()

    def withdraw_if_queued(self) -> None:
        """Hand the call back to the front if it still waits for its thread."""
        if self.task and self.own_offload and self.own_offload.withdraw():
            self._withdraw()
            self.task.cancel()

    def wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    async def wait_for_change(self) -> None:
        """Wait until a frame comes for this call, or something else calls `wake`."""
        if self._changed is None:
            self._changed = asyncio.Event()
        await self._changed.wait()

    # Frames to the front.

    async def emit(self, item: Payload, **fields: Any) -> None:
        if self.credit <= 0 or len(item) > self.window or len(item) > self.host.max_message:
            await self.make_room(len(item))
        if self.ended:
            raise CallEndedError(f"call {self.call_id} has ended")
        if self.until_first:
            self.deadline = 0
        if len(item) <= self.window:
            self.credit -= len(item) + FRAME_COST
        self._emitted = True
        self.progressed_at = time.monotonic()
        self.host.link.send(self.number, wire.DATA, item, **fields)

    async def make_room(self, size: int) -> None:
        """Wait until an item of `size` bytes may be sent. `waits.py` matches this method's name.

        Any credit is enough, so one item may overdraw it. An item larger than the whole window needs a GRANT.
        """
        if size > self.host.max_message:
            limit = self.host.max_message
            raise RefusalError("handler_error", f"the reply has {size} bytes, and max_message is {limit}")
        self.progressed_at = math.inf  # waiting for a reader is not stalling
        if size > self.window:
            self._granted = False
            self.host.link.send(self.number, wire.ASK, size=size)
        while not self.ended and not (self._granted if size > self.window else self.credit > 0):
            await self.wait_for_change()

    def relay_progress(self) -> None:
        self.host.unrelayed.discard(self)
        if not self.released:
            self.host.link.send(self.number, wire.PROGRESS, self.details)

    def fits(self, payload: bytes) -> bool:
        """Whether `payload` may be the answer without `make_room`."""
        return len(payload) <= self.window and len(payload) <= self.host.max_message

    async def reply(self, payload: bytes = b"", **fields: Any) -> None:
        """Like `answer`, but first wait for room if the payload is large."""
        if not self.fits(payload):
            await self.make_room(len(payload))
        self.answer(payload, **fields)

    def answer(
        self,
        payload: bytes = b"",
        working: bool = False,
        status: int = 0,
        headers: bytes = b"",
        **fields: Any,
    ) -> None:
        """Send the call's END, once. `working` means that useful work goes on after the answer."""
        if self.answered or self.cancelled:
            return
        self.answered = True
        self.deadline = 0
        host = self.host
        if self.details:
            self.relay_progress()
        frame = host.link.send(self.number, wire.END, payload, **fields)
        if status:
            frame.status, frame.headers = status, headers
        if not self._emitted and len(payload) < ANSWER_LIMIT:
            # Copy the answer to the slate, since the next call may block the loop or crash before it leaves.
            frame.payload = payload  # a frame in the link's backlog has no payload yet
            host.slate.keep_answer(self.slot, self.number, frame.SerializeToString())
        if self.offloads:
            self.forget_ended_work()
        if working or self.offloads:
            frame.lingers, frame.working = True, working
        else:
            self._forget()
        self.wake()  # in case the app left a reader waiting

    def fail(self, error: CallError, working: bool = False) -> None:
        self.failure = error.reason
        self.answer(working=working, failure=error.as_failure())

    def release_if_no_strands(self) -> bool:
        """Release the call unless it has strands, and return whether it is released.

        A call holds its key while its strands run, but not while fire-and-forget work does.
        """
        self.forget_ended_work()
        if not self.released and not any(
            self.cancelled or offload.unwanted for offload in list(self.offloads)
        ):
            self.release()
        return self.released

    def release(self) -> None:
        if not self.host.link.stop_lingering(self.number):
            self.host.link.send(self.number, wire.RELEASE).completed = self.completed and self.cancelled
        self._forget()

    def _withdraw(self) -> None:
        if not self.released:
            self.host.link.send(self.number, wire.WITHDRAWN)
            self.ended = True
            self._forget()

    def _forget(self) -> None:
        if not self.released:
            self.released = True
            del self.host.calls[self.number]
            # One turn of the loop can end many calls without running a timer, so each end counts as a beat.
            self.host.note_alive()
