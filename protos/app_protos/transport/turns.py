"""Share the front's loop, so that a flood at one app delays no other.

Work that callers can multiply is cut into short steps, and each step belongs to a group, usually an app.
On each pass of the loop, a group has one turn of a fixed length. While that has time left, its steps run at
once. After that they wait, in order, for its next turn. So a thousand busy connections to one app get no
more of the loop than one connection to another.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

Step = Callable[[], bool]
"""Does a little work, and says whether there is more."""

REPORTS = "reports"
"""The group for long work that is no call, such as a scrape or the status page."""

_TURN_SECONDS = 0.0003
_TASK_STEP_SECONDS = 0.00006

_spent: dict[object, float] = {}  # the seconds that each group has used on this pass
_waiting: dict[object, deque[Step]] = {}
_next_pass_is_set = False


def is_free(group: object) -> bool:
    """Whether the group may run a step at once. A caller that then runs one must `charge` for it."""
    return _spent.get(group, 0) < _TURN_SECONDS and group not in _waiting


def charge(group: object, seconds: float) -> None:
    _spent[group] = _spent.get(group, 0) + seconds
    if not _next_pass_is_set:
        _set_next_pass()


def take(step: Step, group: object) -> None:
    """Call `step` until it returns False: now, as far as this turn allows, and in later turns."""
    while is_free(group):
        if not _run(step, group):
            return
    later(step, group)


def later(step: Step, group: object) -> None:
    """Like `take`, but never runs `step` before returning."""
    if group in _waiting:
        _waiting[group].append(step)
    else:
        _waiting[group] = deque((step,))
        charge(group, 0)


async def wait(group: object) -> None:
    """Wait for the group's turn. A task calls this before each of its steps.

    A task's steps can't be timed, so each is charged as 60 µs and should take about that long.
    """
    if is_free(group):
        charge(group, _TASK_STEP_SECONDS)
        return
    called = asyncio.get_running_loop().create_future()

    def call() -> bool:
        if not called.done():
            called.set_result(None)
            charge(group, _TASK_STEP_SECONDS)
        return False

    later(call, group)
    await called


def _run(step: Step, group: object) -> bool:
    began = monotonic()
    more = step()
    charge(group, monotonic() - began)
    return more


def _set_next_pass() -> None:
    global _next_pass_is_set
    _next_pass_is_set = True
    loop = asyncio.get_running_loop()
    if _waiting:  # let the loop look for input once more, and answer it, before the backlog's next turn
        loop.call_soon(loop.call_soon, _next_pass)
    else:
        loop.call_soon(_next_pass)


def _next_pass() -> None:
    global _next_pass_is_set
    _spent.clear()
    try:
        for group, steps in list(_waiting.items()):
            while steps and _spent.get(group, 0) < _TURN_SECONDS:
                if _run(step := steps.popleft(), group):
                    steps.append(step)
            if not steps:
                del _waiting[group]
    finally:
        _next_pass_is_set = False
        if _waiting or _spent:  # scheduled last, so that the writes that these steps asked for run first
            _set_next_pass()
