"""Give the kernel back the memory that a burst of calls took. glibc would keep most of it for good."""

import asyncio
import contextlib
import ctypes
import gc
from collections.abc import Callable

import psutil

_CHECK_SECONDS = 2
_SLACK = 48 << 20  # steady traffic reuses about this much, and is faster for keeping it


async def give_back_memory(buffered: Callable[[], int]) -> None:
    """Trim the heap whenever it has grown past what calls explain. `buffered` returns the bytes they hold."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has this, and only glibc needs it
    front = psutil.Process()

    def unexplained() -> int:
        return front.memory_info().rss - buffered()

    least = unexplained()
    while trim:
        await asyncio.sleep(_CHECK_SECONDS)
        with contextlib.suppress(OSError):  # out of descriptors, say; the next check will do
            if unexplained() > least + _SLACK:
                gc.collect()
                trim(0)
                least = unexplained()
            least = min(least, unexplained()) if not buffered() else least
