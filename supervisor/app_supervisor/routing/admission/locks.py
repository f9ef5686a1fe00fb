"""Locks that hold across the fronts of one supervisor, of which there are several during an upgrade.

Each is one byte of a shared file, chosen by a hash. They belong to an open file description, so they last
until a dead front's last worker is gone too: the parent keeps a copy until then.
"""

import asyncio
import errno
import fcntl
import hashlib
import struct
from collections import Counter
from typing import NamedTuple

POLL_SECONDS = 0.01  # the kernel could wait for us only by blocking a thread
_LOCK = struct.Struct("hhqqi4x")


class _Command(NamedTuple):
    of_file: int  # F_OFD_*, which `fcntl` names only on Linux
    of_process: int


_GET, _SET = _Command(36, fcntl.F_GETLK), _Command(37, fcntl.F_SETLK)


class Locks:
    def __init__(self, fd: int | None = None) -> None:
        """With no file, every lock is free."""
        self._fd = fd
        self._has_ofd = True
        self._workers: Counter[str] = Counter()
        self._slots: set[str] = set()
        self.blocked: set[str] = set()  # the apps whose last try to start a worker found another front's

    def take_key(self, app: str, key: str) -> bool:
        return self._set(f"{app}\0{key}", fcntl.F_WRLCK)

    def release_key(self, app: str, key: str) -> None:
        self._set(f"{app}\0{key}", fcntl.F_UNLCK)

    async def take_worker(self, app: str, exclusive: bool) -> None:
        """Wait until no other front has a worker of the app that rules out one more."""
        while not self._workers[app] and not self._set(app, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK):
            self.blocked.add(app)
            await asyncio.sleep(POLL_SECONDS)
        self.blocked.discard(app)
        self._workers[app] += 1

    def release_worker(self, app: str) -> None:
        self._workers[app] -= 1
        if not self._workers[app]:
            del self._workers[app]
            self._set(app, fcntl.F_UNLCK)

    async def take_slot(self, app: str, slots: int) -> str:
        """Wait until other fronts leave a command room for one more process. Returns the slot's name."""
        while True:
            names = [f"{app}/{number}" for number in range(max(slots, self._workers[app]))]
            for name in names:
                if name not in self._slots and self._set(name, fcntl.F_WRLCK):
                    self._slots.add(name)
                    self.blocked.discard(app)
                    return name
            self.blocked.add(app)
            await asyncio.sleep(POLL_SECONDS)

    def release_slot(self, name: str) -> None:
        self._slots.remove(name)
        self._set(name, fcntl.F_UNLCK)

    def has_worker_elsewhere(self, app: str) -> bool:
        return self._is_held_elsewhere(app)

    def has_key_elsewhere(self, app: str, key: str) -> bool:
        return self._is_held_elsewhere(f"{app}\0{key}")

    def _is_held_elsewhere(self, name: str) -> bool:
        found = self._control(_GET, name, fcntl.F_WRLCK)
        return bool(found and _LOCK.unpack(found)[0] != fcntl.F_UNLCK)

    def _set(self, name: str, kind: int) -> bool:
        """False if another front is in the way."""
        try:
            self._control(_SET, name, kind)
        except BlockingIOError:
            return False
        return True

    def _control(self, command: _Command, name: str, kind: int) -> bytes:
        """Fronts of different releases must agree on the byte."""
        if self._fd is None:
            return b""
        digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
        lock = _LOCK.pack(kind, 0, int.from_bytes(digest) >> 2, 1, 0)
        try:
            return fcntl.fcntl(self._fd, command.of_file if self._has_ofd else command.of_process, lock)
        except OSError as error:
            if error.errno != errno.EINVAL or not self._has_ofd:
                raise
            self._has_ofd = False  # gVisor has only the locks that end with the front itself
            return self._control(command, name, kind)
