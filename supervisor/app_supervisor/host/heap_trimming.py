"""Give the kernel back the memory that a burst of calls took. glibc would keep most of it for good."""

import asyncio
import contextlib
import ctypes
import gc
from collections.abc import Callable

import psutil

_CHECK_SECONDS = 2
_SLACK = 48 << 20  # steady traffic reuses about this much, and is faster for keeping it
# A worker that is gone leaves a few large objects in cycles, too few to prompt the garbage collector.
_RESTARTS_FOR_A_TRIM = 32


async def give_back_memory(buffered: Callable[[], int], restarts: Callable[[], int]) -> None:
    """Trim the heap whenever it has grown past what calls explain, or many workers have been replaced.

    `buffered` returns the bytes that calls hold, and `restarts` the total for all apps.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has this, and only glibc needs it
    front = psutil.Process()

    def unexplained() -> int:
        return front.memory_info().rss - buffered()

    least, restarts_before = unexplained(), restarts()
    while trim:
        await asyncio.sleep(_CHECK_SECONDS)
        with contextlib.suppress(OSError):  # out of descriptors, say; the next check will do
            if unexplained() > least + _SLACK or restarts() >= restarts_before + _RESTARTS_FOR_A_TRIM:
                gc.collect()
                trim(0)
                least, restarts_before = unexplained(), restarts()
            least = min(least, unexplained()) if not buffered() else least
