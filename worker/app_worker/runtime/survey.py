"""Guess which frameworks an app will import, from its source and without running it.

A wrong guess costs only memory or time, since `sharing` checks each library as the app imports it.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder

from app_protos.frameworks import FRAMEWORKS, NUMERIC, NUMERIC_VARIABLES
from app_worker.runtime.pinning import is_own

_MAX_FILES = 500
_MAX_BYTES = 256 << 10  # of one file

_IMPORT = re.compile(r"^([ \t]*)(?:from +([\w.]+) +)?import +(\([^)]*\)|[^\n#;]+)", re.MULTILINE)
_NAME = re.compile(r"([\w.]+)(?: +as +(\w+))?")
_QUOTED = re.compile(r"""["']([A-Za-z_]\w*(?:\.\w+)*)["':]""")  # as in Django's settings
_ASSIGNED = re.compile(r"^[ \t]*(?:setattr\( *([\w.]+) *,|([\w.]+)\.\w+ *=(?!=))", re.MULTILINE)
_NUMERIC_VARIABLE = re.compile(rf"""["']({"|".join(NUMERIC_VARIABLES)})""")
_PATCHERS = {"gevent", "eventlet"}


def frameworks_of(module: str, directory: str) -> set[str]:
    """Of those that are installed. None if the app patches one, which must happen in the order it gives."""
    find = cache(lambda name: _find(name, [directory, *sys.path]))
    found, unwanted, seen = set[str](), set[str](), set[tuple[str, bool]]()
    # Each module with whether it is imported as the app starts, rather than inside a function.
    queue = deque([(module, True)])
    while queue and len(seen) < _MAX_FILES:
        name, at_start = queue.popleft()
        top = name.partition(".")[0]
        if top in _PATCHERS:
            return set()
        if top in FRAMEWORKS and not _find(top, [directory]):
            found |= {top} if at_start or top not in NUMERIC else set()
        elif (path := find(name)) and (name, at_start) not in seen:
            # Of installed packages, only the one that is the app is read.
            if top in sys.stdlib_module_names or not (is_own(path) or top == module.partition(".")[0]):
                continue
            seen.add((name, at_start))
            source = _read(path)
            package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
            imports = list(_imports(source, package))
            if _patches_a_framework(source, {bound: target for bound, target, _ in imports}):
                return set()
            if _NUMERIC_VARIABLE.search(source):
                unwanted |= NUMERIC
            queue.extend((target, at_start and at_top) for _, target, at_top in imports)
            queue.extend((parent, at_start) for parent in [name.rpartition(".")[0]] if parent)
            if "django" in source or "INSTALLED_APPS" in source:
                queue.extend((named, at_start) for named in _named_modules(source))
    return {name for name in found - unwanted if PathFinder.find_spec(name)}


def _imports(source: str, package: str) -> Iterator[tuple[str, str, bool]]:
    """The name that each import binds, a module that it may load, and whether it is at the top level."""
    for indent, origin, names in _IMPORT.findall(source):
        if dots := len(origin) - len(origin.lstrip(".")):
            origin = f"{package.rsplit('.', dots - 1)[0]}.{origin[dots:]}".strip(".")
        if origin:
            yield "", origin, not indent
        for name, alias in _NAME.findall(names):
            yield alias or name, f"{origin}.{name}" if origin else name, not indent


def _named_modules(source: str) -> Iterator[str]:
    for text in set(_QUOTED.findall(source)):
        if text not in FRAMEWORKS and text not in _PATCHERS:
            yield from (text, text.rpartition(".")[0] or text, f"{text.partition('.apps.')[0]}.models")


def _patches_a_framework(source: str, bound: dict[str, str]) -> bool:
    """Whether it sets a name in a framework's module, which that framework's other modules may copy."""
    for owner in {by_call or by_sign for by_call, by_sign in _ASSIGNED.findall(source)}:
        first, dot, rest = owner.partition(".")
        name = bound.get(first, first) + dot + rest
        if name.partition(".")[0] in FRAMEWORKS and _find(name, sys.path):
            return True
    return False


def _find(module: str, folders: list[str]) -> str | None:
    for folder in folders:
        stem = os.path.join(folder, *module.split("."))
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if os.path.isfile(path):
                return path
    return None


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_BYTES)
    except OSError:
        return ""
