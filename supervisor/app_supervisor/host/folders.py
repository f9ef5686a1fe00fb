"""The state folder, which outlives a supervisor, and the run folder, which does not.

The run folder is in the system's temporary folder, where an app that runs as another user can reach
it. It holds the worker's code, and the links by which commands find the state folder.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from app_protos.process import lent
from app_supervisor.config import ConfigError

_SOCKET = "admin.sock"
_PREFIX = "supervisor-"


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


def has_admin_socket(state_dir: str) -> bool:
    return os.path.exists(os.path.join(state_dir, _SOCKET))


def socket_path(folder: str, name: str = _SOCKET) -> str:
    path = os.path.join(folder, name)
    # A socket's path holds 108 bytes, and gRPC reads it as a URI.
    if len(path) > 100 or not path.isascii() or set(path) & set("%?# "):
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}/{name}"
    return path


class RunFolder:
    """The run folder, as a context manager.

    A cleaner of old temporary files may remove any part of it, so `restore` can rebuild it from memory.

    A front that replaces a lost one unpickles that one's folder and goes on using it, since the disk may be
    full by then. Each user holds a shared lock on it, and the last to leave removes it.
    """

    def __init__(self, apps_file: str, state_dir: str | None) -> None:
        for stale in _run_folders(apps_file):
            _remove_if_unused(stale)  # its supervisor was killed
        self._open(Path(tempfile.mkdtemp(prefix=_PREFIX)))
        # Made only once the folder is locked, or another supervisor could take it for stale.
        self._links = {"apps": os.path.abspath(apps_file)} | ({"state": state_dir} if state_dir else {})
        self._files: dict[str, tuple[bytes, int]] = {}  # each one's contents and time of change
        self.restore()

    def _open(self, path: Path) -> None:
        self.path, self.lock = path, os.open(path, os.O_RDONLY)
        fcntl.flock(self.lock, fcntl.LOCK_SH)
        if path.stat().st_mode & 0o777 != 0o711:  # on a read-only disk even an idle chmod fails
            path.chmod(0o711)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self.path if _is_ours(self.path) else Path(tempfile.mkdtemp(prefix=_PREFIX)))

    def __enter__(self) -> Self:
        return self

    def unlock(self) -> None:
        """Unlock the parent's copy of `lock` too, once it is certain that no recovery will follow."""
        fcntl.flock(self.lock, fcntl.LOCK_UN)

    def __exit__(self, *_: object) -> None:
        os.close(self.lock)
        if _is_ours(self.path):
            _remove_if_unused(self.path)

    def copy_runtime(self) -> Path:
        """Copy the worker's packages into the folder, with the libraries that it borrows. Returns their path.

        The copy keeps our other packages off an app's path, and keeps an upgrade on disk from changing this
        front's workers.
        """
        for name, file in () if self._files else _runtime_files():
            self._files[name] = zlib.compress(file.read_bytes(), 1), file.stat().st_mtime_ns
        try:
            self.restore()
        except OSError as error:
            raise ConfigError(f"can't copy the workers' runtime to {self.path}: {error.strerror}") from None
        return self.path / "lib"

    def restore(self) -> None:
        """Put back whatever a cleaner of old temporary files has removed. Raises OSError."""
        self._restore_top()
        for name, (contents, changed_at) in self._files.items():
            if not os.path.exists(f"{self.path}/{name}"):
                file = self.path / name
                for folder in reversed(file.relative_to(self.path).parents[:-1]):
                    (self.path / folder).mkdir(exist_ok=True)
                    (self.path / folder).chmod(0o755)
                (draft := self.path / "draft").write_bytes(zlib.decompress(contents))
                draft.chmod(0o644)
                os.utime(draft, ns=(time.time_ns(), changed_at))  # or its bytecode would look stale
                draft.replace(file)

    def _restore_top(self) -> None:
        if not _is_ours(self.path):
            self.path.mkdir(0o700)  # which fails if another user has taken the name
            replaced = self.lock
            self._open(self.path)
            os.close(replaced)
        for name, target in self._links.items():
            if not (self.path / name).is_symlink():
                (self.path / name).symlink_to(target)


def _runtime_files() -> Iterator[tuple[str, Path]]:
    """Yield each file that workers need, with its place in the run folder."""
    places = dict.fromkeys(("app_worker", "app_protos"), "lib")
    places |= dict.fromkeys(lent.PACKAGES, f"lib/app_protos/{lent.FOLDER.name}")
    for package, place in places.items():
        spec = find_spec(package)  # a protobuf in pure Python has no google._upb
        for root in spec.submodule_search_locations or () if spec else ():
            for file in Path(root).rglob("*"):
                if file.suffix in (".py", ".pyc", ".so"):
                    yield os.path.join(place, *package.split("."), file.relative_to(root)), file


def running_state_dirs(apps_file: str) -> list[str]:
    """Return the state folders of the running supervisors that serve `apps_file`.

    They are found through the run folders, since the file may have changed or --state-dir may have overridden
    it.
    """
    found = set()
    for folder in _run_folders(apps_file):
        if (fd := _lock(folder)) is not None:
            os.close(fd)
        elif (folder / "state").is_symlink():
            found.add(os.readlink(folder / "state"))
    return sorted(found)


def _run_folders(apps_file: str) -> list[Path]:
    """Return the run folders for `apps_file`. Paths are resolved now, as a deploy may swap a symlink."""
    wanted = os.path.realpath(apps_file)
    # Where `tempfile` may have put them. It can't be asked, since it skips a folder whose disk is full.
    places = {os.environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP")} | {"/tmp", "/var/tmp"}
    folders = filter(_is_ours, [one for place in places for one in Path(place).glob(f"{_PREFIX}*")])
    return [one for one in folders if not one.is_symlink() and os.path.realpath(one / "apps") == wanted]


def _remove_if_unused(folder: Path) -> None:
    if (fd := _lock(folder)) is not None:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(fd)


def _is_ours(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _lock(folder: str | Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        except BlockingIOError:
            os.close(fd)
    return None
