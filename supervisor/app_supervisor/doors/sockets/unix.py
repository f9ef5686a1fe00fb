"""Socket files. One that nothing listens on is replaced, and any other file is left alone."""

import contextlib
import errno
import os
import secrets
import socket
import stat
from collections.abc import Iterator

_LONGEST_PATH = 107  # bytes, in a sockaddr_un
_MODE = 0o666  # as under gunicorn and uvicorn: the folder's mode decides who may connect


def bind(sock: socket.socket, path: str) -> int:
    """Bind `sock` to `path`, and return the file's inode. Raises OSError."""
    _remove_if_stale(path)
    if _fits(path):
        sock.bind(path)
    else:
        # The socket keeps the name that it was bound by, and fronts tell sockets apart by that name.
        with _short_name(os.path.dirname(path)) as folder:
            sock.bind(draft := f"{folder}/.{secrets.token_hex(8)}")
            try:
                os.link(draft, path)
            finally:
                os.unlink(draft)
    os.chmod(path, _MODE)
    return inode(path)


def inode(path: str) -> int:
    """Return the file's inode, or 0 if there is no such file."""
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0


def _remove_if_stale(path: str) -> None:
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, "a file that is not a socket is there")
    with socket.socket(socket.AF_UNIX) as probe, _short_name(path) as name:
        probe.setblocking(False)
        outcome = probe.connect_ex(name)
    if outcome == errno.EACCES:  # so there is no telling whether it is live
        raise OSError(outcome, os.strerror(outcome))
    if outcome != errno.ECONNREFUSED:
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    os.unlink(path)


def _fits(path: str, spare: int = 0) -> bool:
    return len(os.fsencode(path)) + spare <= _LONGEST_PATH


@contextlib.contextmanager
def _short_name(path: str) -> Iterator[str]:
    """Give a name for `path` that fits a socket address, with room for a short name below it."""
    if _fits(path, spare=20):
        yield path
        return
    fd = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
