"""Whether an app could start an activity now. All that the door reads of a keeper is here."""

import asyncio
import contextlib
from collections import deque
from time import monotonic

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import State
from app_supervisor.routing.calls.call import Call

# A task that finds a poll open costs the server far less than one that it must store first. So a queue has
# one more poll open for each task that it has brought in the last second.
_FEWEST_POLLS = 5
MOST_POLLS = 128


def should_poll(keeper: Keeper) -> bool:
    view = keeper.view
    return not keeper.queue.admission.closed and (view.has_been_ready or view.state is State.IDLE)


class ActivitySlots(CustomSlotSupplier):
    """Gives the SDK a permit to poll only when the app has room, so other hosts can take the work instead."""

    def __init__(self, keeper: Keeper, running: set[Call]) -> None:
        self._keeper = keeper
        self._running = running
        self._permits: set[SlotPermit] = set()  # released from any thread
        self._polls: set[SlotPermit] = set()  # the permits whose polls have brought no task yet
        self._arrivals: deque[float] = deque(maxlen=MOST_POLLS)
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        async with self._turn:
            while not (self._wants_a_poll() and self._has_room()):
                self._freed.clear()
                with contextlib.suppress(TimeoutError):  # nothing wakes us when another door's call ends
                    await asyncio.wait_for(self._freed.wait(), 0.1)
            self._permits.add(permit := SlotPermit())
            self._polls.add(permit)
            return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        return None

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self._polls.discard(ctx.permit)
        self._arrivals.append(monotonic())
        self._wake()

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._permits.discard(ctx.permit)
        self._polls.discard(ctx.permit)
        self._wake()

    def _wake(self) -> None:
        if self._turn.locked():
            self._loop.call_soon_threadsafe(self._freed.set)

    def _wants_a_poll(self) -> bool:
        extra = len(self._polls) - _FEWEST_POLLS
        return extra < 0 or (extra < len(self._arrivals) and self._arrivals[-1 - extra] > monotonic() - 1)

    def _has_room(self) -> bool:
        """Whether the app could start one more activity. Each open poll counts as a running one."""
        keeper, queue = self._keeper, self._keeper.queue
        others = len(queue.calls) - sum(not call.done for call in self._running)
        if others + len(self._permits) >= queue.settings.max_calls:
            return False
        if not (serving := keeper.view.taking_calls):
            return keeper.view.state is State.IDLE and not self._permits
        now = monotonic()
        if all(
            worker.lane.is_late(now) or any(pool.queued for pool in worker.process.report.pools)
            for worker in serving
        ):
            return False
        # Plain `def` functions run only as many at once as they have threads.
        threads = sum(worker.process.manifest.plain_threads for worker in serving)
        return not threads or len(self._permits) < threads
