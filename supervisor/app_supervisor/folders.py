"""The state folder, which outlives a supervisor, and the run folder, which does not.

The run folder is in the system's temporary folder, where an app that runs as another user can reach
it. It holds the worker's code, each worker's TMPDIR, and a link by which commands find the state folder.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from app_supervisor.config import ConfigError

_SOCKET = "admin.sock"


class InUseError(Exception):
    """Something else has a folder or a port that we need."""


def claim_state(folder: str) -> None:
    """Until this process exits."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chmod(folder, 0o700)
        if _lock(folder) is None:
            raise InUseError(f"another supervisor is using the state folder {folder}")
    except OSError as error:
        raise ConfigError(f"server.state_dir: can't use {folder}: {error.strerror}") from None


def admin_address(state_dir: str) -> str:
    path = os.path.join(state_dir, _SOCKET)
    # A socket's path holds 108 bytes, and gRPC reads it as a URI.
    if len(path) > 100 or not path.isascii() or set(path) & set("%?# "):
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{os.open(state_dir, os.O_RDONLY)}/{_SOCKET}"
    return f"unix:{path}"


def make_run_folder(apps_file: str, state_dir: str | None) -> Path:
    for stale in _run_folders(apps_file):
        if (fd := _lock(stale)) is not None:  # its supervisor was killed
            shutil.rmtree(stale, ignore_errors=True)
            os.close(fd)
    # Named only once it is locked, or another supervisor could take it for stale.
    folder = Path(tempfile.mkdtemp(prefix="new-"))
    _lock(folder)
    folder = folder.rename(folder.with_name(_prefix(apps_file) + folder.name.removeprefix("new-")))
    folder.chmod(0o711)
    if state_dir:
        (folder / "state").symlink_to(state_dir)
    return folder


def running_state_dirs(apps_file: str) -> list[str]:
    """Of the supervisors that serve this file, whatever it says now, and whatever --state-dir said."""
    found = []
    for folder in _run_folders(apps_file):
        if (fd := _lock(folder, fcntl.LOCK_SH)) is not None:
            os.close(fd)
        elif (folder / "state").is_symlink():
            found.append(os.readlink(folder / "state"))
    return found


def _prefix(apps_file: str) -> str:
    return f"supervisor-{hashlib.sha256(os.fsencode(os.path.realpath(apps_file))).hexdigest()[:8]}-"


def _run_folders(apps_file: str) -> list[Path]:
    found = []
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix(apps_file)}*"):
        with contextlib.suppress(OSError):
            if path.lstat().st_uid == os.geteuid():
                found.append(path)
    return found


def _lock(folder: str | Path, kind: int = fcntl.LOCK_EX) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
            return fd
        except BlockingIOError:
            os.close(fd)
    return None
