"""The event loop that runs an app: by default uvloop's, if the app's environment has it."""

import asyncio
import contextvars
import functools
import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from app_worker.app_call import AppCall, Unpooled, current_call
from app_worker.threads.ledger import Ledger
from app_worker.threads.pool import DEFAULT, Pools
from app_worker.threads.threads import Threads

if TYPE_CHECKING:
    from asyncio import BaseEventLoop as _AnyLoop
    from asyncio import SelectorEventLoop as _FastestLoop
else:
    _AnyLoop = object
    try:
        from uvloop import Loop as _FastestLoop
    except ImportError:
        _FastestLoop = asyncio.SelectorEventLoop

log = logging.getLogger("app_worker")

# A failed task is logged if nothing has retrieved its exception after this long.
_UNCLAIMED_SECONDS = 0.1


class _LoopMixin(_AnyLoop):
    """What the worker adds to an event loop.

    `asyncio.to_thread` goes to the default pool, and name resolution to threads of its own. Plain asyncio
    puts both in one executor, where a stuck driver stops every new connection.

    The tasks and child processes that a call starts are recorded on that call.
    """

    def __init__(self, pools: Pools) -> None:
        super().__init__()
        self.pools = pools
        self._resolver = Threads(Ledger(quiet=True), "resolver", "resolver", 32)
        self._app_set_executor = False
        self._apps_task_factory = None
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._will_run_posted = False

    def post(self, callback: Callable[..., object], *args: Any) -> None:
        """Like `call_soon_threadsafe`, but callbacks that gather share one wake-up and no context.

        asyncio's own loop writes to a socket for each wake-up, which costs a WSGI app a fifth of its rate.
        """
        self._posted.append((callback, args))
        if not self._will_run_posted:
            self._will_run_posted = True
            self.call_soon_threadsafe(self._run_posted, context=contextvars.Context())

    def _run_posted(self) -> None:
        self._will_run_posted = False
        for _ in range(len(self._posted)):
            callback, args = self._posted.popleft()
            try:
                callback(*args)
            except Exception:
                log.exception("a callback failed in the worker")

    def run_until_complete(self, future: Any) -> Any:
        """From another thread, wait for the running loop to finish `future`.

        A WSGI view may call this on the loop that the app got as it was imported. gunicorn leaves it idle.
        """
        if not self.is_running() or asyncio._get_running_loop():
            return super().run_until_complete(future)
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(future, None), self).result()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        if call := current_call.get():
            if call.subtasks is None:
                call.subtasks = {}
            call.subtasks[task] = time.monotonic()
        task.add_done_callback(functools.partial(self._task_done, call))
        return task

    def set_task_factory(self, factory: Any) -> None:
        """Drop uvloop's `eager_start=None`, with which asyncio's eager factory fails, or is not eager."""

        def make_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
            if options.get("eager_start", True) is None:
                del options["eager_start"]
            return factory(loop, coro, **options)

        super().set_task_factory(factory and make_task)
        self._apps_task_factory = factory

    def get_task_factory(self) -> Any:
        return self._apps_task_factory

    def start_call(self, coro: Any) -> asyncio.Task[Any]:
        """Create a call's own task. It is not tracked as a subtask, and it reports its own failure."""
        return super().create_task(coro)

    def _task_done(self, call: AppCall | None, task: asyncio.Task[Any]) -> None:
        if call and call.subtasks:
            call.subtasks.pop(task, None)
        if _is_unclaimed(task):
            self.call_later(_UNCLAIMED_SECONDS, self._log_if_unclaimed, call, task)

    def _log_if_unclaimed(self, call: AppCall | None, task: asyncio.Task[Any]) -> None:
        """Log a failed task that nothing awaits.

        asyncio logs one only when it is collected, and a lifespan keeps its tasks until the worker stops.
        """
        if not _is_unclaimed(task):
            return
        if call and not (call.answered or call.ended):  # the call may yet await it
            self.call_later(1, self._log_if_unclaimed, call, task)
        else:
            name = getattr(task.get_coro(), "__qualname__", task.get_name())
            log.error("task %s failed, and nothing awaits it", name, exc_info=task.exception())

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return _note_child(await super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return _note_child(await super().subprocess_shell(*args, **options))

    def set_default_executor(self, executor: Any) -> None:
        super().set_default_executor(executor)
        self._app_set_executor = True

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is None and not self._app_set_executor:
            return self.pools.threads_of(DEFAULT).submit(func, func, args).result
        return super().run_in_executor(executor, func, *args)

    async def getaddrinfo(
        self, host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        return await self._resolver.submit(
            None, socket.getaddrinfo, (host, port, family, type, proto, flags)
        ).result

    async def getnameinfo(self, sockaddr: Any, flags: int = 0) -> Any:
        return await self._resolver.submit(None, socket.getnameinfo, (sockaddr, flags)).result


class Loop(_LoopMixin, _FastestLoop):
    pass


class _AsyncioLoop(_LoopMixin, asyncio.SelectorEventLoop):
    """For apps that patch asyncio's own loop, as nest_asyncio does."""


def new_loop(pools: Pools, setting: str) -> Loop:
    return cast(Loop, _AsyncioLoop(pools)) if setting == "asyncio" else Loop(pools)


def _note_child(started: tuple[asyncio.SubprocessTransport, Any]) -> Any:
    """Record a child process on its call, which must linger: cancelling the wait leaves the child running."""
    if call := current_call.get():
        call.forget_ended_work()
        call.offloads.add(Unpooled(lambda: started[0].get_returncode() is None))
    return started


def _is_unclaimed(task: asyncio.Task[Any]) -> bool:
    """Whether the task failed and its exception was never retrieved. asyncio has no public way to tell."""
    return bool(getattr(task, "_log_traceback", False))
