"""Send systemd the service's status. The parent does this, as systemd heeds only the process it started."""

import os
import socket


class Systemd:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._watched = ours and "WATCHDOG_USEC" in os.environ

    def alive(self) -> None:
        if self._watched:
            self.notify("WATCHDOG=1")

    def notify(self, message: str) -> None:
        if self._address:
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                    sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
            except OSError:
                return
