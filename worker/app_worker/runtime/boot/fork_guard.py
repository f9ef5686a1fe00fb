"""Cut a child that the app forked off from the front. It would otherwise go on as a second worker."""

import asyncio
import contextlib
import os
import sys

from app_protos.transport.link import Link
from app_protos.transport.slate import Slate
from app_worker.threads.forks import exit_if_forked


def guard(loop: asyncio.AbstractEventLoop, link: Link, link_fd: int, slate: Slate) -> None:
    """Cut each later fork of this process off from the front. Call this before the app's code runs."""
    pid, sockets = os.getpid(), [link_fd]

    def leave(*_: object, **__: object) -> None:
        exit_if_forked(pid, sys.exception())

    def in_child() -> None:
        slate.detach()
        link.send = link.take = leave  # type: ignore[assignment, method-assign]
        with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:
            if sockets:  # only once, since in a later generation the number may be another file's
                os.dup2(nothing.fileno(), sockets.pop(), inheritable=False)
        with contextlib.suppress(RuntimeError):
            loop.call_soon(leave)  # in case the child goes back to the event loop

    os.register_at_fork(after_in_child=in_child)
