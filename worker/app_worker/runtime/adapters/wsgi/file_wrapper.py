"""`wsgi.file_wrapper`: a reply that is a file, which the loop can send with no help from the app's thread."""

import io
import os
import stat
from typing import Any, Self


class FileWrapper:
    """Iterates over a file's blocks. It can seek, which is how Werkzeug finds the start of a range."""

    def __init__(self, filelike: Any, blksize: int = 8192) -> None:
        self.filelike = filelike
        self.blksize = blksize
        for name in ("close", "seekable", "seek", "tell"):
            if hasattr(filelike, name):
                setattr(self, name, getattr(filelike, name))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if block := self.filelike.read(self.blksize):
            return block
        raise StopIteration

    def plain_range(self) -> range:
        """The offsets of the bytes that are left, if they are exactly those of a file on disk. Else empty.

        A `gzip` file has a descriptor too, but not of the bytes that it gives.
        """
        file = self.filelike
        if type(file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file) is not io.FileIO:
            return range(0)
        file.flush()
        status = os.fstat(file.fileno())
        return range(file.tell(), status.st_size) if stat.S_ISREG(status.st_mode) else range(0)
