"""Run CPU-bound or crash-prone work in a child process, which unlike a thread can be killed."""

import asyncio
import contextlib
import multiprocessing
import pickle
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from app_worker.app_errors import ProcessDiedError
from app_worker.threads.ledger import Ledger, name_of
from app_worker.threads.pool import DEFAULT
from app_worker.threads.threads import Threads

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 60


class _Child:
    """One child process. It is spawned rather than forked, since the worker has threads and connections."""

    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs:
            self.process.start()

    def exchange(self, request: bytes) -> bytes | None:
        """Send a request and block until its reply comes. Returns None if the child died."""
        from multiprocessing.connection import wait

        with contextlib.suppress(EOFError, OSError):
            self.pipe.send_bytes(request)
            # Check the child as well as the pipe, since a process that it started may hold the pipe open.
            while not wait([self.pipe], 0.5) and self.process.is_alive():
                pass
            if self.pipe.poll():
                return self.pipe.recv_bytes()
        self.process.kill()
        self.process.join()
        return None


class _Children:
    """One loop's child processes, at most as many as the default pool has threads.

    A child that has answered is kept for a while, so that later work reuses its imports.
    """

    def __init__(self, width: int) -> None:
        self.slots = asyncio.Semaphore(width)
        self.idle: dict[_Child, asyncio.TimerHandle] = {}
        # These threads only wait on pipes, and return when a child is killed. So they have a ledger of their
        # own, and never count as the app's strands.
        self.waiters = Threads(Ledger(quiet=True), "run_in_process", "run_in_process", 2 * width)

    def take(self) -> _Child:
        while self.idle:
            child, timer = self.idle.popitem()
            timer.cancel()
            if child.process.is_alive():
                return child
        return _Child()

    def keep(self, child: _Child) -> None:
        self.idle[child] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._dismiss, child)

    def _dismiss(self, child: _Child) -> None:
        del self.idle[child]
        self.kill(child)

    def kill(self, child: _Child) -> None:
        child.process.kill()
        self.waiters.submit(child.process.join, child.process.join, ())


_children: WeakKeyDictionary[asyncio.AbstractEventLoop, _Children] = WeakKeyDictionary()


async def run_in_process(func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `func` in a child process. `func`, its arguments and its result must pickle.

    Cancelling the caller kills that one child. Raises ProcessDiedError if the child exits without an answer.
    """
    try:
        request = pickle.dumps((func, args, kwargs), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(
            f"run_in_process can't pickle {name_of(func)} or one of its arguments: {error}. "
            "Pass a module-level function and plain data, not a live client."
        ) from error
    loop = asyncio.get_running_loop()
    if loop not in _children:
        _children[loop] = _Children(DEFAULT.threads_here().width)
    children = _children[loop]
    async with children.slots:
        child = children.take()
        try:
            reply = await children.waiters.submit(func, child.exchange, (request,)).result
        except BaseException:
            children.kill(child)
            raise
        if reply is None:
            code = child.process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise ProcessDiedError(f"the process that ran {name_of(func)} {how}")
        children.keep(child)
    result: T
    result, failure = pickle.loads(reply)
    if failure is not None:
        raise failure
    return result


def _serve(pipe: "Connection[Any, Any]") -> None:
    multiprocessing.current_process().daemon = False  # a daemon may start no processes of its own
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()))


def _answer(request: bytes) -> bytes:
    try:
        func, args, kwargs = pickle.loads(request)
        return pickle.dumps((func(*args, **kwargs), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        trace = traceback.format_exc()
        error.add_note(f"In the child process:\n{trace}")
        try:
            pickle.loads(reply := pickle.dumps((None, error)))
        except Exception:
            return pickle.dumps((None, RuntimeError(f"the child's exception does not pickle:\n{trace}")))
        return reply
