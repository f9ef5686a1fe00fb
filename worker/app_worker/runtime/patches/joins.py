"""Patch `join` and `communicate`, so that a call keeps its key while a thread or child it awaits runs."""

import functools
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from app_worker.app_call import Unpooled, current_call


def install() -> None:
    _patch_wait(threading.Thread, "join", threading.Thread.is_alive)
    _patch_wait(BaseProcess, "join", _process_runs)
    # Not `wait`, which is also how a program checks that a daemon of its own has stayed up.
    _patch_wait(subprocess.Popen, "communicate", lambda child: child.poll() is None)


def _patch_wait(kind: Any, method: str, runs: Callable[[Any], bool]) -> None:
    """Count a thread or process that a call waits for as that call's work, even after the wait times out."""
    wait = getattr(kind, method)

    @functools.wraps(wait)
    def counted_wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (call := current_call.get()):
            return wait(self, *args, **kwargs)
        waiting = True  # no polling during the wait, which could reap the child before its waiter does
        work = Unpooled(lambda: waiting or runs(self), self.ident if kind is threading.Thread else None)
        work.awaited = True
        call.offloads.add(work)
        try:
            return wait(self, *args, **kwargs)
        finally:
            waiting = False
            call.forget_ended_work()

    setattr(kind, method, counted_wait)


def _process_runs(process: BaseProcess) -> bool:
    try:
        return process.is_alive()
    except (ValueError, AssertionError):  # it has been closed, or this is a fork of its parent
        return False
