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
from typing import NamedTuple

from app_protos.process.shared_frameworks import FRAMEWORKS, NUMERIC, NUMERIC_VARIABLES, TRACING
from app_worker.runtime.patches.imports.own_files import is_own

_APP_FILES = 500
_LIBRARY_FILES = 15
_MAX_BYTES = 256 << 10  # of one file

_IMPORT = re.compile(r"^([ \t]*)(?:from +([\w.]+) +)?import +(\([^)]*\)|[^\n#;]+)", re.MULTILINE)
_NAME = re.compile(r"([\w.]+)(?: +as +(\w+))?")
_QUOTED = re.compile(r"""["']([A-Za-z_]\w*(?:\.\w+)*)["':]""")  # as in Django's settings
_ASSIGNED = re.compile(r"^[ \t]*(?:setattr\( *([\w.]+) *,|([\w.]+)\.\w+ *=(?!=))", re.MULTILINE)
_NUMERIC_VARIABLE = re.compile(rf"""["']({"|".join(NUMERIC_VARIABLES)})""")
_PATCHERS = {"gevent", "eventlet"}
# These patch the inner modules of the frameworks that an app imports piece by piece.
_MONITORS = {"sentry_sdk", "ddtrace", "newrelic", "elasticapm"}
_IMPORTED_IN_PIECES = {"django", "sqlalchemy"}


class _Findings(NamedTuple):
    imported: set[str]
    unwanted: set[str]  # the app must import these itself, since it patches or configures them first


def frameworks_of(module: str, directory: str, traced: bool = False) -> set[str]:
    """The installed frameworks that a template should import for the app in `module`."""
    imported, unwanted = _follow(module, [directory, *sys.path], whole_app=True)
    if (imported & unwanted) - NUMERIC:  # a template with the others might have this one too
        return set()
    imported.update(TRACING if traced else ())
    return {name for name in imported - unwanted if PathFinder.find_spec(name)}


@cache
def _of_library(name: str) -> _Findings:
    """Survey a library, since an app may use a framework only through one, as with Flask-SQLAlchemy."""
    return _follow(name, sys.path, whole_app=False)


def _follow(module: str, folders: list[str], whole_app: bool) -> _Findings:
    """Read a module and those that it imports. For a library, read only the first few that load with it."""
    found, seen = _Findings(set(), set()), set[tuple[str, bool]]()
    find, package = cache(lambda name: _find(name, folders)), module.partition(".")[0]
    # Each module with whether it is imported as the app starts, rather than inside a function.
    queue = deque([(module, True)])
    while queue and len(seen) < (_APP_FILES if whole_app else _LIBRARY_FILES):
        name, at_start = entry = queue.popleft()
        top = name.partition(".")[0]
        if top == "app_worker":  # for the types of handlers
            found.imported.add("pydantic")
        if entry in seen or top == "app_worker" or not (at_start or whole_app) or not (path := find(name)):
            continue
        if top in _PATCHERS:
            found.unwanted.update(FRAMEWORKS)
        elif top in _MONITORS:
            found.unwanted.update(_IMPORTED_IN_PIECES)
        elif top in FRAMEWORKS and not (whole_app and _find(top, folders[:1])):
            found.imported.update({top} if at_start else {top} - NUMERIC)
        elif top == package or (whole_app and is_own(path)):
            seen.add(entry)
            queue.extend((one, at_start and at_top) for one, at_top in _inspect(name, path, found))
        elif whole_app and "-packages/" in path:
            library = _of_library(top)
            found.imported.update(library.imported if at_start else library.imported - NUMERIC)
            found.unwanted.update(library.unwanted)
    return found


def _inspect(name: str, path: str, found: _Findings) -> Iterator[tuple[str, bool]]:
    """Yield the modules that one file may import, each with whether it does so at its top level.

    Frameworks that the file patches or configures are added to `found.unwanted`.
    """
    source, parent = _read(path), name.rpartition(".")[0]
    imports = list(_imports(source, name if path.endswith("/__init__.py") else parent))
    if _patches_a_framework(source, {bound: target for bound, target, _ in imports}):
        found.unwanted.update(FRAMEWORKS)
    if _NUMERIC_VARIABLE.search(source):
        found.unwanted.update(NUMERIC)
    yield from ((target, at_top) for _, target, at_top in imports)
    if parent:
        yield parent, True
    if is_own(path) and ("django" in source or "INSTALLED_APPS" in source):
        yield from ((named, True) for named in _named_modules(source))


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
    """Whether `source` sets a name in a framework's module, which the rest of the framework may copy."""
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
