"""A worker's half of sharing: hand an app the template's frameworks, as if it had imported them itself.

They are kept out of `sys.modules` until the app imports them. At that moment the worker checks that nothing
which their import depended on has changed. If something has, the app imports a private copy.
"""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import NoReturn

from app_protos.process.extensions import CopyLoader
from app_protos.process.shared_frameworks import CANNOT_SHARE, FRAMEWORKS, NUMERIC, NUMERIC_VARIABLES
from app_worker.runtime.patches.imports import env_reads, pin_index, pinning
from app_worker.runtime.patches.imports.import_records import Imports, Values, top_name


@dataclass
class SharedPackage:
    """A top-level package that a template imported, and what that import depended on."""

    file: str | None
    stamp: object
    modules: dict[str, ModuleType] = field(default_factory=dict)
    loggers: list[logging.Logger] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)  # the top-level names that it imported, or tried to
    variables: dict[str, str | None] = field(default_factory=dict)  # the environment's, that it read
    values: Values = field(default_factory=Values)  # that it took from other packages
    # An app gets all of the modules at once, though its own import of the package would load only the `eager`
    # ones. It might have imported the others later, after a patch or a setting that these two would show.
    eager: set[str] = field(default_factory=set)
    later_values: Values = field(default_factory=Values)
    later_variables: dict[str, str | None] = field(default_factory=dict)


