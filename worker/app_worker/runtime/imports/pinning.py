"""Import the app's own modules as its earlier workers did, whatever has happened on disk since.

A module is the app's own unless it is in the standard library or an installed package. Each is added to the
file that `formats/pins.py` describes, with the rest of its package, and later workers load it from there.

This patches the standard finder and loader, rather than adding its own. Editable installs and import hooks
build on those two classes, so they keep working, and what they find is pinned like all else.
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
from importlib import util
from importlib.machinery import ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from app_protos.formats import pins
from app_protos.formats.pins import PinKind

_VARIABLE = "SUPERVISOR_CODE"  # tells the app's `multiprocessing` children where the file is
RUNTIME = __file__.rpartition("/app_worker/")[0]  # holds app_worker
STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")
_CLOCK_TICK = 0.01  # a file's time of change may be this much too early

_find_on_disk = FileFinder.find_spec
_load_from_disk = SourceFileLoader.get_code
_list_on_disk: Any = pkgutil.iter_importer_modules.dispatch(FileFinder)  # type: ignore[attr-defined]


class _Pins:
    """This process's index of the file of pinned modules."""

    fd = -1
    # True while a replacement worker starts. Files that have appeared since the deploy are then hidden.
    hiding = False
    began = 0.0  # when this worker began to run the app's code

    def __init__(self) -> None:
        self.entries: dict[str, pins.Entry] = {}
        self.position = 0
        self.loaded: dict[str, pins.Entry | None] = {}  # what ran here last; None is the disk
        self.saved: set[str] = set()  # folders

    def get(self, path: str) -> pins.Entry | None:
        if self._is_open(path) and self.fd >= 0:  # another worker may have added it
            with contextlib.suppress(OSError):
                for entry in pins.read(self.fd, self.position):
                    if self._is_open(entry.path, to=entry.kind):
                        self.entries[entry.path] = entry
                    self.position = entry.end
        return self.entries.get(path)

    def add(self, kind: PinKind, path: str, source: bytes = b"", bytecode: bytes = b"") -> None:
        if not self.get(path) or self._is_open(path, to=kind):
            with contextlib.suppress(OSError):  # a child may have closed every descriptor
                pins.append(self.fd, kind, path, source, bytecode)

    def _is_open(self, path: str, to: PinKind = PinKind.IMPORTED) -> bool:
        """Whether a new entry of the kind `to` would count."""
        return path not in self.entries or self.entries[path].kind == PinKind.SAVED != to


_pins = _Pins()


def use(fd: int) -> None:
    """Import the app's modules through the pin file `fd` from now on, in place of any earlier one."""
    if _pins.fd >= 0:
        os.close(_pins.fd)
    else:
        FileFinder.find_spec = _find_spec  # type: ignore[assignment, method-assign]
        SourceFileLoader.get_code = _get_code  # type: ignore[assignment, method-assign]
        sys.path_hooks.append(_finder_for_deleted_folder)
        pkgutil.iter_importer_modules.register(FileFinder, _list_modules)  # type: ignore[attr-defined]
        _show_pinned_source()
    _pins.fd, _pins.entries, _pins.position = fd, {}, 0
    for folder in list(filter(is_own, sys.path_importer_cache)):
        del sys.path_importer_cache[folder]


def use_parents_file() -> None:
    """In a child that `multiprocessing` spawned, use the same pin file as the parent."""
    with contextlib.suppress(KeyError, OSError):
        path, _, began = os.environ[_VARIABLE].partition(" ")
        if os.readlink(path).startswith("/memfd:supervisor-code"):
            use(os.open(path, os.O_RDWR | os.O_APPEND))
            _pins.began = float(began)


@contextlib.contextmanager
def starting(pinned: bool) -> Iterator[None]:
    """Wrap an app's import. If `pinned`, files that have appeared since the deploy are hidden from it."""
    _pins.hiding = pinned
    _note_start()
    if not pinned:
        time.sleep(_CLOCK_TICK)  # so that whatever the app writes is seen to be later
    try:
        yield
    finally:
        _pins.hiding = False


