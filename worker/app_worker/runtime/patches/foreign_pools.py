"""Count the work in pools that a library or the app made. They are watched as ours are, but never capped."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from app_worker.threads import forks
from app_worker.threads.ledger import Offload, PoolTally
from app_worker.threads.pool import Pools


class ForeignOffload(Offload):
    """Work in a pool that a library or the app made, rather than in one of the worker's."""

    # Keeps the pool alive, and so its id unique, for as long as its tally is.
    pool: object


tallies: WeakValueDictionary[int, PoolTally] = WeakValueDictionary()


def queue_offload(kind: type[ForeignOffload], pool: object, name: str, width: int, func: object) -> Offload:
    ledger = Pools.fallback.ledger
    with ledger.lock:
        tally = tallies.get(id(pool))
        if tally is None or not (tally.queued or tally.running):
            tally = tallies[id(pool)] = ledger.open_tally(name, width, capped=False)
        tally.width = width
        offload = kind(tally, func)
        offload.pool = pool
        ledger.queue(offload)
    return offload


def run_offload(offload: Offload, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    ledger = offload.tally.ledger
    offload.thread = threading.get_ident()
    if not ledger.start(offload):
        return None
    pid = os.getpid()
    try:
        result = func(*args, **kwargs)
        offload.succeeded = True
        return result
    except asyncio.CancelledError:
        # asgiref raises this in a cancelled request's thread: after the view has returned if the view is
        # plain, or at once if it is async. So a delay since the cancellation means that the view finished.
        offload.succeeded = 0 < offload.stranded_at < time.monotonic() - 0.1
        raise
    finally:
        forks.exit_if_forked(pid, sys.exception())
        ledger.finish(offload)
        ledger.log_strand_return(offload)
