"""One deploy of an app: its own modules as they were loaded, and the folder that they came from."""

import contextlib
import fcntl
import os
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from app_protos.formats import pins
from app_protos.process.memory_files import memory_file


class Location(NamedTuple):
    """A `directory` as it is written, and where it led at one deploy."""

    given: str
    resolved: str
    above: tuple[tuple[str, str], ...] = ()  # the same for each folder above it, innermost first

    @classmethod
    def of(cls, directory: str) -> Self:
        above = tuple((str(folder), os.path.realpath(folder)) for folder in Path(directory).parents)
        return cls(directory, os.path.realpath(directory), above)

    def resolve(self, path: str) -> str:
        """Return where a path in the release led, even once a link such as `current` has been swapped.

        Only the links that it shares with the directory are followed, so a virtualenv's python stays in it.
        """
        for given, resolved in ((self.given, self.resolved), *self.above):
            if path == given or path.startswith(f"{given}/"):
                return resolved + path.removeprefix(given)
        return path


class Code:
    """An app's pinned modules, which grow as workers import more. It can be pickled, and needs no closing.

    While a process uses it, its contents are in a file that the process shares. Otherwise they are
    plain bytes, so that an idle app holds no descriptor.
    """

    imports_own_frameworks = False  # it has frameworks, but had nobody to share them with

    def __init__(
        self, directory: str, preloaded: "Code | None" = None, location: Location | None = None
    ) -> None:
        """`directory` is as the settings give it. `preloaded` has the modules that a template imported.

        `location` is the release to use, in place of the one that `directory` leads to now.
        """
        self.loaded_at = time.time()
        self.location = location or Location.of(directory)
        self.directory = os.path.realpath(self.location.resolve(directory))
        self.shared: tuple[str, ...] = ()  # the libraries that the app's workers take from their template
        self.routes = b""  # a Manifest with only the web app's routes, once a worker has listed them
        self._given_directory = directory
        self._contents = preloaded._copy_contents() if preloaded else b""
        self._fd = -1
        self._users = 0
        self._lock = threading.Lock()  # `differs_from_disk` runs on threads
        self._checksums: dict[str, tuple[int, int]] = {}  # each module's size and CRC
        self._indexed = 0  # how much of the file `_checksums` covers
        self._unchanged: dict[str, object] = {}  # each file's status when it was last found the same

    def files(self) -> list[str]:
        with self._lock:
            self._index()
            return list(self._checksums)

    def differs_from_disk(self) -> bool:
        """Whether the code on disk has changed. This blocks, but reads only files touched since last time."""
        moved = os.path.realpath(self._given_directory) != self.directory
        return moved or not all(map(self._is_unchanged, self.files()))

    def _is_unchanged(self, path: str) -> bool:
        try:
            status = os.stat(path)
            stamp = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
            size, checksum = self._checksums[path]
            if status.st_size != size:
                return False
            if size and self._unchanged.get(path) != stamp:
                with open(path, "rb") as file:
                    if zlib.crc32(file.read(size)) != checksum:
                        return False
                self._unchanged[path] = stamp
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Yield the descriptor to give a process. Leave the block only once that process is dead."""
        with self._lock:
            if not self._users:
                self._fd, self._contents = _file_of(self._contents), b""
            self._users += 1
        try:
            yield self._fd
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._index()
                    self._contents = os.pread(self._fd, self._indexed, 0)
                    os.close(self._fd)
                    self._fd = -1

    def _index(self) -> None:
        for entry in pins.read(self._fd, self._indexed) if self._fd >= 0 else ():
            if entry.kind == pins.PinKind.IMPORTED and entry.path not in self._checksums:
                self._checksums[entry.path] = entry.source_size, zlib.crc32(entry.source(self._fd))
            self._indexed = entry.end

    def _copy_contents(self) -> bytes:
        with self._lock:
            self._index()
            return os.pread(self._fd, self._indexed, 0) if self._users else self._contents

    def __getstate__(self) -> dict[str, Any]:
        closed = {"_contents": self._copy_contents(), "_fd": -1, "_users": 0, "_lock": None}
        return vars(self) | closed | {"_checksums": dict(self._checksums), "_unchanged": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _file_of(contents: bytes) -> int:
    fd = memory_file("code")
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        os.write(fd, contents)
    except OSError:
        os.close(fd)
        raise
    return fd
