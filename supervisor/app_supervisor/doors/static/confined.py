"""Open a file only if it is within a folder, wherever symlinks lead. All of this blocks."""

import errno
import os
import pwd
import stat
from typing import NamedTuple, Self

_LOOK_UP = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # so that a FIFO can't hold the thread


class User(NamedTuple):
    """An app's `user`. The front is then root, and must not read for the app what the app could not."""

    uid: int
    groups: frozenset[int]

    @classmethod
    def named(cls, name: str) -> Self:
        entry = pwd.getpwnam(name)
        return cls(entry.pw_uid, frozenset(os.getgrouplist(name, entry.pw_gid)))

    def may(self, access: int, found: os.stat_result) -> bool:
        shift = 6 if found.st_uid == self.uid else 3 if found.st_gid in self.groups else 0
        return not self.uid or bool(found.st_mode >> shift & access)


def is_servable(name: str) -> bool:
    """Whether a relative path is free of dotfiles, `..` among them, and of empty parts."""
    return "\0" not in name and "/." not in (path := f"/{name}/") and "//" not in path


def open_within(folder: str, name: str, user: User | None) -> tuple[int, os.stat_result]:
    """Open a regular file, and return its descriptor and status. Raises OSError."""
    top, real = os.path.realpath(folder), os.path.realpath(f"{folder}/{name}")
    if not is_servable(os.path.relpath(real, top)):
        raise _refusal()
    # `real` had no symlinks a moment ago. Follow none now, in case a part of it has been swapped for one.
    *parents, last = real.split("/")[1:]
    fd = os.open("/", _LOOK_UP)
    try:
        for part, flags in [*((parent, _LOOK_UP) for parent in parents), (last, _READ)]:
            if user and not user.may(os.X_OK, os.fstat(fd)):
                raise _refusal()
            parent, fd = fd, os.open(part, flags, dir_fd=fd)
            os.close(parent)
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or (user and not user.may(os.R_OK, found)):
            raise _refusal()
    except OSError:
        os.close(fd)
        raise
    return fd, found


def _refusal() -> OSError:
    return OSError(errno.EACCES, os.strerror(errno.EACCES))
