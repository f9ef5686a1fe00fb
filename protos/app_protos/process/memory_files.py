"""Files that live in memory, and have no path."""

import ctypes
import os

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """Create an in-memory file.

    This calls libc, since some builds, such as conda's, lack `os.memfd_create`.
    """
    fd: int = _libc.memfd_create(f"supervisor-{name}".encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
