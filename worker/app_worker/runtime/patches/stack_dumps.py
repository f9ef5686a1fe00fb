"""Have faulthandler write this process's stacks where the front reads them: on a crash, and on request.

It needs neither the GIL nor ptrace rights. Its `enable` and `disable` are patched, since it writes to only
one file, and an app that calls them would otherwise take a crash's stacks from the incident.
"""

import faulthandler
import functools
import os
import signal
import sys
from typing import Any

from app_protos.process.signals import DUMP_ALL_THREADS, DUMP_ELSEWHERE, DUMP_ONE_THREAD

_enable, _disable = faulthandler.enable, faulthandler.disable
_dump_fd = -1


def report_to(fd: int) -> None:
    global _dump_fd
    _dump_fd = fd
    _enable(fd)
    faulthandler.register(DUMP_ALL_THREADS, fd)
    faulthandler.register(DUMP_ONE_THREAD, fd, all_threads=False)
    faulthandler.enable, faulthandler.disable = _enable_for_app, _disable_for_app


def stop_reporting() -> None:
    """Stop reporting, in a forked child, so that its faults and signals aren't taken for its parent's."""
    global _dump_fd
    if _dump_fd >= 0:
        _disable()
        os.close(_dump_fd)
        _dump_fd = -1
        faulthandler.unregister(DUMP_ALL_THREADS)
        faulthandler.unregister(DUMP_ONE_THREAD)
    signal.set_wakeup_fd(-1)


@functools.wraps(_enable)
def _enable_for_app(file: Any = None, *args: Any, **kwargs: Any) -> None:
    """Stands in for `faulthandler.enable`.

    If the app names a regular file, dumps go there, and the front is told where to find them. Otherwise, as
    for standard error, they still go to the front.
    """
    _enable(sys.stderr if file is None else file, *args, **kwargs)
    if _dump_fd < 0:
        return
    fd = 2 if file is None else file if isinstance(file, int) else file.fileno()
    path = os.readlink(f"/proc/self/fd/{fd}".encode())
    if not os.path.isfile(path):
        _disable_for_app()
        return
    os.ftruncate(_dump_fd, 0)
    os.lseek(_dump_fd, 0, os.SEEK_SET)
    os.write(_dump_fd, b"%b%d %b\0" % (DUMP_ELSEWHERE, os.path.getsize(path), path))


def _disable_for_app() -> None:
    if _dump_fd >= 0:
        _enable(_dump_fd)
    else:
        _disable()
