"""Import frameworks in a template, in such a way that an app can't tell them from its own import.

They are kept out of `sys.modules` until the app imports them. At that moment the worker checks that
a real import would give the same: that the app has set no variable that they read, replaced no module
that they import, and patched no part of the standard library that they may hold on to.
"""

import builtins
import contextlib
import importlib
import importlib.util
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from app_protos.frameworks import CANNOT_SHARE, FRAMEWORKS, NUMERIC, NUMERIC_VARIABLES
from app_worker.runtime import env_reads, name_clashes

log = logging.getLogger("app_worker")

# The standard modules that gevent, truststore, freezegun and the like patch.
_PATCHED = (
    "socket",
    "ssl",
    "select",
    "selectors",
    "threading",
    "time",
    "queue",
    "json",
    "datetime",
    "asyncio",
)


@dataclass
class _Package:
    """A top-level package that the template imported."""

    modules: dict[str, ModuleType]
    variables: dict[str, str | None]  # the environment variables that its import read, with their values
    imports: set[str]  # the top-level names that it imported, or tried to
    loggers: list[logging.Logger] = field(default_factory=list)


class _SharedPackages:
    """The packages that templates imported. As the first finder on `sys.meta_path`, it hands them out."""

    def __init__(self) -> None:
        self.packages: dict[str, _Package] = {}
        self.hidden: set[str] = set()
        self.loading = False  # the app is being imported, so it can still start over
        # The template's state, as the packages saw it.
        self.modules: dict[str, ModuleType] = {}
        self.environment: dict[str, str] = {}
        self.standard: dict[str, dict[str, Any]] = {}
        self.logger_class = logging.getLoggerClass()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self.hidden:
            return None
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin != getattr(self.modules[name], "__file__", None):
            return None  # the app has its own module of that name
        spec.loader = _Loader(name, spec.origin or "")
        return spec

    def hand_out(self, name: str) -> bool:
        """Put a package, and all that it needs, into `sys.modules`. False if it must be imported afresh."""
        needed = self._needed_by(name)
        if problem := self._difference(needed):
            if self.loading:
                log.info("%s, so %s is not shared with it; its import starts again", problem, name)
                os._exit(CANNOT_SHARE)
            if not needed & NUMERIC:
                self.hidden.discard(name)
                return False
            log.warning("%s, too late for the shared %s; set `preload = []` if that matters", problem, name)
        for package in (self.packages[one] for one in needed):
            sys.modules.update(package.modules)
            for logger in package.loggers:
                logger.disabled = False  # `dictConfig` disables the loggers that were made before it ran
        self.hidden -= needed
        return True

    def _needed_by(self, name: str) -> set[str]:
        needed = [name]
        for one in needed:
            needed += (self.packages[one].imports & self.hidden).difference(needed)
        return set(needed)

    def _difference(self, needed: set[str]) -> str:
        """Say how importing these packages now would differ from the template's import, or return ""."""
        if sys.meta_path[0] is not self:
            return "the app has an import hook"
        if logging.getLoggerClass() is not self.logger_class:
            return "the app has a logger class of its own"
        for name, contents in self.standard.items():
            if not contents.items() <= vars(self.modules[name]).items():
                return f"the app patches {name}"
        read = {name: value for one in needed for name, value in self.packages[one].variables.items()}
        if needed & NUMERIC or env_reads.ALL in read:
            prefixes = "" if env_reads.ALL in read else NUMERIC_VARIABLES
            names = (name for name in {*os.environ, *self.environment} if name.startswith(prefixes))
            read |= {name: self.environment.get(name) for name in names}
        for name, value in read.items():
            if os.environ.get(name) != value:
                return f"the app sets {name}"
        own = name_clashes.importable_own_modules()
        for name in needed.union(*(self.packages[one].imports for one in needed)):
            if name in own or sys.modules.get(name) is not (
                None if name in self.hidden else self.modules.get(name)
            ):
                return f"the app has its own {name}"
        return ""


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Replace `module` in `sys.modules`. The import system returns whatever is there afterwards."""
        del sys.modules[self.name]
        if self.name not in _shared.hidden:  # another thread has handed it out
            sys.modules[self.name] = _shared.modules[self.name]
        elif not _shared.hand_out(self.name):
            spec = PathFinder.find_spec(self.name)
            assert spec
            sys.modules[self.name] = fresh = importlib.util.module_from_spec(spec)
            assert spec.loader
            spec.loader.exec_module(fresh)


_shared = _SharedPackages()


@contextlib.contextmanager
def importing_frameworks() -> Iterator[None]:
    """Wrap a template's calls of `import_framework`, and hide the packages afterwards.

    A template that is forked from this one may use this again, to add more.
    """
    for package in _shared.packages.values():
        sys.modules.update(package.modules)
    _shared.hidden.clear()
    yield
    _shared.modules = {name: module for name, module in sys.modules.items() if "." not in name}
    _shared.environment = dict(os.environ)
    _shared.standard = {name: _callables(sys.modules[name]) for name in _PATCHED if name in sys.modules}
    for name in [name for name in sys.modules if _top(name) in _shared.packages]:
        # Copy each name, so that the names lie together. Handing the modules out changes the names' reference
        # counts, which then dirties a few pages rather than hundreds.
        _shared.packages[_top(name)].modules[name.encode().decode()] = sys.modules.pop(name)
    for name, logger in logging.root.manager.loggerDict.items():
        if _top(name) in _shared.packages and isinstance(logger, logging.Logger):
            _shared.packages[_top(name)].loggers.append(logger)
    _shared.hidden = set(_shared.packages)
    sys.meta_path[:] = [_shared, *(finder for finder in sys.meta_path if finder is not _shared)]


def import_framework(name: str) -> None:
    before, read = set(sys.modules), set[str]()
    with env_reads.recording(read.add), _noting_imports() as imports:
        importlib.import_module(name)
        for module in FRAMEWORKS[name]:
            with contextlib.suppress(ImportError):  # another release may lack it
                importlib.import_module(module)
    added = set(sys.modules) - before
    new = {top for top in added if _can_hide(top)}
    _shared.packages |= {top: _Package({}, {}, set()) for top in new}
    for top in {name, *map(_top, added)} & _shared.packages.keys():
        _shared.packages[top].variables |= {variable: os.environ.get(variable) for variable in read}
        _shared.packages[top].imports |= imports[top] | (new if top == name else set())


@contextlib.contextmanager
def loading_app() -> Iterator[None]:
    """Wrap the app's import. Within it, a package that can't be shared makes the process start over."""
    _shared.loading = True
    try:
        yield
    finally:
        _shared.loading = False


def find_module(name: str) -> ModuleType | None:
    """A module that has been imported, whether or not it is hidden."""
    package = _shared.packages.get(_top(name))
    return sys.modules.get(name) or (package.modules.get(name) if package else None)


@contextlib.contextmanager
def _noting_imports() -> Iterator[defaultdict[str, set[str]]]:
    """Record the top-level names that each package imports, including those that are already loaded."""
    imports, plain = defaultdict[str, set[str]](set), builtins.__import__

    def noting(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and globals:
            imports[_top(globals.get("__name__", ""))].add(_top(name))
        return plain(name, globals, locals, fromlist, level)

    builtins.__import__ = noting
    try:
        yield imports
    finally:
        builtins.__import__ = plain


def _callables(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if callable(value)}


def _can_hide(name: str) -> bool:
    """Whether `name` is a top-level module that is neither standard nor a lone extension module."""
    if "." in name or name in sys.stdlib_module_names:
        return False
    contents = getattr(sys.modules[name], "__dict__", {})
    return "__path__" in contents or str(contents.get("__file__")).endswith(".py")


def _top(name: str) -> str:
    return name.partition(".")[0]
