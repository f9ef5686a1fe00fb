"""Record what a library's import took from other modules, so that a later patch of it can be noticed."""

import builtins
import contextlib
import ctypes
import inspect
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, TypeGuard

_address_in_dict = ctypes.PYFUNCTYPE(*[ctypes.c_size_t] * 3)(("PyDict_GetItem", ctypes.pythonapi))


class Imports:
    """The import statements that ran within `recording`."""

    def __init__(self) -> None:
        self.targets = defaultdict[str, set[str]](set)  # by module: what it imported, or tried to
        # Each module's top level. It is never freed, since workers would fill the gaps, and copy their pages.
        self._code: dict[str, CodeType] = {}
        self._starred = defaultdict[str, set[str]](set)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        plain = builtins.__import__

        def noting(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if importer := globals and globals.get("__name__"):
                package = (globals.get("__package__") or "").rsplit(".", level - 1)[0] if level else ""
                target = f"{package}.{name}".strip(".")
                self.targets[importer].update([target], (f"{target}.{one}" for one in fromlist or ()))
                if fromlist and "*" in fromlist:
                    self._starred[importer].add(target)
                if (code := sys._getframe(1).f_code).co_name == "<module>":
                    self._code.setdefault(importer, code)
            return plain(name, globals, locals, fromlist, level)

        builtins.__import__ = noting
        try:
            yield
        finally:
            builtins.__import__ = plain

    def loaded_with(self, module: str) -> set[str]:
        """The modules that an import of this one is known to load."""
        found, queue = set[str](), [module]
        while queue:
            if (name := queue.pop()) not in found and name in sys.modules:
                found.add(name)
                queue += [name.rpartition(".")[0], *self.targets.get(name, ())]
        return found

    def used_by(self, importer: str, in_functions: bool) -> Iterator[tuple[ModuleType, str]]:
        """Yield each name that a module may have read from another as it loaded, with that other module.

        Its functions may have run too. With `in_functions`, what they could call is included.
        """
        at_top, inner = set[str](), set[str]()
        if code := self._code.get(importer):
            _collect_names(code, at_top, inner)
        if not in_functions:
            inner.clear()
        targets, stars, mentioned = self.targets[importer], self._starred[importer], at_top | inner
        names = {one for target in targets for one in (target, top_name(target))}
        modules = list(filter(_is_module, map(sys.modules.get, names)))
        for module in modules:
            contents = vars(module)
            starred = (prefix := contents.get("__name__")) in stars
            for name in list(contents) if starred else contents.keys() & mentioned:
                if _is_module(value := contents[name]) and value not in modules:
                    modules.append(value)  # as in os.path.join
                # Other values are state, such as `sys.stdout`, which matters only if it was copied.
                copied = starred or (name in at_top and (name.isupper() or f"{prefix}.{name}" in targets))
                if (copied or callable(value)) and not name.startswith("__"):
                    yield module, name


class Values:
    """Names in modules, each with its users, and the value that it had at the last `remember`."""

    def __init__(self) -> None:
        self._users = defaultdict[tuple[ModuleType, str], list[str]](list)
        self._values: list[object] = []  # held, so that no other object can take one's address
        self._dicts = self._names = self._addresses = array("Q")

    def add(self, user: str, names: Iterable[tuple[ModuleType, str]]) -> None:
        for entry in names:
            self._users[entry].append(user)

    def remember(self) -> None:
        self._values = [vars(module).get(name) for module, name in self._users]
        self._dicts = array("Q", (id(vars(module)) for module, _ in self._users))
        self._names = array("Q", (id(name) for _, name in self._users))
        self._addresses = self._look_up()

    def changed(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the full name of each that has another value now, with its users."""
        if (addresses := self._look_up()) != self._addresses:
            for entry, old, new in zip(self._users, self._addresses, addresses, strict=True):
                if old != new:
                    yield f"{entry[0].__name__}.{entry[1]}", self._users[entry]

    def _look_up(self) -> "array[int]":
        """By address, since touching the objects' reference counts would copy megabytes into each worker."""
        return array("Q", map(_address_in_dict, self._dicts, self._names))


def top_name(module: str) -> str:
    return module.partition(".")[0]


def _is_module(value: object) -> TypeGuard[ModuleType]:
    return issubclass(type(value), ModuleType)  # `isinstance` would wake a lazy object


def _collect_names(code: CodeType, at_top: set[str], inner: set[str]) -> None:
    """Sort names into those of a module's top level and class bodies, and those of its functions."""
    at_top.update(code.co_names)
    for part in code.co_consts:
        if isinstance(part, CodeType):
            _collect_names(part, inner if part.co_flags & inspect.CO_OPTIMIZED else at_top, inner)
