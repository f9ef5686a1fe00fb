"""Tell from a function's bytecode whether a frame that stands at some line may be holding something.

Python's locks don't say who holds them. But a holder that will ever let go is either inside a `with` block,
or has a call such as `release` ahead of it.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Set
from types import CodeType
from typing import NamedTuple

RELEASES = frozenset({"release"})
PUTS = frozenset({"put", "put_nowait"})
RETURNS_CONNECTION = RELEASES | PUTS | {"putconn", "close", "aclose", "commit", "rollback"}
_ENTERS_WITH = {"BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL"}


class _Line(NamedTuple):
    enters_with: bool
    is_inside_with: bool
    names_ahead: frozenset[str]  # those that the function uses on this line or later
    acquires_ahead: bool  # its first `acquire` is on a later line


def may_hold(code: CodeType, line: int, releases: Set[str]) -> bool:
    """`releases` names the functions that would let go."""
    at = _read(code, line)
    return at.is_inside_with or (not at.acquires_ahead and not releases.isdisjoint(at.names_ahead))


def gives_back(code: CodeType, line: int, releases: Set[str]) -> bool:
    """Whether the function, or its context manager, itself gives back what this line takes."""
    at = _read(code, line)
    is_entering = at.enters_with or code.co_name in ("__enter__", "__aenter__")
    return is_entering or not releases.isdisjoint(at.names_ahead)


def names_that_release(is_own: Callable[[str], bool]) -> set[str]:
    """Return "release", and the names of the app's functions that release what something else acquired."""
    helpers = [code for code in _own_code(is_own) if "acquire" not in code.co_names]
    names = set(RELEASES)
    while more := {code.co_name for code in helpers if not names.isdisjoint(code.co_names)} - names:
        names |= more
    return names


@functools.lru_cache(1024)
def _read(code: CodeType, line: int) -> _Line:
    steps = list(dis.get_instructions(code))
    lines = [(step.positions and step.positions.lineno) or 0 for step in steps]
    here = [step for step, at in zip(steps, lines, strict=True) if at == line]
    names = [(step.argval, at) for step, at in zip(steps, lines, strict=True) if isinstance(step.argval, str)]
    with_exits = {steps[at - 1].offset for at, step in enumerate(steps) if step.opname == "WITH_EXCEPT_START"}
    return _Line(
        enters_with=any(step.opname in _ENTERS_WITH for step in here),
        is_inside_with=any(not with_exits.isdisjoint(_handlers(code, step.offset)) for step in here),
        names_ahead=frozenset(name for name, at in names if at >= line),
        acquires_ahead=min((at for name, at in names if name == "acquire"), default=0) > line,
    )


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
