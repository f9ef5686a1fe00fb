"""The state folder, which outlives a supervisor, and the run folder, which does not.

The run folder is in the system's temporary folder, where an app that runs as another user can reach
it. It holds the worker's code, each worker's TMPDIR, and the links by which commands find the state folder.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from app_supervisor.config import ConfigError

_SOCKET = "admin.sock"
_PREFIX = "supervisor-"
# A socket's path holds 107 bytes, and multiprocessing adds 32 to TMPDIR. Other libraries add more.
_LONGEST_TMPDIR = 48


class InUseError(Exception):
    """Something else has a folder or a port that we need."""


def claim_state(folder: str) -> int:
    """Create and lock the state folder. Returns the descriptor that holds the lock."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chmod(folder, 0o700)
        if (fd := _lock(folder)) is None:
            raise InUseError(f"another supervisor is using the state folder {folder}")
    except OSError as error:
        raise ConfigError(f"server.state_dir: can't use {folder}: {error.strerror}") from None
    return fd


def admin_address(state_dir: str) -> str:
    return f"unix:{socket_path(state_dir)}"


def socket_path(state_dir: str, name: str = _SOCKET) -> str:
    path = os.path.join(state_dir, name)
    # A socket's path holds 108 bytes, and gRPC reads it as a URI.
    if len(path) > 100 or not path.isascii() or set(path) & set("%?# "):
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{os.open(state_dir, os.O_RDONLY)}/{name}"
    return path


def front_socket(pid: int, kind: str) -> str:
    """The name of a socket that only one front uses."""
    return f"front-{pid}-{kind}.sock"


def remove_sockets(state_dir: str, of_front: int | None = None) -> None:
    """Remove the sockets of the front with pid `of_front`, or all of the supervisor's sockets."""
    names = [front_socket(of_front, "*")] if of_front else [_SOCKET, "front-*-*.sock"]
    for path in [path for name in names for path in Path(state_dir).glob(name)]:
        path.unlink(missing_ok=True)


class RunFolder:
    """The run folder, as a context manager.

    A cleaner of old temporary files may remove any part of it, so `restore` can rebuild it from memory.
    """

    def __init__(self, apps_file: str, state_dir: str | None) -> None:
        for stale in _run_folders(apps_file):
            if (fd := _lock(stale)) is not None:  # its supervisor was killed
                _remove(stale)
                os.close(fd)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = _lock(self.path)
        self.path.chmod(0o711)
        # Made only once the folder is locked, or another supervisor could take it for stale.
        self._links = {"apps": os.path.abspath(apps_file)} | ({"state": state_dir} if state_dir else {})
        self._files: dict[str, tuple[bytes, int]] = {}  # each one's contents and time of change
        self.restore()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if _is_ours(self.path):
            _remove(self.path)

    def copy_runtime(self) -> Path:
        """Copy the worker's packages into the folder, and return their path.

        The copy keeps our other packages off an app's path, and keeps an upgrade on disk from changing this
        front's workers.
        """
        for package in ("app_worker", "app_protos"):
            spec = find_spec(package)
            assert spec and spec.origin
            root = Path(spec.origin).parent
            for file in filter(Path.is_file, root.rglob("*.py*")):
                name = os.path.join(self.path, "lib", package, file.relative_to(root))
                self._files[name] = zlib.compress(file.read_bytes(), 1), file.stat().st_mtime_ns
        self.restore()
        return self.path / "lib"

    def restore(self) -> None:
        """Recreate whatever is missing from the folder. Raises OSError."""
        self._restore_top()
        for name, (contents, changed_at) in self._files.items():
            if not os.path.exists(name):
                file = Path(name)
                for folder in reversed(file.relative_to(self.path).parents[:-1]):
                    (self.path / folder).mkdir(exist_ok=True)
                    (self.path / folder).chmod(0o755)
                (draft := self.path / "draft").write_bytes(zlib.decompress(contents))
                draft.chmod(0o644)
                os.utime(draft, ns=(time.time_ns(), changed_at))  # or its bytecode would look stale
                draft.replace(file)

    def make_tmp(self, name: str, uid: int) -> Path:
        """Create one process's TMPDIR, and return a path to it that is short enough to hold a socket."""
        self._restore_top()
        (tmp := self.path / name).mkdir(0o700, exist_ok=True)
        if uid != os.geteuid():
            os.chown(tmp, uid, -1)
        if len(os.fsencode(tmp)) > _LONGEST_TMPDIR:
            with contextlib.suppress(OSError):
                _shortcut(self.path).symlink_to(self.path)
            if _is_ours(_shortcut(self.path)):
                return _shortcut(self.path) / name
        return tmp

    def _restore_top(self) -> None:
        if not _is_ours(self.path):
            self.path.mkdir(0o700)  # which fails if another user has taken the name
            if self._lock is not None:
                os.close(self._lock)
            self._lock = _lock(self.path)
            self.path.chmod(0o711)
        for name, target in self._links.items():
            if not (self.path / name).is_symlink():
                (self.path / name).symlink_to(target)


def running_state_dirs(apps_file: str) -> list[str]:
    """Return the state folders of the running supervisors that serve `apps_file`.

    They are found through the run folders, since the file may have changed or --state-dir may have overridden
    it.
    """
    found = set()
    for folder in _run_folders(apps_file):
        if (fd := _lock(folder, fcntl.LOCK_SH)) is not None:
            os.close(fd)
        elif (folder / "state").is_symlink():
            found.add(os.readlink(folder / "state"))
    return sorted(found)


def _run_folders(apps_file: str) -> list[Path]:
    """Return the run folders for `apps_file`. Paths are resolved now, as a deploy may swap a symlink."""
    wanted = os.path.realpath(apps_file)
    folders = filter(_is_ours, Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"))
    return [one for one in folders if not one.is_symlink() and os.path.realpath(one / "apps") == wanted]


def _shortcut(folder: Path) -> Path:
    return Path("/tmp", f"{folder.name}-link")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        if _shortcut(folder).readlink() == folder:
            _shortcut(folder).unlink()


def _is_ours(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _lock(folder: str | Path, kind: int = fcntl.LOCK_EX) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
            return fd
        except BlockingIOError:
            os.close(fd)
    return None
