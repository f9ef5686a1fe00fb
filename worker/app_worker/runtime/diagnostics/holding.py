"""Tell from a function's bytecode whether a frame that stands at some line may be holding something.

Python's locks don't say who holds them. But a holder that will ever let go is either inside a `with` block,
or has a call such as `release` ahead of it.
"""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Set
from types import CodeType
from typing import NamedTuple

from app_worker.runtime.diagnostics.backtraces import callee

RELEASES = frozenset({"release"})
PUTS = frozenset({"put", "put_nowait"})
_RETURNS_CONNECTION = RELEASES | PUTS | {"putconn", "close", "aclose", "commit", "rollback"}
_ENTERS_WITH = {"BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL"}
# `with NAME(...)` takes no lock of the app's, unless the app itself defines NAME.
_OPENS_SOMETHING_ELSE = re.compile(
    r"(?!\w*(Stack|Lock|Semaphore|Condition|Limiter))[A-Z]\w*|open|connect|connection|session|begin|transaction"
    r"|cursor|stream|pubsub|timeout|fail_after|move_on_after|create_task_group|suppress|closing|app_context"
)


class OwnNames(NamedTuple):
    """The names of the app's own functions and classes."""

    all: frozenset[str]
    releasing: frozenset[str]  # "release", and those that release what something else acquired


class _Line(NamedTuple):
    enters_with: bool
    contexts: frozenset[str]  # the function called by each `with` that it is inside, or "" for none
    names_ahead: frozenset[str]  # those that the function uses on this line or later
    acquires_ahead: bool  # its first `acquire` is on a later line


def may_hold_lock(code: CodeType, line: int, names: OwnNames) -> bool:
    at = _read(code, line)
    in_lock = any(name in names.all or not _OPENS_SOMETHING_ELSE.fullmatch(name) for name in at.contexts)
    return in_lock or _will_call(at, names.releasing)


def may_hold_connection(code: CodeType, line: int) -> bool:
    at = _read(code, line)
    return bool(at.contexts) or _will_call(at, _RETURNS_CONNECTION)


def _will_call(at: _Line, releases: Set[str]) -> bool:
    return not at.acquires_ahead and not releases.isdisjoint(at.names_ahead)


def gives_back(code: CodeType, line: int, releases: Set[str]) -> bool:
    """Whether the function, or its context manager, itself gives back what this line takes."""
    at = _read(code, line)
    is_entering = at.enters_with or code.co_name in ("__enter__", "__aenter__")
    return is_entering or not releases.isdisjoint(at.names_ahead)


def own_names(is_own: Callable[[str], bool]) -> OwnNames:
    functions = list(_own_code(is_own))
    helpers = [code for code in functions if "acquire" not in code.co_names]
    names = set(RELEASES)
    while more := {code.co_name for code in helpers if not names.isdisjoint(code.co_names)} - names:
        names |= more
    every = frozenset(part for code in functions for part in code.co_qualname.split("."))
    return OwnNames(every, frozenset(names))


@functools.lru_cache(1024)
def _read(code: CodeType, line: int) -> _Line:
    steps = list(dis.get_instructions(code))
    lines = [(step.positions and step.positions.lineno) or 0 for step in steps]
    here = [step for step, at in zip(steps, lines, strict=True) if at == line]
    names = [(step.argval, at) for step, at in zip(steps, lines, strict=True) if isinstance(step.argval, str)]
    contexts = _contexts(code, steps)
    handlers = {handler for step in here for handler in _handlers(code, step.offset)}
    return _Line(
        enters_with=any(step.opname in _ENTERS_WITH for step in here),
        contexts=frozenset(contexts[handler] for handler in handlers & contexts.keys()),
        names_ahead=frozenset(name for name, at in names if at >= line),
        acquires_ahead=min((at for name, at in names if name == "acquire"), default=0) > line,
    )


def _contexts(code: CodeType, steps: list[dis.Instruction]) -> dict[int, str]:
    """The function that each `with` calls to get its context, or "", by the offset of its handler."""
    exits = [steps[at - 1].offset for at, step in enumerate(steps) if step.opname == "WITH_EXCEPT_START"]
    contexts = dict.fromkeys(exits, "")
    for entry in dis.Bytecode(code).exception_entries[::-1]:  # type: ignore[attr-defined]
        if entry.target in contexts:  # the last to be seen is the first, which is where the block begins
            before = [step for step in steps if step.offset < entry.start]
            while before and before[-1].opname not in _ENTERS_WITH:
                before.pop()
            while before and before[-1].opname in (*_ENTERS_WITH, "COPY", "SWAP"):
                before.pop()
            contexts[entry.target] = callee(code, before[-1].offset) if before else ""
    return contexts


def _handlers(code: CodeType, offset: int) -> Iterator[int]:
    """The offsets of the exception handlers that cover an instruction, innermost first."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in entries:
        if not (entry := next((one for one in entries if one.start <= offset < one.end), None)):
            return
        yield (offset := entry.target)


def _own_code(is_own: Callable[[str], bool]) -> Iterator[CodeType]:
    """The code of the functions and methods in the app's modules. This runs no lazy object's code."""
    modules = [_attributes(module) for module in list(sys.modules.values())]
    values = [one for names in modules if is_own(str(names.get("__file__"))) for one in list(names.values())]
    values += [
        one for value in values if issubclass(type(value), type) for one in _attributes(value).values()
    ]
    for value in values:
        while type(value).__name__ in ("function", "staticmethod", "classmethod"):
            if inspect.isfunction(value) and is_own(value.__code__.co_filename):
                yield from _with_nested(value.__code__)
            value = getattr(value, "__wrapped__", None)


def _attributes(value: object) -> dict[str, object]:
    try:
        owner = type if issubclass(type(value), type) else object
        return dict(owner.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
