"""The front's long-lived tasks. One that raises is logged and started again."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from time import monotonic

import anyio
from anyio.abc import TaskGroup

log = logging.getLogger("app_supervisor")

_LONGEST_PAUSE_SECONDS = 2
_STEADY_SECONDS = 5  # a service that has run this long is taken to work
_TRIES = 3

StartTask = Callable[[Callable[[], Coroutine[None, None, None]]], None]  # in its owner's task group


@contextlib.asynccontextmanager
async def background_tasks() -> AsyncIterator[TaskGroup]:
    """A task group that is cancelled when its block ends. The block's own error is not wrapped in a group."""
    failure = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except Exception as error:
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure


class Services:
    def __init__(self) -> None:
        self._tasks: TaskGroup
        self._broken_until: dict[str, float] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The root of all of the front's tasks. Leaving the block cancels them."""
        async with background_tasks() as self._tasks:
            yield

    def start(self, name: str, service: Callable[[], Awaitable[object]]) -> None:
        """Run `service` in the background. It should block until it is cancelled or has no more to do."""
        self._tasks.start_soon(self._keep_running, name, service, name=name)

    def broken(self) -> list[str]:
        """The services that fail again each time that they are started."""
        return [name for name, until in self._broken_until.items() if until > monotonic()]

    async def _keep_running(self, name: str, service: Callable[[], Awaitable[object]]) -> None:
        failures = 0
        while True:
            began = monotonic()
            try:
                await service()
                return
            except Exception:
                failures = failures + 1 if monotonic() - began < _STEADY_SECONDS else 1
                pause = min(_LONGEST_PAUSE_SECONDS, 0.1 * failures)
                log.exception("the front's %s failed; starting it again in %.1f s", name, pause)
            if failures >= _TRIES:
                self._broken_until[name] = monotonic() + pause + _STEADY_SECONDS
            await anyio.sleep(pause)
