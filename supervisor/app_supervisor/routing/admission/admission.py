"""Which calls an app takes, and how it refuses the rest."""

import math
import random
from collections.abc import Callable

from app_protos.errors import CallError
from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.calls.buffer import Buffer
from app_supervisor.routing.calls.call import Call

HEADERS_LIMIT = 64 * 1024
_KEY_LIMIT = 4096
# Past this allowance, each refusal waits a moment. Clients that retry in a tight loop would otherwise
# take all of the front's time from the other apps.
_SAVED_REFUSALS = 1000
_REFUSALS_A_SECOND = 100
_FLOOD_PAUSE_SECONDS = (0.02, 0.1)


class Admission:
    def __init__(
        self, app: str, settings: AppSettings, buffer: Buffer, free_place: Callable[[], bool]
    ) -> None:
        """`free_place` is called when all places are taken, and returns whether it freed one."""
        self.settings = settings
        # How many places in max_calls are taken. A call keeps its place until all of its work has ended,
        # except for background tasks.
        self.taken = 0
        self.full_at = 0.0  # when a call was last refused for want of a place
        self.closed = ""  # why new calls are refused, if they are
        self._app = app
        self._buffer = buffer
        self._free_place = free_place
        self._spent_until = -math.inf

    def why_not(self, call: Call, extra_places: int) -> CallError | None:
        """Return the error with which to refuse `call`, or None. `extra_places` raises max_calls for it."""
        if len(call.headers) > HEADERS_LIMIT or len(call.key) > _KEY_LIMIT:
            return CallError(
                "too_large", f"headers may take {HEADERS_LIMIT} bytes, and a key {_KEY_LIMIT} characters"
            )
        if error := (self._buffer.check_room if call.request else self.check_size)(len(call.payload)):
            return error
        if self.closed:
            return self.unavailable()
        while self.taken >= self.settings.max_calls + extra_places:
            if not self._free_place():
                self.full_at = call.arrived
                return self.overloaded()
        return None

    def check_size(self, size: int) -> CallError | None:
        """Return an error unless a payload of `size` bytes is within max_message and fits the buffer."""
        if size > self.settings.max_message:
            return CallError(
                "too_large", f"the payload is larger than max_message, {self.settings.max_message} bytes"
            )
        return self._buffer.check_room(size)

    def unavailable(self) -> CallError:
        return CallError("app_unavailable", f"{self._app} {self.closed}")

    def overloaded(self) -> CallError:
        return CallError("overloaded", f"{self._app} is at its max_calls of {self.settings.max_calls}")

    def pause_for_refusal(self, now: float) -> float:
        """Count a refusal, and return the seconds by which to delay it: 0 unless refusals are flooding."""
        spent_until = max(self._spent_until, now - _SAVED_REFUSALS / _REFUSALS_A_SECOND)
        self._spent_until = min(now, spent_until + 1 / _REFUSALS_A_SECOND)
        return random.uniform(*_FLOOD_PAUSE_SECONDS) if self._spent_until == now else 0
