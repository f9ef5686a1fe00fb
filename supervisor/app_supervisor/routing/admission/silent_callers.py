"""Callers that have taken none of their reply for the app's `timeout`.

A reader that has stopped looks just like a slow one that opens its window in large steps. So neither is cut
until another call needs what it holds, and then the longest silent goes first.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Protocol

from app_supervisor.routing.calls.buffer import Buffer
from app_supervisor.routing.calls.call import Call, CallLane
from app_supervisor.routing.calls.phases import CallPhase

log = logging.getLogger("app_supervisor")

_CHECK_SECONDS = 0.25
_THREAD_WAIT_SECONDS = 1.0  # a call that its worker has not started by then is waiting for a thread


class SilentCaller(Protocol):
    def silent_for(self) -> float:
        """Look at the connection now, and return for how long the caller has moved no bytes."""

    def evict(self) -> None:
        """Cut the reply in a way that the caller can see, and close its call at once."""


class SilentCallers:
    """One app's silent callers. The doors add and remove them."""

    def __init__(self, calls: Mapping[int, Call], buffer: Buffer) -> None:
        """`calls` are the app's unanswered calls."""
        self._calls = calls
        self._buffer = buffer
        self._silent: dict[
            Call, tuple[float, SilentCaller]
        ] = {}  # each with the time at which it fell silent
        self._timer: asyncio.TimerHandle | None = None
        self._freed_threads_at = 0.0

    def add(self, call: Call, caller: SilentCaller) -> None:
        self._silent[call] = monotonic() - caller.silent_for(), caller
        self._check_soon()

    def discard(self, call: Call) -> None:
        self._silent.pop(call, None)

    def cut_for_place(self) -> Call | None:
        """Cut a call that has a place in max_calls, and return it."""
        return self._cut_first(lambda call: call.has_place, "a place in max_calls")

    def free_memory(self, size: int) -> None:
        """Make room in max_buffered for `size` more bytes. If cuts can't free enough, nobody is cut."""
        buffer = self._buffer
        if buffer.has_room(size - sum(call.held for call in self._silent)):
            while not buffer.has_room(size) and self._cut_first(_holds_memory, "room in max_buffered"):
                pass

    def _check_soon(self) -> None:
        if self._silent and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        """Make way for admitted calls that wait for memory, a key or a thread."""
        self._timer = None
        self._check_soon()
        if size := self._buffer.smallest_ask():
            self.free_memory(size)
        # A reply that can't fit may still go ahead once no other has a grant.
        while self._buffer.smallest_ask() and self._cut_first(_has_grant, "room in max_buffered"):
            pass
        keys = {call.key for call in self._calls.values() if call.phase is CallPhase.AWAITING_KEY}
        while keys and self._cut_first(lambda call: bool(call.lane) and call.key in keys, "its key"):
            pass
        self._free_threads()

    def _free_threads(self) -> None:
        now = monotonic()
        if now < self._freed_threads_at + _THREAD_WAIT_SECONDS:  # the last cut may not have taken effect yet
            return
        lanes = Counter(call.lane for call in self._calls.values() if _waits_for_thread(call, now))
        for lane, waiting in lanes.items():
            while waiting and self._cut_first(partial(_runs_in, lane), "a thread"):
                self._freed_threads_at, waiting = now, waiting - 1

    def _cut_first(self, helps: Callable[[Call], bool], needed: str) -> Call | None:
        """Cut the longest silent caller whose call `helps`, and return that call."""
        while found := [call for call in self._silent if helps(call)]:
            call = min(found, key=lambda one: self._silent[one][0])
            _, caller = self._silent.pop(call)
            if (seconds := caller.silent_for()) >= call.queue.settings.timeout:  # it may have just read again
                message = (
                    "call %s was cut: its caller had read nothing for %.0f s, and another call needed %s"
                )
                log.warning(message, call.call_id, seconds, needed, extra={"app": call.queue.name})
                caller.evict()
                return call
        return None


def _holds_memory(call: Call) -> bool:
    return call.held > 0


def _has_grant(call: Call) -> bool:
    return call.granted > 0


def _runs_in(lane: CallLane | None, call: Call) -> bool:
    return call.lane is lane and not call.done


def _waits_for_thread(call: Call, now: float) -> bool:
    lane = call.lane
    if lane is None or call.awaits_client or now < call.sent_at + _THREAD_WAIT_SECONDS:
        return False
    return not lane.has_started(call) and not lane.is_late(now)
