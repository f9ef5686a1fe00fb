"""Read the backtrace of a thread or a task. It holds no variable's value, and no source file is read."""

import asyncio
import dis
import functools
import gc
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from app_protos.errors import printable
from app_protos.report_pb2 import StackFrame

# Each frame's code and line, outermost first.
Backtrace = tuple[tuple[CodeType, int], ...]

_DEPTH = 100
# Awaitables that hide the coroutine or generator that they drive.
_WRAPPERS = {"async_generator_asend", "async_generator_athrow", "anext_awaitable", "coroutine_wrapper"}
# The attributes that give the frame of a coroutine or generator, and what it waits for.
_LINKS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))
_collector_lock = threading.Lock()


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each other thread."""
    # On Python 3.11, a garbage collection inside `_current_frames` can deadlock the process (gh-106883).
    with _collector_lock:
        if pauses := sys.version_info < (3, 12) and gc.isenabled():
            gc.disable()
        try:
            frames = sys._current_frames()
        finally:
            if pauses:
                gc.enable()
    del frames[threading.get_ident()]  # this frame, which would form a cycle
    return frames


def of_thread(frame: FrameType) -> Backtrace:
    """The backtrace of a thread whose innermost frame is `frame`."""
    inward = itertools.islice(traceback.walk_stack(frame), _DEPTH)
    return tuple((frame.f_code, line) for frame, line in inward)[::-1]


def of_task(task: asyncio.Task[Any]) -> Backtrace:
    """The backtrace of a suspended task, found by following what each coroutine awaits."""
    return tuple((frame.f_code, frame.f_lineno) for frame in _follow_awaits(task.get_coro()))[-_DEPTH:]


def start_of_job(backtrace: Backtrace) -> int:
    """The index of the frame at which a thread's current job starts.

    This is 0 except under asgiref, which runs a view's blocking calls on top of the frames of the middleware
    that waits for that view.
    """
    return max(
        (at for at, (code, _) in enumerate(backtrace) if code.co_name == "run_until_future"), default=0
    )


def frames_of(source: asyncio.Task[Any] | FrameType | None) -> list[FrameType]:
    """All frames, outermost first, of a suspended task, or of the thread whose innermost frame is given."""
    if isinstance(source, FrameType):
        return [frame for frame, _ in traceback.walk_stack(source)][::-1]
    return list(_follow_awaits(source.get_coro())) if source else []


def _follow_awaits(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        if type(awaitable).__name__ in _WRAPPERS:
            awaitable = next(filter(_has_frames, gc.get_referents(awaitable)), None)
            continue
        for own, awaited in _LINKS:
            if frame := getattr(awaitable, own, None):
                yield frame
                if frame.f_code.co_name == "greenlet_spawn":  # SQLAlchemy's async API runs sync code there
                    yield from frames_of(getattr(frame.f_locals.get("context"), "gr_frame", None))
                awaitable = getattr(awaitable, awaited)
                break
        else:
            return


def _has_frames(value: object) -> bool:
    return type(value).__name__ in ("coroutine", "async_generator", "generator", *_WRAPPERS)


@functools.lru_cache(256)
def callee(code: CodeType, offset: int) -> str:
    """The name of the function that the instruction at `offset` calls, or "" if it is no call."""
    done = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if done and done[-1].opname == "BEFORE_WITH":
        return "__enter__"
    if not (done and "CALL" in done[-1].opname and (call := done[-1].positions)):
        return ""
    # The called expression starts at the same position as the call. Of the loads that start there, the last
    # gives the function's own name: `recv` in `self.sock.recv(...)`.
    start = (call.lineno, call.col_offset)
    for step in reversed(done):
        at = step.positions
        is_name = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"  # not its keywords
        if is_name and at and (at.lineno, at.col_offset) == start:
            return step.argval if isinstance(step.argval, str) else step.argrepr
    return ""


def describe(backtrace: Backtrace) -> list[StackFrame]:
    return [
        StackFrame(file=printable(code.co_filename), line=line or 0, function=code.co_name)
        for code, line in backtrace
    ]
