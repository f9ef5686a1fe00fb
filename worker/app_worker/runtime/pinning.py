"""Import the app's own modules as its earlier workers did, whatever has happened on disk since.

A module is the app's own unless it is in the standard library or an installed package. Each one that
loads well is added to the file that `app_protos.pins` describes, and from then on is loaded from there.
"""

import contextlib
import linecache
import marshal
import os
import pkgutil
import re
import sys
import time
from collections.abc import Iterator
from importlib import machinery, util
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from app_protos import pins

_VARIABLE = "SUPERVISOR_CODE"  # tells the app's `multiprocessing` children where the file is
RUNTIME = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # holds app_worker
STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class _Pins:
    """This process's index of the file of pinned modules."""

    fd = -1
    # True while a replacement worker starts. Files that have appeared since the deploy are then hidden.
    hiding = False

    def __init__(self) -> None:
        self.entries: dict[str, pins.Entry] = {}
        self.position = 0

    def get(self, path: str) -> pins.Entry | None:
        if path not in self.entries and self.fd >= 0:  # another worker may have added it
            with contextlib.suppress(OSError):
                for entry in pins.read(self.fd, self.position):
                    self.entries.setdefault(entry.path, entry)
                    self.position = entry.end
        return self.entries.get(path)

    def add(self, path: str, source: bytes, bytecode: bytes = b"") -> None:
        if not self.get(path):
            with contextlib.suppress(OSError):  # a child may have closed every descriptor
                pins.append(self.fd, path, source, bytecode)


_pins = _Pins()


def use(fd: int) -> None:
    """Import the app's modules through the pin file `fd` from now on, in place of any earlier one."""
    if _pins.fd >= 0:
        os.close(_pins.fd)
    else:
        sys.path_hooks.insert(0, _path_hook)
        pkgutil.iter_importer_modules.register(_Finder, _Finder.list_modules)  # type: ignore[attr-defined]
        _show_pinned_source()
    _pins.fd, _pins.entries, _pins.position = fd, {}, 0
    os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{fd}"
    for folder, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, _Finder) or is_own(folder):
            del sys.path_importer_cache[folder]


def use_parents_file() -> None:
    """In a child that `multiprocessing` spawned, use the same pin file as the parent."""
    with contextlib.suppress(KeyError, OSError):
        if os.readlink(os.environ[_VARIABLE]).startswith("/memfd:supervisor-code"):
            use(os.open(os.environ[_VARIABLE], os.O_RDWR | os.O_APPEND))


@contextlib.contextmanager
def starting(pinned: bool) -> Iterator[None]:
    """Wrap an app's import. If `pinned`, files that have appeared since the deploy are hidden from it."""
    _pins.hiding = pinned
    try:
        yield
    finally:
        _pins.hiding = False


def is_own(path: str) -> bool:
    return not (_INSTALLED.search(path) or f"{path}/".startswith((f"{STANDARD_LIBRARY}/", f"{RUNTIME}/")))


def is_pinned(path: str) -> bool:
    return _pins.get(path) is not None


def names_in(folder: str) -> list[str]:
    """List one of the app's folders. While a replacement starts, list it as it was at the deploy."""
    if _pins.hiding and (entry := _pins.get(f"{folder}/")):
        return os.fsdecode(entry.source(_pins.fd)).split("\0")
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _path_hook(folder: str) -> "_Finder":
    folder = os.path.abspath(folder)
    if not is_own(folder) or not (is_pinned(f"{folder}/") or os.path.isdir(folder)):
        raise ImportError("it is not one of the app's folders")
    names = [name for name in names_in(folder) if "." not in name or name.endswith((".py", ".pyc", ".so"))]
    _pins.add(f"{folder}/", os.fsencode("\0".join(names)))
    return _Finder(folder, *_LOADERS)


class _Finder(FileFinder):
    _known: set[str] | None = None  # the modules that were here at the deploy

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if target is not None:  # importlib.reload asks for what is on disk
            return super().find_spec(fullname, target)
        name = fullname.rpartition(".")[2]
        stem = os.path.join(self.path, name)
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if is_pinned(path):
                return util.spec_from_file_location(fullname, path, loader=_Loader(fullname, path))
        if _pins.hiding:
            self._known = self._known or {file.partition(".")[0] for file in names_in(self.path)}
            if name not in self._known:
                return None
        spec = super().find_spec(fullname)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(fullname, spec.origin)
        elif spec is None and is_pinned(f"{stem}/"):  # a namespace package that has been deleted
            spec = ModuleSpec(fullname, None)
            spec.submodule_search_locations = [stem]
        return spec

    def list_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Serve `pkgutil.iter_modules`, which apps use to find plugins, and Django to find commands."""
        for name in sorted({file.partition(".")[0] for file in names_in(self.path)} - {"", "__init__"}):
            if (spec := self.find_spec(name)) and spec.loader:
                yield prefix + name, spec.submodule_search_locations is not None


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        source, code = self._read()
        exec(code, vars(module))
        if source is not None:
            _pins.add(self.path, source, util.MAGIC_NUMBER + marshal.dumps(code))

    def get_code(self, fullname: str) -> CodeType:
        return self._read()[1]

    def _read(self) -> tuple[bytes | None, CodeType]:
        """The module's code, with its source if it is not pinned yet."""
        code: Any
        if entry := _pins.get(self.path):
            bytecode, magic = entry.bytecode(_pins.fd), util.MAGIC_NUMBER
            if bytecode.startswith(magic):
                return None, marshal.loads(memoryview(bytecode)[len(magic) :])
            return None, self.source_to_code(entry.source(_pins.fd), self.path)
        while True:  # read again if the file changed while its bytecode was being loaded
            source, code = self.get_data(self.path), super().get_code(self.name)
            if source == self.get_data(self.path):
                return source, code

    def get_data(self, path: str) -> bytes:
        entry = _pins.get(path) if path == self.path else None
        return entry.source(_pins.fd) if entry else super().get_data(path)

    def set_data(self, *args: Any, **kwargs: Any) -> None:
        """Cache bytecode on disk, unless the source has only just changed.

        Python takes cached bytecode as current if the source's size and its time, in whole seconds, match. A
        second edit within the same second would go unseen.
        """
        if time.time() - self.path_stats(self.path)["mtime"] > 2:
            super().set_data(*args, **kwargs)


def _show_pinned_source() -> None:
    """Make tracebacks and `inspect` show pinned source, by patching linecache, which reads the disk."""
    read_from_disk = linecache.updatecache

    def updatecache(filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
        if not (entry := _pins.get(filename)) or not entry.bytecode_size:
            return read_from_disk(filename, module_globals)
        lines = [f"{line}\n" for line in util.decode_source(entry.source(_pins.fd)).split("\n")]
        linecache.cache[filename] = (entry.source_size, None, lines, filename)  # no mtime: never expires
        return lines

    linecache.updatecache = updatecache
