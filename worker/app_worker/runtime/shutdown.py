"""Stop the tasks and threads that an app leaves running when its lifespan ends.

As at Python's own exit, tasks are cancelled, and executors and non-daemon threads are waited for. Unlike
Python's, this wait has a deadline.
"""

import asyncio
import logging
import threading
import time
from collections import Counter

from app_worker.threads.ledger import Ledger, Offload, name_of

log = logging.getLogger("app_worker")

_EXIT_SECONDS = 0.25  # kept back for `atexit` handlers
_QUIET_SECONDS = 0.2  # a wait shorter than this is not worth a log line
_TASK_SECONDS = 1  # for cancelled tasks to clean up


async def stop_remaining_work(ledger: Ledger, own_tasks: set[asyncio.Task[object]], deadline: float) -> None:
    """Cancel tasks other than `own_tasks`, the runtime's, and then wait for threads.

    `deadline` is when the front will kill the worker.
    """
    strands = {offload for offload in ledger.running() if offload.unwanted}
    deadline -= _EXIT_SECONDS
    if tasks := asyncio.all_tasks() - own_tasks - {asyncio.current_task()}:
        log.info("stopping: cancelled %s", _summarize([name_of(task.get_coro()) for task in tasks]))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=min(_TASK_SECONDS, deadline - time.monotonic()))
    # These exit hooks tell executors to end their idle threads, and then join all their threads. A strand
    # would block that, so each hook gets a thread of its own.
    steps = threading._threading_atexits  # type: ignore[attr-defined]
    enders = [threading.Thread(target=step, daemon=True) for step in steps]
    for ender in enders:
        ender.start()
    if jobs := await _wait_for_jobs(ledger, strands, min(deadline, time.monotonic() + _QUIET_SECONDS)):
        log.info("stopping: waiting for %s", _summarize(jobs))
        jobs = await _wait_for_jobs(ledger, strands, deadline)
    if cut := jobs + [name_of(strand.func) for strand in strands if not strand.finished]:
        log.warning("stopping: cut short %s", _summarize(cut))
    # A process pool must have dismissed its children before `atexit` joins them, or that never returns.
    until = min(deadline, time.monotonic() + _QUIET_SECONDS) if cut else deadline
    while any(ender.is_alive() for ender in enders) and time.monotonic() < until:
        await asyncio.sleep(0.002)


async def _wait_for_jobs(ledger: Ledger, strands: set[Offload], until: float) -> list[str]:
    """Wait for every job but `strands`. Returns the names of those that still run at the time `until`."""
    while (jobs := _running_jobs(ledger, strands)) and time.monotonic() < until:
        await asyncio.sleep(0.005)
    return jobs


def _running_jobs(ledger: Ledger, strands: set[Offload]) -> list[str]:
    running = ledger.running()
    counted = {threading.get_ident(), threading.main_thread().ident, *(offload.thread for offload in running)}
    threads = [
        thread for thread in threading.enumerate() if not thread.daemon and thread.ident not in counted
    ]
    jobs = [name_of(offload.func) for offload in running if offload not in strands]
    return jobs + [f"thread {thread.name}" for thread in threads]


def _summarize(names: list[str]) -> str:
    return ", ".join(f"{name} ({n})" if n > 1 else name for name, n in Counter(names).most_common(20))
