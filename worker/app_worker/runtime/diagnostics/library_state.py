"""Read what a waiting library function holds in its local variables. This depends on their names."""

import re
from types import FrameType
from typing import Any

from app_worker.runtime.diagnostics import backtraces
from app_worker.runtime.diagnostics.positions import Part


def timeout_of_thread(part: Part) -> float:
    """The timeout of a thread's wait for an event, queue, future or other thread, or 0."""
    if part.position.kind != "thread":
        return 0
    timeout = _local(part, r"/threading\.py:(wait|join)$", "timeout")
    return timeout if isinstance(timeout, int | float) else 0


def waits_for_own_pool(part: Part | None) -> bool:
    """Whether a pool's thread waits for a job that queues for that same pool, which is a deadlock."""
    job = getattr(_local(part, r"/concurrent/futures/_base\.py:result$", "self"), "offload", None)
    return bool(part and job and job in job.tally.queued and job.tally.name == part.position.pool)


def pool_fails_to_connect(part: Part) -> bool:
    """psycopg's pool connects in the background, so in an outage it looks just as if it had leaked."""
    pool = _local(part, r"/psycopg_pool/pool(_async)?\.py:getconn$", "self")
    return pool is not None and pool.get_stats().get("connections_errors", 0) > 0


def _local(part: Part | None, where: str, name: str) -> Any:
    """The value of a variable in the innermost of a library's frames that matches "FILE:FUNCTION"."""
    frames: list[FrameType] = backtraces.frames_of(part.source) if part else []
    for frame in reversed(frames):
        if re.search(where, f"{frame.f_code.co_filename}:{frame.f_code.co_name}"):
            return frame.f_locals.get(name)
    return None
