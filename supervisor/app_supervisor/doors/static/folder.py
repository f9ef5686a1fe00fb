"""One static folder on disk. All of this blocks, and so runs on the folder's threads."""

import errno
import os
import stat
import threading
import time
import zlib
from dataclasses import dataclass
from functools import cached_property

from werkzeug.http import http_date

from app_protos.formats.headers import Headers
from app_supervisor.doors.static import confined
from app_supervisor.doors.static.media_types import content_type

PIECE_BYTES = 256 << 10  # a file up to this size is read whole and kept; a larger one is sent in such pieces
SUFFIXES = {"br": ".br", "zstd": ".zst", "gzip": ".gz"}  # of precompressed variants, the best first

_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 2048
_OUTDATED_SECONDS = 1  # a copy of a folder may write a variant just before its original
_NO_SUCH_FILE = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES, errno.EPERM}

Version = tuple[int, int, int, int, int]


@dataclass(frozen=True, slots=True)
class File:
    """A file, or one of its precompressed variants, as it was when it was opened."""

    name: str
    encoding: str  # "" for the file itself
    version: Version
    size: int
    modified: float
    etag: str  # without quotes
    validators: Headers
    headers: Headers  # all but its length
    body: bytes | None  # None if it is large


class Folder:
    def __init__(self, path: str, user: str | None) -> None:
        self._path = path
        self._user_name = user
        self._cache: dict[tuple[str, str], File] = {}  # oldest first
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def find(self, name: str, encodings: tuple[str, ...]) -> File | None:
        """Return the file as it is now, in the first of `encodings` that it has. Raises OSError."""
        if (plain := self._current(name, "")) is None:
            return None
        for encoding in encodings:
            variant = self._current(name, encoding)
            if variant and variant.modified > plain.modified - _OUTDATED_SECONDS:
                return variant
        return plain

    def open(self, name: str, encoding: str) -> tuple[int, File] | None:
        """Open the file, and return its descriptor too. Raises OSError."""
        try:
            fd, found = confined.open_within(self._path, name + SUFFIXES.get(encoding, ""), self._user)
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return None
            raise
        try:
            body = os.pread(fd, found.st_size, 0) if found.st_size <= PIECE_BYTES else None
        except OSError:
            os.close(fd)
            raise
        return fd, _describe(name, encoding, found, body)

    @cached_property
    def _user(self) -> confined.User | None:
        return confined.User.named(self._user_name) if self._user_name and not os.geteuid() else None

    def _current(self, name: str, encoding: str) -> File | None:
        try:
            found = os.stat(f"{self._path}/{name}{SUFFIXES.get(encoding, '')}")
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return None
            raise
        if (cached := self._cache.get((name, encoding))) and cached.version == _version(found):
            return cached
        if not stat.S_ISREG(found.st_mode) or (opened := self.open(name, encoding)) is None:
            return None
        fd, file = opened
        os.close(fd)
        if file.version == _version(found) and _is_old_enough_to_cache(found):
            self._keep(file)
        return file

    def _keep(self, file: File) -> None:
        with self._lock:
            replaced = self._cache.pop((file.name, file.encoding), None)
            self._cached_bytes += _cost(file) - (_cost(replaced) if replaced else 0)
            self._cache[file.name, file.encoding] = file
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= _cost(self._cache.pop(next(iter(self._cache))))


def _version(found: os.stat_result) -> Version:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _is_old_enough_to_cache(found: os.stat_result) -> bool:
    """Within one tick of its disk's clock, a file may change again and look the same."""
    tick = 2 if found.st_ctime.is_integer() else 0.05
    return abs(time.time() - found.st_ctime) > tick


def _cost(file: File) -> int:
    return _ENTRY_BYTES + len(file.name) + len(file.body or b"")


def _describe(name: str, encoding: str, found: os.stat_result, body: bytes | None) -> File:
    size = found.st_size if body is None else len(body)
    # A small file's tag comes from its contents, so it is the same on every replica and after every deploy.
    mark = found.st_mtime_ns if body is None else zlib.crc32(body)
    etag = f"{mark:x}-{size:x}{encoding and '-'}{encoding}"
    validators = [
        (b"etag", f'"{etag}"'.encode()),
        (b"last-modified", http_date(max(0, min(found.st_mtime, time.time()))).encode()),
        (b"vary", b"Accept-Encoding"),
    ]
    headers = [
        (b"content-type", content_type(name).encode()),
        *([(b"content-encoding", encoding.encode())] if encoding else ()),
        *validators,
        (b"accept-ranges", b"bytes"),
        (b"x-content-type-options", b"nosniff"),
    ]
    return File(name, encoding, _version(found), size, found.st_mtime, etag, validators, headers, body)
