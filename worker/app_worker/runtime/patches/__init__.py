"""Every change that a worker makes to the standard library or to anyio. docs/processes.md lists them.

Each file opens with the guarantee that needs it. Add a patch only for a guarantee that has no other way.
"""

import functools
import os
import threading

from app_worker.runtime.patches import anyio_threads, executors, joins
from app_worker.threads.pool import Pools


@functools.cache
def count_foreign_work() -> None:
    """Call this before any library has taken its own reference to what is patched."""
    executors.install()
    joins.install()
    anyio_threads.install()
    os.register_at_fork(after_in_child=_renew_lock)


def _renew_lock() -> None:
    """Give a forked child a new lock. Another thread may have held the old one at the fork."""
    Pools.fallback.ledger.lock = threading.RLock()
