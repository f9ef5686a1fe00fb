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
        self, app: str, settings: AppSettings, buffer: Buffer, cut_caller: Callable[[], Call | None]
    ) -> None:
        """`cut_caller` is called when all places are taken. It may cut a call that has one, and return it."""
        self.settings = settings
        # The calls that count towards max_calls. Each does until all its work but background tasks has ended.
        self.places: set[Call] = set()
        self.being_read: set[Call] = set()  # these keep their places until their callers have read them
        self.full_at = 0.0  # when a call was last refused for want of a place
        self.closed = ""  # why new calls are refused, if they are
        self._app = app
        self._buffer = buffer
        self._cut_caller = cut_caller
        self._spent_until = -math.inf

    @property
    def taken(self) -> int:
        return len(self.places)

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
        while len(self.places) >= self.settings.max_calls + extra_places:
            if (cut := self._cut_caller()) is None:
                self.full_at = call.arrived
                return self.overloaded()
            self.places.discard(cut)  # now, though its worker has yet to hear of the cut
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
