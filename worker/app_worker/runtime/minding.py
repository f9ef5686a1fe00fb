"""For kernels without subreapers, such as older gVisors, where a worker can't become the front's child.

The process that forked the worker stays as its parent, and tells the front of its exit over a socket.
"""

import contextlib
import os
import signal
import threading
from typing import NoReturn


def mind(child: int, socket_fd: int) -> NoReturn:
    """Until the front closes the socket, or dies. Only then is the child reaped, and its pid freed."""
    os.closerange(3, socket_fd)
    os.closerange(socket_fd + 1, 1024)

    def report_exit() -> None:
        with contextlib.suppress(OSError):
            if status := os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT):
                code = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
                os.write(socket_fd, str(code).encode())

    threading.Thread(target=report_exit, daemon=True).start()
    with contextlib.suppress(OSError):
        os.read(socket_fd, 1)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    os._exit(0)
