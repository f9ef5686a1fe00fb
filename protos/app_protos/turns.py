"""Share the front's loop, so that a flood at one app delays no other.

Work that callers can multiply is cut into short steps. Each pass of the loop has one turn for such steps.
While the turn has time left, a step runs at once. After that it waits with the other steps of its group,
which is usually an app, and the groups go round. So a thousand busy connections to one app get no more
of the loop than one connection to another.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from time import monotonic

Step = Callable[[], bool]
"""Does a little work, and says whether there is more."""

_TURN_SECONDS = 0.001
_SHARE_SECONDS = 0.0003
_TASK_STEP_SECONDS = 0.0001

_waiting: OrderedDict[object, deque[Step]] = OrderedDict()
_turn_ends = 0.0  # 0 while no turn is open


def take(step: Step, group: object) -> None:
    """Call `step` until it returns False: now, as far as this turn allows, and in later turns."""
    if not _turn_ends:
        _open_turn()
        if not step():
            return
    while not _waiting and monotonic() < _turn_ends:
        if not step():
            return
    later(step, group)


def later(step: Step, group: object) -> None:
    """As `take`, but nothing runs before this returns."""
    if not _turn_ends:
        _open_turn()
    if group in _waiting:
        _waiting[group].append(step)
    else:
        _waiting[group] = deque((step,))


async def wait(group: object) -> None:
    """For a task, before each of its steps. Returns at once if this turn has time left."""
    if not _turn_ends:
        _open_turn()
    elif _waiting or monotonic() > _turn_ends:
        called = asyncio.get_running_loop().create_future()

        def call() -> bool:
            global _turn_ends
            if not called.done():
                called.set_result(None)
                _turn_ends -= _TASK_STEP_SECONDS  # its step runs after this, where it can't be timed
            return False

        later(call, group)
        await called


def _open_turn() -> None:
    global _turn_ends
    _turn_ends = monotonic() + _TURN_SECONDS
    asyncio.get_running_loop().call_soon(_next_turn)


def _next_turn() -> None:
    global _turn_ends
    if not _waiting:
        _turn_ends = 0
        return
    _turn_ends = monotonic() + _TURN_SECONDS
    try:
        now = monotonic()
        while _waiting and now < _turn_ends:
            group, steps = next(iter(_waiting.items()))
            # Several of a group's steps go together, so that its calls reach their worker in one batch.
            share_ends = now + _SHARE_SECONDS
            try:
                while steps and now < min(share_ends, _turn_ends):
                    if (step := steps.popleft())():
                        steps.append(step)
                    now = monotonic()
            finally:
                if steps:
                    _waiting.move_to_end(group)
                else:
                    del _waiting[group]
    finally:
        # Last, so that the writes that these steps asked for go before the next turn.
        asyncio.get_running_loop().call_soon(_next_turn)
