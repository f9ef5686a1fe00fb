"""The minder: a worker's parent on kernels without subreapers, such as older releases of gVisor.

There a worker can't become the front's child. So the process that forked the worker stays as its parent, and
reports its exit to the front over a socket.
"""

import contextlib
import os
import signal
import threading
from typing import NoReturn


def run(child: int, socket_fd: int) -> NoReturn:
    """Report the child's exit code over the socket. Kill the child once the front closes it, or dies.

    The child is reaped only then, so that its pid is not reused while the front knows it.
    """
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