def resume() -> None:
    """Call this when a worker that has waited, within `starting`, goes on. A spare may have waited long."""
    if _pins.hiding:
        _note_start()


def _note_start() -> None:
    _pins.began = time.time()
    if _pins.fd >= 0:
        os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{_pins.fd} {_pins.began}"


def is_own(path: str) -> bool:
    return not (_INSTALLED.search(path) or f"{path}/".startswith((f"{STANDARD_LIBRARY}/", f"{RUNTIME}/")))


def is_pinned(path: str) -> bool:
    return (entry := _pins.get(path)) is not None and entry.kind != PinKind.ON_DISK


def is_being_imported(name: str) -> bool:
    """Whether an import statement is loading this module, and not a reload or a caller of its loader."""
    module = sys.modules.get(name)
    return type(module) is ModuleType and getattr(module.__spec__, "_initializing", False)


def names_in(folder: str) -> list[str]:
    """List one of the app's folders. While a replacement starts, list it as it was at the deploy."""
    if _pins.hiding and (names := _saved_listing(folder)):
        return names
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _is_newer(path: str) -> bool:
    """Whether a file has been written or deleted while this worker ran, perhaps by the app itself."""
    for candidate in (path, os.path.dirname(path)):
        with contextlib.suppress(OSError):
            return os.stat(candidate).st_ctime > _pins.began
    return False


def _entry_to_run(path: str) -> pins.Entry | None:
    """What an import of `path` should run now, or None if that is the file on disk."""
    if not (entry := _pins.get(path)) or entry.kind == PinKind.ON_DISK:
        return None
    if path in _pins.loaded:  # an app imports a module again to see what has changed
        return entry if _pins.hiding and not _is_newer(path) else None
    return entry if entry.kind == PinKind.IMPORTED or _pins.hiding or not _is_newer(path) else None


# Finding.