class _SharedPackages:
    """The packages that templates imported. As the first finder on `sys.meta_path`, it hands them out."""

    def __init__(self) -> None:
        self.packages: dict[str, SharedPackage] = {}
        self.imports = Imports()
        self.hidden: set[str] = set()
        self.handed_out: set[str] = set()
        self.asked_for: set[str] = set()  # those that were not handed out only as another's dependency
        self.loading = False  # the app is being imported, so it can still start over
        # The template's state, as the packages saw it.
        self.modules: dict[str, ModuleType] = {}
        self.compiled: set[str | None] = set()  # the files of the packages' compiled modules
        self.environment: dict[str, str] = {}
        self.finders: list[object] = []
        self.path_hooks: list[object] = []
        self.path: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in self.hidden:
            spec = PathFinder.find_spec(name)
            if spec is None or spec.origin != self.packages[name].file:
                return None  # the app has its own module of that name
            hooks = sys.path_hooks[: len(self.path_hooks)]
            hooked = early_finders() != self.finders or hooks != self.path_hooks
            if hooked and self.make_private(name, "the app has an import hook"):
                return None
            spec.loader = _Loader(name, spec.origin or "")
            return spec
        if path and top_name(name) in self.packages and top_name(name) not in self.handed_out:
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin in self.compiled:  # or it would be bound to the shared copy's objects
                spec.loader = CopyLoader(name, spec.origin or "")
                return spec
        return None

    def make_private(self, name: str, problem: str) -> bool:
        """Leave a package to be imported afresh. False if it is too late for that."""
        if self._needed_by(name) & NUMERIC:
            if self.loading:
                _start_again(problem, name)
            _log(f"{problem}, too late for the shared {name}; set `preload = []` if that matters")
            return False
        if name in FRAMEWORKS:
            _log(f"{problem}, so it gets a copy of {name} to itself")
        self._reveal({name})
        return True

    def hand_out(self, name: str) -> None:
        """Put a package, and all that it needs, into `sys.modules`."""
        for one in (needed := self._needed_by(name)):
            sys.modules.update(self.packages[one].modules)
        self.asked_for.add(name)
        self.handed_out |= needed
        self._reveal(needed)

    def _reveal(self, names: set[str]) -> None:
        self.hidden -= names
        for name in names:
            for logger in self.packages[name].loggers:
                logger.disabled = False  # `dictConfig` disables the loggers that were made before it ran

    def _needed_by(self, name: str) -> set[str]:
        needed = [name]
        for one in needed:
            needed += (self.packages[one].imports & self.hidden).difference(needed)
        return set(needed)

    def difference(self, name: str) -> str:
        """Say how importing a package now would differ from the template's import, or return ""."""
        needed = {one: self.packages[one] for one in self._needed_by(name)}
        read = {variable: value for one in needed.values() for variable, value in one.variables.items()}
        if needed.keys() & NUMERIC or env_reads.ALL in read:
            prefixes = "" if env_reads.ALL in read else NUMERIC_VARIABLES
            names = (one for one in {*os.environ, *self.environment} if one.startswith(prefixes))
            read |= {one: self.environment.get(one) for one in names}
        for one, package in needed.items():
            if stamp(package.file or "") != package.stamp:
                return f"{one} has changed on disk"
            for patched, _ in package.values.changed():
                return f"the app patches {patched}"
        imported = set(needed).union(*(package.imports for package in needed.values()))
        return _changed_variable(read) or self._replaced_module(imported - {name})

    def _replaced_module(self, names: set[str]) -> str:
        folders = [folder for folder in sys.path if folder not in self.path]
        nearby = {
            top_name(file) for folder in folders for file in pin_index.names_in(os.path.abspath(folder))
        }
        for name in names:
            expected = False if name in self.hidden else self.modules.get(name, False)
            if sys.modules.get(name, False) is not expected:  # None there forbids the import
                return f"the app has its own {name}"
            spec = PathFinder.find_spec(name) if name in nearby and name not in sys.modules else None
            if spec and spec.origin != (self.packages[name].file if name in self.hidden else None):
                return f"the app has its own {name}"
        return ""

    def check_later_modules(self, names: set[str]) -> None:
        """Start again if the app has changed something that a module may have been imported too early for."""
        for name in names:
            if problem := _changed_variable(self.packages[name].later_variables):
                _start_again(problem, name)
            for patched, users in self.packages[name].later_values.changed():
                for module in set(users).difference(*(self.packages[one].eager for one in self.asked_for)):
                    _start_again(f"the app patches {patched}, which {module} uses", name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Replace `module` in `sys.modules`. The import system returns whatever is there afterwards."""
        name, imported = self.name, pinning.is_being_imported(self.name)
        if name in shared.hidden:
            problem = shared.difference(name) if imported else "the app calls a loader itself"
            if not (problem and shared.make_private(name, problem)):
                shared.hand_out(name)
                if not imported:  # the caller, such as a LazyLoader, keeps `module`
                    vars(module).update(vars(sys.modules[name]))
                    sys.modules[name] = module
                return
        if imported and name in shared.handed_out:  # by another thread
            sys.modules[name] = shared.modules[name]
        elif self.path:  # a namespace package has no code
            super().exec_module(module)


shared = _SharedPackages()


@contextlib.contextmanager
def loading_app(pinned: bool) -> Iterator[None]:
    """Wrap the app's import. Within it, a package that can't be made private makes the process start over."""
    shared.loading, earlier = True, set(shared.handed_out)
    try:
        yield
    finally:
        shared.loading = False
        if not pinned:  # or the same code has passed this already
            shared.check_later_modules(shared.handed_out - earlier)


def find_module(name: str) -> ModuleType | None:
    """A module that has been imported, whether or not it is hidden."""
    package = shared.packages.get(top_name(name))
    return sys.modules.get(name) or (package.modules.get(name) if package else None)


def stamp(path: str) -> object:
    """Something that changes if the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _start_again(problem: str, name: str) -> NoReturn:
    _log(f"{problem}, so {name} is not shared with it; its import starts again")
    os._exit(CANNOT_SHARE)


def _log(message: str) -> None:
    """Write past `logging`, which is the app's, and may be half set up."""
    os.write(2, f"{message}\n".encode())


def _changed_variable(read: Mapping[str, str | None]) -> str:
    return next((f"the app sets {name}" for name, value in read.items() if os.environ.get(name) != value), "")


def early_finders() -> list[object]:
    """The finders that are asked before the one that finds files."""
    return list(itertools.takewhile(lambda finder: finder is not PathFinder, sys.meta_path))
