"""The file that holds an app's own modules as its workers found them.

It lives in memory, and all workers of one deploy share it. Each appends what it is the first to see, so
nothing is lost if it is killed. Of two entries for a path, the first counts, unless that is only SAVED.
"""

import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

# An entry's kind, and the sizes of its path, source and bytecode. They come both before and after the entry,
# so that a reader can detect an incomplete write.
_HEAD = struct.Struct("IIII")


class PinKind(IntEnum):
    FOLDER = 0  # its source is the names in it
    SAVED = 1  # a module that no worker has imported yet, though one has imported its package
    IMPORTED = 2
    ON_DISK = 3  # a module that was written while the app ran, so every worker reads it from disk


class Pin(NamedTuple):
    kind: PinKind
    path: str
    start: int  # the offset of the source; the bytecode follows that
    source_size: int
    bytecode_size: int

    @property
    def end(self) -> int:
        return self.start + self.source_size + self.bytecode_size + _HEAD.size

    def source(self, fd: int) -> bytes:
        return os.pread(fd, self.source_size, self.start)

    def bytecode(self, fd: int) -> bytes:
        return os.pread(fd, self.bytecode_size, self.start + self.source_size)


def append(fd: int, kind: PinKind, path: str, source: bytes, bytecode: bytes = b"") -> None:
    """`fd` must have O_APPEND, so that the writes of several workers don't mix."""
    parts = [os.fsencode(path), source, bytecode]
    head = _HEAD.pack(kind, *map(len, parts))
    os.writev(fd, [head, *parts, head])


def read(fd: int, position: int) -> Iterator[Pin]:
    """Yield the complete entries from `position` on."""
    while len(head := os.pread(fd, _HEAD.size, position)) == _HEAD.size:
        kind, path_size, source_size, bytecode_size = _HEAD.unpack(head)
        start = position + _HEAD.size + path_size
        if not path_size or os.pread(fd, _HEAD.size, start + source_size + bytecode_size) != head:
            return
        path = os.fsdecode(os.pread(fd, path_size, start - path_size))
        yield (entry := Pin(PinKind(kind), path, start, source_size, bytecode_size))
        position = entry.end