def _find_spec(finder: FileFinder, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
    spec = _find_on_disk(finder, fullname, target)
    if target is not None or not is_own(finder.path):  # importlib.reload gives a target
        return spec
    _save_listing(folder := os.path.normpath(finder.path))
    stem = os.path.join(finder.path, name := fullname.rpartition(".")[2])
    loader = dict(finder._loaders).get(".py")  # type: ignore[attr-defined]
    for path in (f"{stem}/__init__.py", f"{stem}.py"):
        if loader and _entry_to_run(path) and not (spec and isinstance(spec.loader, ExtensionFileLoader)):
            return util.spec_from_file_location(fullname, path, loader=loader(fullname, path))
    if spec is None and _pins.hiding and _pins.get(os.path.join(folder, name)):  # a deleted namespace package
        spec = ModuleSpec(fullname, None)
        spec.submodule_search_locations = [stem]
    elif spec and _pins.hiding and name not in _modules_in(folder):
        path = spec.origin or stem
        return spec if _pins.get(path) or _is_newer(path) else None  # unless the app makes it
    return spec


def _finder_for_deleted_folder(folder: str) -> FileFinder:
    if not _pins.get(os.path.abspath(folder)):
        raise ImportError("it was never one of the app's folders")
    return FileFinder(folder, (SourceFileLoader, [".py"]))


def _list_modules(finder: FileFinder, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Serve `pkgutil.iter_modules`, which apps use to find plugins, and Django to find commands."""
    if not (_pins.hiding and is_own(finder.path)):
        _save_listing(os.path.normpath(finder.path))
        yield from _list_on_disk(finder, prefix)
        return
    names = _modules_in(os.path.normpath(finder.path)).union(name for name, _ in _list_on_disk(finder))
    for name in sorted(names - {"", "__init__"}):
        if (spec := finder.find_spec(name)) and spec.loader:
            yield prefix + name, spec.submodule_search_locations is not None


def _modules_in(folder: str) -> set[str]:
    return {file.partition(".")[0] for file in names_in(folder)}


def _saved_listing(folder: str) -> list[str]:
    entry = _pins.get(os.path.normpath(folder))
    return os.fsdecode(entry.source(_pins.fd)).split("\0") if entry else []


def _save_listing(folder: str) -> None:
    if is_own(folder) and not _pins.get(folder):
        names = [
            name for name in names_in(folder) if "." not in name or name.endswith((".py", ".pyc", ".so"))
        ]
        _pins.add(PinKind.FOLDER, folder, os.fsencode("\0".join(names)))


# Loading.


def _get_code(loader: SourceFileLoader, name: str) -> Any:
    kind, path = type(loader), str(loader.path)
    if not is_own(path) or kind.get_data is not SourceFileLoader.get_data:  # it has a source of its own
        return _load_from_disk(loader, name)
    imported = is_being_imported(name)
    entry = _entry_to_run(path) if imported or path not in _pins.loaded else None
    source, code = _from_pins(loader, entry) if entry else _from_disk(loader, name)
    if imported and not entry and _is_newer(path):
        _pins.add(PinKind.ON_DISK, path)
    elif imported and not (entry and entry.kind == PinKind.IMPORTED):
        # A hook's loader must compile for itself in each worker.
        bytecode = util.MAGIC_NUMBER + marshal.dumps(code) if kind is SourceFileLoader else b""
        _pins.add(PinKind.IMPORTED, path, source, bytecode)
        entry = entry or (None if path in _pins.loaded else _pins.get(path))
        if "." in name or path.endswith("/__init__.py"):
            _save_package(os.path.dirname(path))
    _pins.loaded[path] = entry
    linecache.cache.pop(path, None)
    return code


def _from_pins(loader: SourceFileLoader, entry: pins.Entry) -> tuple[bytes, Any]:
    source, bytecode, magic = entry.source(_pins.fd), entry.bytecode(_pins.fd), util.MAGIC_NUMBER
    if bytecode.startswith(magic) and type(loader) is SourceFileLoader:
        return source, marshal.loads(memoryview(bytecode)[len(magic) :])
    return source, loader.source_to_code(source, entry.path)


def _from_disk(loader: SourceFileLoader, name: str) -> tuple[bytes, Any]:
    while True:
        source = loader.get_data(loader.path)
        # Python takes cached bytecode as current if the source's size and its time, in whole seconds, match.
        # So don't cache a file that has only just changed: a second edit within that second would go unseen.
        if abs(time.time() - loader.path_stats(loader.path)["mtime"]) <= 2:
            return source, loader.source_to_code(source, loader.path)
        code = _load_from_disk(loader, name)
        if source == loader.get_data(loader.path):  # or it changed while its bytecode was being loaded
            return source, code


def _save_package(folder: str) -> None:
    """Save the modules that the app may import later, so that no worker runs a package half old, half new."""
    if (real := os.path.realpath(folder)) in _pins.saved:
        return
    _pins.saved.add(real)
    _save_listing(os.path.normpath(folder))
    for name in _saved_listing(folder):
        path = os.path.join(folder, name)
        if name.endswith(".py") and not _pins.get(path) and not _is_newer(path):
            with contextlib.suppress(OSError):
                _pins.add(PinKind.SAVED, path, Path(path).read_bytes())
        elif name.isidentifier() and os.path.isfile(f"{path}/__init__.py"):
            _save_package(path)


def _show_pinned_source() -> None:
    """Make tracebacks and `inspect` show the source that ran, by patching linecache, which reads the disk."""
    read_from_disk = linecache.updatecache

    def updatecache(filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
        if not (entry := _pins.loaded.get(filename)) or entry.kind == PinKind.ON_DISK:
            return read_from_disk(filename, module_globals)
        lines = [f"{line}\n" for line in util.decode_source(entry.source(_pins.fd)).split("\n")]
        linecache.cache[filename] = (entry.source_size, None, lines, filename)  # no mtime: never expires
        return lines

    linecache.updatecache = updatecache
