"""Make a template's objects immortal (PEP 683), so that a worker can use them without copying their pages.

Each use of an ordinary object writes to its reference count. An immortal one is not counted, and never freed.
Python has no public call for this, so the count is written directly, on builds that are known to allow it.

An app must not be able to tell. So these stay mortal:

- the app's own objects, and those of `preload` libraries, which are made later;
- an object with a finalizer, and whatever holds one;
- an instance that has a weak reference, which would show that it lives on;
- lists, dicts and sets, in which an app may put its own objects before it drops them.
"""

import ctypes
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# An immortal object's first 8 bytes. 3.14 has a flag above the count. Its count is given a margin, since 3.14
# still subtracts the references that frames hold already, and adds to any count that is under 0xC000_0000.
_HEADERS = {(3, 12): 0xFFFF_FFFF, (3, 13): 0xFFFF_FFFF, (3, 14): 1 << 48 | 0xE000_0000}
_LEAST_COUNT = 1 << 31  # of an immortal object

_DEFINITIONS = (ModuleType, type, FunctionType, BuiltinFunctionType, CodeType)
_CONTAINERS = (list, dict, set, deque)

_header_at = ctypes.c_uint64.from_address


def immortalize() -> None:
    """Make immortal all that was made since the last `gc.freeze`, if this build of Python allows it."""
    if not (header := _working_header()):
        return
    tracked = gc.get_objects()
    namespaces = {id(vars(one)) for one in tracked if type(one) is ModuleType}
    mortal = _with_finalizers(tracked, namespaces)
    give_version = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(
        ("PyUnstable_Type_AssignVersionTag", ctypes.pythonapi)
    )
    for one in _with_untracked_parts(tracked):
        kind = type(one)  # `isinstance` would wake a lazy object
        if issubclass(kind, type):
            give_version(id(one))  # or each worker would write one, at its first lookup in the class
        end_may_show = issubclass(kind, _CONTAINERS) or id(one) in mortal or weakref.getweakrefcount(one)
        if issubclass(kind, _DEFINITIONS) or id(one) in namespaces or not end_may_show:
            _header_at(id(one)).value = header


def _working_header() -> int:
    """The header for this Python, once it has been seen to work on one object. Otherwise 0."""
    # Free-threaded and debug builds have ABI flags, and lay objects out in other ways.
    build = sys.implementation.name, sys.abiflags, sys.byteorder, sys.maxsize
    if build != ("cpython", "", "little", (1 << 63) - 1) or sys.version_info[:2] not in _HEADERS:
        return 0
    references = [object()] * 3
    stored, header = _header_at(id(references[0])), _HEADERS[sys.version_info[:2]]
    if stored.value != len(references):
        return 0
    stored.value = header
    references *= 2
    return header if stored.value == header else 0


def _with_finalizers(tracked: list[Any], namespaces: set[int]) -> set[int]:
    """The ids of the objects that have a finalizer, and of the instances and containers that hold those."""
    kinds = {id(type(one)): type(one) for one in tracked}
    finalized = {key for key, kind in kinds.items() if any("__del__" in vars(base) for base in kind.__mro__)}
    found, layer = set[int](), [one for one in tracked if id(type(one)) in finalized]
    while layer:
        found.update(map(id, layer))
        holders = set(map(id, gc.get_referrers(*layer))) - found - namespaces
        layer = [one for one in tracked if id(one) in holders and not issubclass(type(one), _DEFINITIONS)]
    return found


def _with_untracked_parts(tracked: list[Any]) -> Iterator[Any]:
    """Empty `tracked`, and yield each mortal object in it, with the strings, code and so on that it holds."""
    seen: set[int] = set()  # those untracked ones that were left mortal
    while tracked:
        if sys.getrefcount(one := tracked.pop()) >= _LEAST_COUNT or id(one) in seen:
            continue
        yield one
        if not gc.is_tracked(one) and sys.getrefcount(one) < _LEAST_COUNT:
            seen.add(id(one))
        parts = gc.get_referents(one)
        if type(one) is dict:
            parts += one  # keys that are strings are not among its referents
        elif type(one) is CodeType:
            parts += one.co_consts, one.co_names, one.co_name, one.co_qualname, one.co_filename
        tracked += itertools.filterfalse(gc.is_tracked, parts)
