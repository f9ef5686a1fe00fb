"""Keep long work on the front's event loop from delaying calls."""

import asyncio
from time import monotonic

_next_rest = 0.0


async def yield_to_calls() -> None:
    """Call this between the steps of long work, such as a scrape. It lets calls through every 2 ms."""
    global _next_rest
    if monotonic() > _next_rest:
        await asyncio.sleep(0.001)
        _next_rest = monotonic() + 0.002
