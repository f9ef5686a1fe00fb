"""Hear what a program says through systemd's NOTIFY_SOCKET, as sd_notify(3) describes."""

import asyncio
import contextlib
import secrets
import socket
import struct
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it needs Linux, and `supervisor dev` imports this module
    from app_supervisor.processes.children.child import Child

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Notifications:
    """Give the program `variables`, then `listen`. Close it once the program is gone."""

    def __init__(self, progress_timeout: float | None) -> None:
        name = f"supervisor-notify-{secrets.token_hex(12)}"
        self.variables = {"NOTIFY_SOCKET": f"@{name}"}
        if progress_timeout:
            self.variables["WATCHDOG_USEC"] = str(max(1, round(progress_timeout * 1e6)))
        self.ready = asyncio.Event()
        self.progress_at = 0.0  # of the last READY=1 or WATCHDOG=1, on the monotonic clock
        with contextlib.ExitStack() as unless_bound:
            self._socket = unless_bound.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._socket.bind(f"\0{name}")
            unless_bound.pop_all()

    def listen(self, child: "Child") -> None:
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._receive, child)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _receive(self, child: "Child") -> None:
        with contextlib.suppress(OSError):
            # There is room only for the credentials, so the kernel closes any descriptor that is sent.
            # `systemd-notify` sends one, and waits for that.
            message, extras, _, _ = self._socket.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            if any(_is_from(child, data) for _, kind, data in extras if kind == socket.SCM_CREDENTIALS):
                lines = message.split(b"\n")
                if b"READY=1" in lines:
                    self.ready.set()
                if b"READY=1" in lines or b"WATCHDOG=1" in lines:
                    self.progress_at = monotonic()


def _is_from(child: "Child", credentials: bytes) -> bool:
    """Any user can write to an abstract socket. A descendant may have changed its user, as Celery's can."""
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return uid == child.uid or child.has_marked(pid)
