"""Find what no stack shows, by following the references that the garbage collector knows of.

A loop has no public list of its timers, nor an `ExitStack` of its contexts. Nothing here scans the heap,
which would hold up a large app, or runs any of the app's code.
"""

import asyncio
import contextlib
import contextvars
import functools
import gc
from collections import deque
from collections.abc import Iterator
from types import AsyncGeneratorType, BuiltinFunctionType, FrameType, FunctionType, GeneratorType, MethodType
from typing import NamedTuple

from app_worker.app_call import AppCall, current_call

_MOST_OBJECTS = 300
_EXIT_STACKS = (contextlib.ExitStack, contextlib.AsyncExitStack)
_FUNCTIONS = (FunctionType, MethodType, BuiltinFunctionType)


class PendingTimer(NamedTuple):
    due: float
    call: AppCall | None  # the call that set it
    callbacks: frozenset[str]  # the names of the functions that it holds, and those that a lambda of it uses


def pending_timers(loop: asyncio.AbstractEventLoop) -> Iterator[PendingTimer]:
    """Both asyncio's loop and uvloop's keep their timers in one list or set."""
    for collection in _parts_of(loop):
        handles = list(collection) if isinstance(collection, list | set) else []
        if handles and type(handles[0]).__name__ == "TimerHandle":
            for handle in handles:
                if not handle.cancelled():
                    parts = gc.get_referents(handle)
                    context = next((one for one in parts if type(one) is contextvars.Context), None)
                    call = context.get(current_call) if context is not None else None
                    yield PendingTimer(handle.when(), call, frozenset(_function_names(parts)))


def _parts_of(value: object) -> list[object]:
    """An object's attributes, whether or not it has a dictionary for them."""
    parts = gc.get_referents(value)
    return [
        *parts,
        *(one for part in parts if type(part) is dict and len(part) < 100 for one in part.values()),
    ]


def _function_names(values: list[object]) -> Iterator[str]:
    for value in values:
        if type(value) is tuple:
            yield from _function_names([one for one in value if type(one) is not tuple])
        elif type(value) is functools.partial:
            yield from _function_names([value.func])
        elif type(value) in _FUNCTIONS:
            yield getattr(value, "__name__", "")
            if type(value) is FunctionType and value.__name__ == "<lambda>":
                yield from value.__code__.co_names


def suspended_generators(frame: FrameType) -> Iterator[FrameType]:
    """The frames of the generators that `frame` has entered by an ExitStack, such as FastAPI's `Depends`."""
    if not any(name.endswith("ExitStack") for name in frame.f_code.co_names):
        return
    found: list[object] = [one for one in frame.f_locals.values() if issubclass(type(one), _EXIT_STACKS)]
    for value in found:  # it grows
        if inner := getattr(value, "gi_frame" if type(value) is GeneratorType else "ag_frame", None):
            yield inner
        if len(found) < _MOST_OBJECTS:
            found += filter(_leads_to_generator, _parts_of(value))


def _leads_to_generator(value: object) -> bool:
    kind = type(value)
    is_plain = kind in (deque, tuple, MethodType, GeneratorType, AsyncGeneratorType)
    return is_plain or kind.__module__ == "contextlib"
