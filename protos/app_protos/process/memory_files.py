"""Files that live in memory, and have no path."""

import ctypes
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_SIZE_IS_FINAL = 1 | 2 | 4  # F_SEAL_SEAL, F_SEAL_SHRINK and F_SEAL_GROW
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str, flags: int = 0) -> int:
    """Create an in-memory file.

    This calls libc, since some builds, such as conda's, lack `os.memfd_create`.
    """
    fd: int = _libc.memfd_create(f"supervisor-{name}".encode(), _MFD_CLOEXEC | flags)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def fixed_memory_file(name: str, size: int) -> int:
    """Create one that nobody can resize. A process that has mapped a file crashes if another shrinks it."""
    fd = memory_file(name, _MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _SIZE_IS_FINAL)
    except OSError:
        os.close(fd)
        raise
    return fd
