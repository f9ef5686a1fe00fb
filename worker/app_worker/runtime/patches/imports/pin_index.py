"""This process's view of the pin file, which holds a deploy's code: which version of a module should run.

`formats/pins.py` describes the file. All of a deploy's workers append to it, and read what the others add.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from app_protos.formats import pins
from app_protos.formats.pins import PinKind
from app_worker.runtime.patches.imports.own_files import STANDARD_LIBRARY, is_own

VARIABLE = "SUPERVISOR_CODE"  # tells the app's `multiprocessing` children where the file is


class _PinIndex:
    fd = -1
    # True while a replacement worker starts. Files that have appeared since the deploy are then hidden.
    hiding = False
    began = 0.0  # when this worker began to run the app's code

    def __init__(self) -> None:
        self.entries: dict[str, pins.Pin] = {}
        self.position = 0
        self.loaded: dict[str, pins.Pin | None] = {}  # what ran here last; None is the disk
        self.saved: set[str] = set()  # the package folders that have been saved whole

    def get(self, path: str) -> pins.Pin | None:
        if self._accepts(path, PinKind.IMPORTED) and self.fd >= 0:  # another worker may have added it
            with contextlib.suppress(OSError):
                for entry in pins.read(self.fd, self.position):
                    if self._accepts(entry.path, entry.kind):
                        self.entries[entry.path] = entry
                    self.position = entry.end
        return self.entries.get(path)

    def add(self, kind: PinKind, path: str, source: bytes = b"", bytecode: bytes = b"") -> None:
        if not self.get(path) or self._accepts(path, kind):
            with contextlib.suppress(OSError):  # a child may have closed every descriptor
                pins.append(self.fd, kind, path, source, bytecode)

    def _accepts(self, path: str, kind: PinKind) -> bool:
        """A path's first entry stands, except that a module which was only saved may later be imported."""
        known = self.entries.get(path)
        return known is None or (known.kind == PinKind.SAVED and kind != PinKind.SAVED)


index = _PinIndex()


def note_start() -> None:
    """Note that the app's code runs from now, and tell its future children where the pin file is."""
    index.began = time.time()
    if index.fd >= 0:
        os.environ[VARIABLE] = f"/proc/{os.getpid()}/fd/{index.fd} {index.began}"


def is_pinned(path: str) -> bool:
    return (entry := index.get(path)) is not None and entry.kind != PinKind.ON_DISK


def names_in(folder: str) -> list[str]:
    """List one of the app's folders. While a replacement starts, list it as it was at the deploy."""
    if index.hiding and (names := saved_listing(folder)):
        return names
    try:
        return os.listdir(folder)
    except OSError:
        return []


def is_newer(path: str) -> bool:
    """Whether a file has been written or deleted while this worker ran, perhaps by the app itself."""
    for candidate in (path, os.path.dirname(path)):
        with contextlib.suppress(OSError):
            return os.stat(candidate).st_ctime > index.began
    return False


def entry_to_run(path: str) -> pins.Pin | None:
    """What an import of `path` should run now, or None if that is the file on disk."""
    if not (entry := index.get(path)) or entry.kind == PinKind.ON_DISK:
        return None
    if path in index.loaded:  # an app imports a module again to see what has changed
        return entry if index.hiding and not is_newer(path) else None
    return entry if entry.kind == PinKind.IMPORTED or index.hiding or not is_newer(path) else None


def saved_listing(folder: str) -> list[str]:
    entry = index.get(os.path.normpath(folder))
    return os.fsdecode(entry.source(index.fd)).split("\0") if entry else []


def save_listing(folder: str) -> None:
    if is_own(folder) and not index.get(folder):
        names = [
            name for name in names_in(folder) if "." not in name or name.endswith((".py", ".pyc", ".so"))
        ]
        index.add(PinKind.FOLDER, folder, os.fsencode("\0".join(names)))


def save_package(folder: str) -> None:
    """Save the modules that the app may import later, so that no worker runs a package half old, half new."""
    if (real := os.path.realpath(folder)) in index.saved:
        return
    index.saved.add(real)
    save_listing(os.path.normpath(folder))
    for name in saved_listing(folder):
        path = os.path.join(folder, name)
        if name.endswith(".py") and not index.get(path) and not is_newer(path):
            with contextlib.suppress(OSError):
                index.add(PinKind.SAVED, path, Path(path).read_bytes())
        elif name.isidentifier() and os.path.isfile(f"{path}/__init__.py"):
            save_package(path)


def own_modules() -> Iterator[tuple[str, str]]:
    """The folder and name of each top-level module that comes before the libraries on `sys.path`."""
    for folder in map(os.path.abspath, sys.path):
        if folder == STANDARD_LIBRARY:
            return
        for file in names_in(folder) if is_own(folder) else ():
            name, _, suffix = file.partition(".")
            package = os.path.join(folder, file, "__init__.py")
            if suffix == "py" or (not suffix and (is_pinned(package) or os.path.exists(package))):
                yield folder, name
