"""What a request asks of a file: an encoding, preconditions and a range. Werkzeug parses the headers.

The order in which they apply is that of RFC 9110, section 13.2.2.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from werkzeug import http

from app_protos.formats.headers import Headers
from app_supervisor.doors.static.folder import SUFFIXES, File

_CONDITIONS = frozenset(
    {b"if-match", b"if-unmodified-since", b"if-none-match", b"if-modified-since", b"range"}
)
_LONGEST_VALUE = 4096
_LONGEST_ACCEPT = 256


class FileReply(NamedTuple):
    status: int
    headers: Headers
    start: int = 0  # the part of the file that is its body
    stop: int = 0


def encodings(given: Mapping[bytes, bytes]) -> tuple[str, ...]:
    """Return the encodings that the client takes, the best first. A range is always of the file itself."""
    return () if b"range" in given else _accepted(given.get(b"accept-encoding", b"")[:_LONGEST_ACCEPT])


@functools.lru_cache(256)
def _accepted(header: bytes) -> tuple[str, ...]:
    quality = http.parse_accept_header(header.decode("latin-1")).quality
    return tuple(sorted(filter(quality, SUFFIXES), key=quality, reverse=True))


def answer(method: bytes, given: Mapping[bytes, bytes], file: File) -> FileReply:
    if not given.keys().isdisjoint(_CONDITIONS):
        if _has_changed(given, b"if-match", b"if-unmodified-since", file):
            return FileReply(412, [(b"content-length", b"0")])
        if _has_changed(given, b"if-none-match", b"if-modified-since", file) is False:
            return FileReply(304, list(file.validators))
        if method == b"GET" and (partial := _range(given, file)):
            return partial
    headers = [*file.headers, (b"content-length", b"%d" % file.size)]
    return FileReply(200, headers, 0, file.size if method == b"GET" else 0)


def _has_changed(given: Mapping[bytes, bytes], by_tag: bytes, by_date: bytes, file: File) -> bool | None:
    """Whether the file differs from the one that the client has. None if the client names none."""
    if by_tag in given:
        tags = http.parse_etags(_text(given, by_tag))
        return not (tags.contains if by_tag == b"if-match" else tags.contains_weak)(file.etag)
    since = _seconds(_text(given, by_date))
    return None if since is None else int(file.modified) > since


def _range(given: Mapping[bytes, bytes], file: File) -> FileReply | None:
    """Returns None if the whole file is to be sent, as it is for several ranges or a malformed one."""
    asked = http.parse_range_header(_text(given, b"range"))
    if not asked or asked.units != "bytes" or len(asked.ranges) > 1:
        return None
    if (
        (held := _text(given, b"if-range"))
        and held != f'"{file.etag}"'
        and _seconds(held) != int(file.modified)
    ):
        return None
    start, stop = asked.ranges[0]
    start, stop, _ = slice(start, stop).indices(file.size)
    if start >= stop:
        return FileReply(416, [(b"content-range", b"bytes */%d" % file.size), (b"content-length", b"0")])
    part = (b"content-range", b"bytes %d-%d/%d" % (start, stop - 1, file.size))
    return FileReply(206, [*file.headers, part, (b"content-length", b"%d" % (stop - start))], start, stop)


def _text(given: Mapping[bytes, bytes], name: bytes) -> str:
    return given.get(name, b"")[:_LONGEST_VALUE].decode("latin-1")


def _seconds(date: str) -> float | None:
    try:
        parsed = http.parse_date(date) if date else None
    except OverflowError:
        return None
    return parsed.timestamp() if parsed else None
