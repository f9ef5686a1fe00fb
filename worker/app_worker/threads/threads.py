"""One pool's threads.

ThreadPoolExecutor won't do. It joins its threads at exit, which a strand would block for ever. It also keeps
cancelled work queued, so behind strands its queue would grow without bound.
"""

import asyncio
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue  # imported early, since gevent may swap in one that threads can't share
from typing import Any, cast

from app_worker.app_errors import ResourceExhaustedError
from app_worker.threads import forks
from app_worker.threads.ledger import Ledger, Offload


class _Result(asyncio.Future[Any]):
    """A job's future. Cancelling it gives the job up at once, rather than on a later turn of the loop."""

    __slots__ = ("job",)
    job: "Job | None"  # None once it has ended, or has been given up

    def cancel(self, msg: Any = None) -> bool:
        if job := self.job:
            self.job = None
            job.threads.give_up(job)
        return super().cancel(msg)

    def complete(self, value: Any, error: BaseException | None) -> None:
        self.job = None
        if self.done():
            return
        if error is None:
            self.set_result(value)
        elif isinstance(error, StopIteration):  # a future refuses to hold one
            self.set_exception(RuntimeError("the offloaded function raised StopIteration"))
        else:
            self.set_exception(error)


class Job(Offload):
    work: tuple[contextvars.Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]]
    result: _Result
    threads: "Threads"
    given_up = False  # its result was cancelled

    def withdraw(self) -> bool:
        return self.threads.withdraw(self)


class _PoolThread(threading.Thread):
    """A daemon thread, so that no strand blocks an exit.

    A new thread inherits `daemon` from the thread that creates it. So this one tells its own jobs that it is
    no daemon, and the threads that they start are ordinary ones.
    """

    _serving = False

    def run(self) -> None:
        self._serving = True
        super().run()

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not (self._serving and self.ident == threading.get_ident())


class Threads:
    """Runs at most `width` jobs at once, on threads that it starts as they are needed."""

    def __init__(self, ledger: Ledger, name: str, thread_name: str, width: int) -> None:
        self.width = width
        self.ledger = ledger
        self._tally = ledger.open_tally(name, width, capped=True)
        self._thread_names = (f"{thread_name}-{number}" for number in itertools.count())
        self._handoff: SimpleQueue[Job | None] = SimpleQueue()
        self._idle = 0
        self._keep_idle = width

    def submit(
        self,
        shown_as: object,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
    ) -> Job:
        """Queue a call of `func`. Logs and stacks name the job after `shown_as`.

        Raises ResourceExhaustedError at `max_offloads`.
        """
        job = Job(self._tally, shown_as)
        job.work = (contextvars.copy_context(), func, args, kwargs or {})
        job.result = _Result()
        job.threads = self
        with self.ledger.lock:
            if not self.ledger.has_room():
                raise ResourceExhaustedError("offload_threads", self.ledger.cap)
            job.result.job = job
            self.ledger.queue(job)
            self._dispatch()
        return job

    def withdraw(self, job: Offload) -> bool:
        """Take a job out of the queue, so that it never starts. False if it has already started."""
        with self.ledger.lock:
            if job not in self._tally.queued:
                return False
            self.ledger.finish(job)
            return True

    def adopt_thread(self) -> Callable[[], None]:
        """Make the caller the only thread of a pool of one. It must then call the returned function."""
        with self.ledger.lock:
            for _ in range(self._idle):
                self._handoff.put(None)
            self._handoff, self._idle = SimpleQueue(), 1
        return functools.partial(self._serve, self._handoff)

    def shut_down(self) -> None:
        """Cancel queued work and dismiss idle threads, without waiting for any."""
        with self.ledger.lock:
            for job in list(self._tally.queued):
                cast(Job, job).result.cancel()
            for _ in range(self._idle):
                self._handoff.put(None)
            self._idle = self._keep_idle = 0

    def give_up(self, job: Job) -> None:
        with self.ledger.lock:
            job.given_up = True
            if self.withdraw(job):
                return
        job.strand()

    def _dispatch(self) -> None:
        """Start queued jobs in the free slots. The caller must hold the ledger's lock."""
        tally = self._tally
        while tally.queued and len(tally.running) < self.width:
            job = cast(Job, next(iter(tally.queued)))
            self.ledger.start(job)
            if self._idle:
                self._idle -= 1
            else:
                try:
                    name = next(self._thread_names)
                    _PoolThread(target=self._serve, args=[self._handoff], name=name, daemon=True).start()
                except RuntimeError as error:  # the system has no more threads to give
                    self.ledger.finish(job)
                    _deliver(job, None, error)
                    continue
            self._handoff.put(job)

    def _serve(self, handoff: SimpleQueue[Job | None]) -> None:
        pid = os.getpid()
        while self._run(handoff.get(), pid):
            pass

    def _run(self, job: Job | None, pid: int) -> bool:
        """Run one job, and return whether this thread should wait for another.

        This is a function of its own so that an idle thread holds no reference to its last job's data.
        """
        if job is None:
            return False
        context, func, args, kwargs = job.work
        value, error = None, None
        job.thread = threading.get_ident()
        try:
            if not job.given_up:
                value = context.run(func, *args, **kwargs)
                job.succeeded = True
        except BaseException as raised:
            error = raised
        forks.exit_if_forked(pid, error)
        del job.work  # its context holds the call, and the call may hold the job
        with self.ledger.lock:
            self.ledger.finish(job)
            stay = self._idle < self._keep_idle
            self._idle += stay
            self._dispatch()
        self.ledger.log_strand_return(job)
        _deliver(job, value, error)
        return stay


def _deliver(job: Job, value: Any, error: BaseException | None) -> None:
    loop = job.result.get_loop()
    try:
        (getattr(loop, "post", None) or loop.call_soon_threadsafe)(job.result.complete, value, error)
    except RuntimeError:  # a strand can outlive its loop
        return
