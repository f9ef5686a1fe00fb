"""The file that holds an app's own modules as its workers loaded them.

It lives in memory, and all workers of one deploy share it. Each appends the modules that it is the
first to import, so nothing is lost if it is killed. Of two entries for a path, the first counts.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

# The sizes of an entry's path, source and bytecode. They come both before and after the entry, so that a
# reader can detect an incomplete write.
_SIZES = struct.Struct("III")


class Entry(NamedTuple):
    """A module, or a folder. A folder's path ends in a slash, and its source is the names in it."""

    path: str
    start: int  # the offset of the source; the bytecode follows that
    source_size: int
    bytecode_size: int

    @property
    def end(self) -> int:
        return self.start + self.source_size + self.bytecode_size + _SIZES.size

    def source(self, fd: int) -> bytes:
        return os.pread(fd, self.source_size, self.start)

    def bytecode(self, fd: int) -> bytes:
        return os.pread(fd, self.bytecode_size, self.start + self.source_size)


def append(fd: int, path: str, source: bytes, bytecode: bytes = b"") -> None:
    """`fd` must have O_APPEND, so that the writes of several workers don't mix."""
    parts = [os.fsencode(path), source, bytecode]
    sizes = _SIZES.pack(*map(len, parts))
    os.writev(fd, [sizes, *parts, sizes])


def read(fd: int, position: int) -> Iterator[Entry]:
    """Yield the complete entries from `position` on."""
    while len(sizes := os.pread(fd, _SIZES.size, position)) == _SIZES.size:
        path_size, source_size, bytecode_size = _SIZES.unpack(sizes)
        start = position + _SIZES.size + path_size
        if not path_size or os.pread(fd, _SIZES.size, start + source_size + bytecode_size) != sizes:
            return
        path = os.fsdecode(os.pread(fd, path_size, start - path_size))
        yield (entry := Entry(path, start, source_size, bytecode_size))
        position = entry.end
