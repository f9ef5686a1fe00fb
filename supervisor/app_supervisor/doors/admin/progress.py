"""Pass a deploy's output and figures to the operator who asked for it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine

from app_protos.admin_pb2 import DeployProgress, LogLine

_MOST_UNREAD = 5000  # messages; the log has the lines that a slow terminal misses

Followers = set[Callable[[str, DeployProgress], None]]


async def with_progress(
    work: Coroutine[None, None, DeployProgress], followers: Followers, concerns: Callable[[str], bool]
) -> AsyncIterator[DeployProgress]:
    """Yield the progress of the apps that `work` concerns, and then its result.

    Closing this cancels `work`, which only waits for keepers, and so leaves the deploy running.
    """
    unread, changed, dropped = deque[DeployProgress](maxlen=_MOST_UNREAD), asyncio.Event(), 0

    def follow(app: str, progress: DeployProgress) -> None:
        nonlocal dropped
        if concerns(app):
            dropped += len(unread) == _MOST_UNREAD
            unread.append(progress)
            changed.set()

    followers.add(follow)
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: changed.set())
    try:
        while unread or not task.done():
            if dropped:
                note, dropped = f"({dropped} lines are only in the log)", 0
                yield DeployProgress(output=LogLine(app=unread[0].output.app, message=note))
            elif unread:
                yield unread.popleft()
            else:
                changed.clear()
                await changed.wait()
        yield task.result()
    finally:
        followers.discard(follow)
        task.cancel()
