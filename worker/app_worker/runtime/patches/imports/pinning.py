"""Import the app's own modules as its earlier workers did, whatever has happened on disk since.

A module is the app's own unless it is in the standard library or an installed package. Each is added to the
pin file, with the rest of its package, and later workers load it from there.

This patches the standard finder and loader, rather than adding its own. Editable installs and import hooks
build on those two classes, so they keep working, and what they find is pinned like all else.
"""

import contextlib
import linecache
import marshal
import os
import pkgutil
import sys
import time
from collections.abc import Iterator
from importlib import util
from importlib.machinery import ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from app_protos.formats import pins
from app_protos.formats.pins import PinKind
from app_worker.runtime.patches.imports.own_files import is_own
from app_worker.runtime.patches.imports.pin_index import (
    VARIABLE,
    entry_to_run,
    index,
    is_newer,
    names_in,
    note_start,
    save_listing,
    save_package,
)

_CLOCK_TICK = 0.01  # a file's time of change may be this much too early

_find_on_disk = FileFinder.find_spec
_load_from_disk = SourceFileLoader.get_code
_list_on_disk: Any = pkgutil.iter_importer_modules.dispatch(FileFinder)  # type: ignore[attr-defined]


def use(fd: int) -> None:
    """Import the app's modules through the pin file `fd` from now on, in place of any earlier one."""
    if index.fd >= 0:
        os.close(index.fd)
    else:
        FileFinder.find_spec = _find_spec  # type: ignore[assignment, method-assign]
        SourceFileLoader.get_code = _get_code  # type: ignore[assignment, method-assign]
        sys.path_hooks.append(_finder_for_deleted_folder)
        pkgutil.iter_importer_modules.register(FileFinder, _list_modules)  # type: ignore[attr-defined]
        _show_pinned_source()
    index.fd, index.entries, index.position = fd, {}, 0
    for folder in list(filter(is_own, sys.path_importer_cache)):
        del sys.path_importer_cache[folder]


def use_parents_file() -> None:
    """In a child that `multiprocessing` spawned, use the same pin file as the parent."""
    with contextlib.suppress(KeyError, OSError):
        path, _, began = os.environ[VARIABLE].partition(" ")
        if os.readlink(path).startswith("/memfd:supervisor-code"):
            use(os.open(path, os.O_RDWR | os.O_APPEND))
            index.began = float(began)


@contextlib.contextmanager
def starting(pinned: bool) -> Iterator[None]:
    """Wrap an app's import. If `pinned`, files that have appeared since the deploy are hidden from it."""
    index.hiding = pinned
    note_start()
    if not pinned:
        time.sleep(_CLOCK_TICK)  # so that whatever the app writes is seen to be later
    try:
        yield
    finally:
        index.hiding = False


def is_being_imported(name: str) -> bool:
    """Whether an import statement is loading this module, and not a reload or a caller of its loader."""
    module = sys.modules.get(name)
    return type(module) is ModuleType and getattr(module.__spec__, "_initializing", False)


def resume() -> None:
    """Call this when a worker that has waited, within `starting`, goes on. A spare may have waited long."""
    if index.hiding:
        note_start()


# Finding.


def _find_spec(finder: FileFinder, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
    """Find a pinned module though it has left the disk, and hide one that has come since the deploy."""
    spec = _find_on_disk(finder, fullname, target)
    if target is not None or not is_own(finder.path):  # importlib.reload gives a target
        return spec
    save_listing(folder := os.path.normpath(finder.path))
    stem = os.path.join(finder.path, name := fullname.rpartition(".")[2])
    loader = dict(finder._loaders).get(".py")  # type: ignore[attr-defined]
    for path in (f"{stem}/__init__.py", f"{stem}.py"):
        if loader and entry_to_run(path) and not (spec and isinstance(spec.loader, ExtensionFileLoader)):
            return util.spec_from_file_location(fullname, path, loader=loader(fullname, path))
    if spec is None and index.hiding and index.get(os.path.join(folder, name)):  # a deleted namespace package
        spec = ModuleSpec(fullname, None)
        spec.submodule_search_locations = [stem]
    elif spec and index.hiding and name not in _modules_in(folder):
        path = spec.origin or stem
        return spec if index.get(path) or is_newer(path) else None  # unless the app makes it
    return spec


def _finder_for_deleted_folder(folder: str) -> FileFinder:
    if not index.get(os.path.abspath(folder)):
        raise ImportError("it was never one of the app's folders")
    return FileFinder(folder, (SourceFileLoader, [".py"]))


def _list_modules(finder: FileFinder, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Serve `pkgutil.iter_modules`, which apps use to find plugins, and Django to find commands."""
    if not (index.hiding and is_own(finder.path)):
        save_listing(os.path.normpath(finder.path))
        yield from _list_on_disk(finder, prefix)
        return
    names = _modules_in(os.path.normpath(finder.path)).union(name for name, _ in _list_on_disk(finder))
    for name in sorted(names - {"", "__init__"}):
        if (spec := finder.find_spec(name)) and spec.loader:
            yield prefix + name, spec.submodule_search_locations is not None


def _modules_in(folder: str) -> set[str]:
    return {file.partition(".")[0] for file in names_in(folder)}


# Loading.


def _get_code(loader: SourceFileLoader, name: str) -> Any:
    """Load a module from the pin file if it is there. Otherwise load it from disk, and pin it."""
    kind, path = type(loader), str(loader.path)
    if not is_own(path) or kind.get_data is not SourceFileLoader.get_data:  # it has a source of its own
        return _load_from_disk(loader, name)
    imported = is_being_imported(name)
    entry = entry_to_run(path) if imported or path not in index.loaded else None
    source, code = _from_pins(loader, entry) if entry else _from_disk(loader, name)
    if imported and not entry and is_newer(path):
        index.add(PinKind.ON_DISK, path)
    elif imported and not (entry and entry.kind == PinKind.IMPORTED):
        # A hook's loader must compile for itself in each worker.
        bytecode = util.MAGIC_NUMBER + marshal.dumps(code) if kind is SourceFileLoader else b""
        index.add(PinKind.IMPORTED, path, source, bytecode)
        entry = entry or (None if path in index.loaded else index.get(path))
        if "." in name or path.endswith("/__init__.py"):
            save_package(os.path.dirname(path))
    index.loaded[path] = entry
    linecache.cache.pop(path, None)
    return code


def _from_pins(loader: SourceFileLoader, entry: pins.Pin) -> tuple[bytes, Any]:
    source, bytecode, magic = entry.source(index.fd), entry.bytecode(index.fd), util.MAGIC_NUMBER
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


def _show_pinned_source() -> None:
    """Make tracebacks and `inspect` show the source that ran, by patching linecache, which reads the disk."""
    read_from_disk = linecache.updatecache

    def updatecache(filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
        if not (entry := index.loaded.get(filename)) or entry.kind == PinKind.ON_DISK:
            return read_from_disk(filename, module_globals)
        lines = [f"{line}\n" for line in util.decode_source(entry.source(index.fd)).split("\n")]
        linecache.cache[filename] = (entry.source_size, None, lines, filename)  # no mtime: never expires
        return lines

    linecache.updatecache = updatecache
