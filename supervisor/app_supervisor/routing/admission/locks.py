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

POLL_SECONDS = 0.01  # the kernel could wait for us only by blocking a thread
_F_OFD_SETLK = 37


class Locks:
    def __init__(self, fd: int | None = None) -> None:
        """With no file, every lock is free."""
        self._fd = fd
        self._command = _F_OFD_SETLK
        self._workers: Counter[str] = Counter()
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

    def _set(self, name: str, kind: int) -> bool:
        """False if another front is in the way. Fronts of different releases must agree on the byte."""
        if self._fd is not None:
            digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
            byte = struct.pack("hhqqi4x", kind, 0, int.from_bytes(digest) >> 2, 1, 0)
            try:
                fcntl.fcntl(self._fd, self._command, byte)
            except BlockingIOError:
                return False
            except OSError as error:
                if error.errno != errno.EINVAL or self._command == fcntl.F_SETLK:
                    raise
                self._command = fcntl.F_SETLK  # gVisor has only these, which end with the front itself
                return self._set(name, kind)
        return True
