"""Where a responsive worker's threads and tasks stand. Never their variables, and no file is read."""

import asyncio
import gc
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from app_protos.errors import printable
from app_protos.report_pb2 import Stack, StackFrame
from app_worker.call import Call
from app_worker.runtime.calls import Host

_DEPTH = 100
_EXAMPLES = 8  # names and call ids kept for each group


def frames_of(frame: FrameType | None) -> list[StackFrame]:
    return [_describe(*entry) for entry in _thread_path(frame)]


def gather(host: Host) -> list[Stack]:
    """With identical stacks grouped."""
    groups: dict[object, Stack] = {}

    def add(
        kind: str, name: str, path: tuple[Any, ...], pool: str, stranded: bool, call: Call | None
    ) -> None:
        key = (kind, path, pool, stranded)
        if key not in groups:
            groups[key] = Stack(
                kind=kind, frames=[_describe(*entry) for entry in path], pool=pool, stranded=stranded
            )
        stack = groups[key]
        stack.count += 1
        if stack.count <= _EXAMPLES:
            stack.names.append(printable(name))
            stack.call_ids.extend([call.call_id] if call else [])

    offloads = {offload.thread: offload for offload in host.loop.pools.ledger.running()}
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        name = names.get(ident, str(ident))
        if offload := offloads.get(ident):
            add(
                "thread",
                name,
                _thread_path(frame),
                offload.tally.name,
                bool(offload.stranded_at),
                offload.call,
            )
        elif ident != threading.get_ident() and name != "loop-watch":
            add("thread", name, _thread_path(frame), "", False, None)
    calls = {call.task: call for call in host.calls.values()}
    for task in asyncio.all_tasks():
        call, name = calls.get(task), task.get_name()
        path = tuple(itertools.islice(_await_path(task.get_coro()), _DEPTH))
        if path and not name.startswith("link") and "/_cygrpc/" not in path[0][0].co_filename:
            add(
                "task",
                call.handler or "ASGI" if call else name,
                path,
                "",
                bool(call and call.cancelled),
                call,
            )
    return list(groups.values())


def _thread_path(frame: FrameType | None) -> tuple[Any, ...]:
    inward = itertools.islice(traceback.walk_stack(frame), _DEPTH) if frame else ()
    return tuple((frame.f_code, line) for frame, line in inward)[::-1]


def _await_path(awaitable: Any) -> Iterator[tuple[Any, int]]:
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
        yield frame.f_code, frame.f_lineno
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
        if type(awaitable).__name__ == "async_generator_asend":  # it hides the generator that it drives
            awaitable = next(
                (found for found in gc.get_referents(awaitable) if hasattr(found, "ag_frame")), None
            )


def _describe(code: Any, line: int | None) -> StackFrame:
    return StackFrame(file=printable(code.co_filename), line=line or 0, function=code.co_name)
