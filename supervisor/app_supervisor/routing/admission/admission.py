"""Which calls an app takes, and how it refuses the rest."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator

from app_protos.errors import CallError
from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.calls.buffer import Buffer
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.calls.phases import CallPhase

HEADERS_LIMIT = 64 * 1024
_KEY_LIMIT = 4096
# Past this allowance, each refusal waits a moment. Clients that retry in a tight loop would otherwise
# take all of the front's time from the other apps.
_SAVED_REFUSALS = 1000
_REFUSALS_A_SECOND = 100
_FLOOD_PAUSE_SECONDS = (0.02, 0.1)


class Admission:
    def __init__(
        self,
        app: str,
        settings: AppSettings,
        buffer: Buffer,
        cut_caller: Callable[[], Call | None],
        places_lent_to: Callable[[Call], int],
    ) -> None:
        """`cut_caller` is called when all places are taken. It may cut a call that has one, and return it.

        `places_lent_to` says by how much to raise max_calls for a call.
        """
        self.use(settings)
        # How many places in max_calls are taken. A call keeps its place until all of its work has ended,
        # except for background tasks.
        self.taken = 0
        self._being_read: set[Call] = set()
        self.full_at = 0.0  # when a call was last refused for want of a place
        self.closed = ""  # why new calls are refused, if they are
        self._app = app
        self._buffer = buffer
        self._cut_caller = cut_caller
        self._places_lent_to = places_lent_to
        self._spent_until = -math.inf

    def use(self, settings: AppSettings) -> None:
        self.settings = settings
        # Copies for `admit`, since a pydantic model's attributes are slow.
        self._max_calls, self._surely_fits = settings.max_calls, min(HEADERS_LIMIT, settings.max_message)

    def admit(self, call: Call) -> CallError | None:
        """Give `call` a place and room for its request, or return the error with which to refuse it."""
        buffer, size = self._buffer, len(call.payload) + len(call.headers)
        is_in_doubt = (  # the full check would add 3% to a small call
            self.taken >= self._max_calls
            or size > self._surely_fits
            or size > buffer.limit - buffer.used
            or self.closed
            or call.key
        )
        if is_in_doubt and (error := self._why_not(call)):
            if size <= HEADERS_LIMIT:
                call.pause = self._pause_for_refusal(call.arrived)
            return error
        self.taken += 1
        call.has_place = True
        buffer.hold(call, size)
        return None

    def _why_not(self, call: Call) -> CallError | None:
        if len(call.headers) > HEADERS_LIMIT or len(call.key) > _KEY_LIMIT:
            return CallError(
                "too_large", f"headers may take {HEADERS_LIMIT} bytes, and a key {_KEY_LIMIT} characters"
            )
        size, settings = len(call.payload), self.settings
        if size > settings.max_message and call.request is None:  # a web request's limit is max_body
            return self.too_large()
        if error := self._buffer.check_room(size):
            return error
        if self.closed:
            return self.unavailable()
        while self.taken >= settings.max_calls + self._places_lent_to(call):
            if (cut := self._cut_caller()) is None:
                self.full_at = call.arrived
                return self.overloaded()
            self._being_read.discard(cut)
            self.free_place(cut)  # now, though its worker has yet to hear of the cut
        return None

    def free_place(self, call: Call) -> None:
        """Stop counting the call towards max_calls, unless its caller is still reading it."""
        if call.has_place and call not in self._being_read:
            call.has_place = False
            self.taken -= 1

    @contextlib.contextmanager
    def reading(self, call: Call) -> Iterator[None]:
        """A stream keeps its place in max_calls until it has been read, even if its worker has finished."""
        if not call.has_place:
            self.taken += 1
            call.has_place = True
        self._being_read.add(call)
        try:
            yield
        finally:
            self._being_read.discard(call)
            if call.phase in (CallPhase.BACKGROUND, CallPhase.OVER):
                self.free_place(call)

    def too_large(self) -> CallError:
        limit = self.settings.max_message
        return CallError("too_large", f"the payload is larger than max_message, {limit} bytes")

    def unavailable(self) -> CallError:
        return CallError("app_unavailable", f"{self._app} {self.closed}")

    def overloaded(self) -> CallError:
        return CallError("overloaded", f"{self._app} is at its max_calls of {self.settings.max_calls}")

    def _pause_for_refusal(self, now: float) -> float:
        """Count a refusal, and return the seconds by which to delay it: 0 unless refusals are flooding."""
        spent_until = max(self._spent_until, now - _SAVED_REFUSALS / _REFUSALS_A_SECOND)
        self._spent_until = min(now, spent_until + 1 / _REFUSALS_A_SECOND)
        return random.uniform(*_FLOOD_PAUSE_SECONDS) if self._spent_until == now else 0
