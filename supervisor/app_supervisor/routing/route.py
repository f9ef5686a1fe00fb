"""One app's calls, from admission to answer. Each gets exactly one answer, through `finish`."""

import asyncio
import math
import random
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import unquote

from app_protos.errors import CallError, shorten
from app_protos.link_pb2 import GRANT
from app_supervisor.config.settings import AppSettings
from app_supervisor.reporting.figures import UNKNOWN, Figures
from app_supervisor.routing.call import Call
from app_supervisor.routing.keys import Keys
from app_supervisor.routing.lane import Lane, Target

if TYPE_CHECKING:
    from app_supervisor.reporting.spans import Spans

HEADERS_LIMIT = 64 * 1024
_KEY_LIMIT = 4096
# A timer for each call is costly, and most calls never need theirs. `tick` sets those that are near.
_NEAR_SECONDS = 0.3
# Past this allowance, each refusal waits a moment. Clients that retry in a tight loop would otherwise
# take all of the front's time from the other apps.
_SAVED_REFUSALS = 1000
_REFUSALS_A_SECOND = 100
_FLOOD_PAUSE_SECONDS = (0.02, 0.1)
_DID_NOT_RUN = {"app_unavailable", "unknown_handler", "invalid_request"}


class Route:
    def __init__(
        self, name: str, settings: AppSettings, on_demand: Callable[[], None], spans: "Spans | None"
    ) -> None:
        self.name = name
        self.settings = settings
        self.figures = Figures()
        self.calls: dict[int, Call] = {}  # all that have no answer yet
        self.keys = Keys()
        self.buffered = 0
        self.targets: dict[str, Target] | None = None  # as the last worker had them
        self.last_active = monotonic()
        self.closed = ""  # why new calls are refused, while those already admitted go on
        self.hold_until = 0.0  # calls wait for a replacement, though the lane would take them
        self._lane: Lane | None = None
        self._refusal = ""
        self._waiting: dict[int, Call] = {}
        self._asking: dict[Call, int] = {}
        self._granted = 0
        self._spent_until = -math.inf
        self._on_demand = on_demand
        self._spans = spans

    def serve(self, lane: Lane | None, refusal: str) -> None:
        """With no lane, calls wait for one, unless `refusal` says why none is coming."""
        self._lane, self._refusal = lane, refusal
        if lane:
            self.targets = lane.targets
        if refusal:
            for call in [call for call in self.calls.values() if not call.lane]:
                self._abandon(call, self._unavailable())
        self._dispatch()

    def tick(self, now: float) -> None:
        self._dispatch()
        for call in self.calls.values():
            if 0 < call.deadline < now + _NEAR_SECONDS:
                self._set_timer(call)

    # On the way in.

    def submit(self, call: Call) -> None:
        """Never raises or waits: a refusal is the call's answer."""
        call.route = self
        if self._spans and not call.probe:
            self._spans.start(call, self.name)
        settings, size = self.settings, len(call.payload) + len(call.headers)
        self.calls[call.number] = call
        if (
            len(self.calls) > settings.max_calls
            or size > min(HEADERS_LIMIT, settings.max_message, settings.max_buffered - self.buffered)
            or self._refusal
            or self.closed
            or call.key
        ) and (error := self._why_not(call)):
            if size <= HEADERS_LIMIT and self._is_flooded(call.arrived):
                call.pause = random.uniform(*_FLOOD_PAUSE_SECONDS)
            self.finish(call, error)
            return
        call.held = size
        self.buffered += size
        if call.key and not self.keys.take(call):
            self._aim(call, self.targets)
        elif not self._waiting and (lane := self._open_lane(call.arrived)):
            self._send(call, lane)
        else:
            self._aim(call, self.targets)
            self.requeue(call)

    def _is_flooded(self, now: float) -> bool:
        """Counts one more refusal against the allowance."""
        spent_until = max(self._spent_until, now - _SAVED_REFUSALS / _REFUSALS_A_SECOND)
        self._spent_until = min(now, spent_until + 1 / _REFUSALS_A_SECOND)
        return self._spent_until == now

    def refuse(self, call: Call, error: CallError) -> None:
        """In place of `submit`, for a call that its door would not finish reading."""
        call.route = self
        self.calls[call.number] = call
        self.finish(call, error)

    def check_size(self, size: int, held: int = 0) -> CallError | None:
        """Whether a payload of `size` bytes fits, of which `held` are on the account already."""
        if size > self.settings.max_message:
            return CallError(
                "too_large", f"the payload is larger than max_message, {self.settings.max_message} bytes"
            )
        return self._check_room(size - held)

    def _check_room(self, size: int) -> CallError | None:
        if self.buffered + size > self.settings.max_buffered:
            return CallError(
                "overloaded", f"{self.name} is at its max_buffered of {self.settings.max_buffered} bytes"
            )
        return None

    def _why_not(self, call: Call) -> CallError | None:
        if len(call.headers) > HEADERS_LIMIT or len(call.key) > _KEY_LIMIT:
            return CallError(
                "too_large", f"headers may take {HEADERS_LIMIT} bytes, and a key {_KEY_LIMIT} characters"
            )
        if error := (self._check_room if call.request else self.check_size)(len(call.payload)):
            return error
        if self._refusal or self.closed:
            return self._unavailable()
        if len(self.calls) > self.settings.max_calls:
            return CallError("overloaded", f"{self.name} is at its max_calls of {self.settings.max_calls}")
        return None

    def _unavailable(self) -> CallError:
        return CallError("app_unavailable", f"{self.name} {self.closed or self._refusal}")

    def requeue(self, call: Call) -> None:
        """Have a call wait for a worker. It has its key, if it has one."""
        if call.granted:
            self.release_bytes(call, call.granted, call.granted)
        self._asking.pop(call, None)
        call.stuck_since = 0
        if self._refusal:
            self._abandon(call, self._unavailable())
        elif call.deadline <= monotonic():
            self._abandon(call, self._too_late(call))
        else:
            self._waiting[call.number] = call
            self._dispatch()
            if not self._lane:
                self._on_demand()

    def _open_lane(self, now: float) -> Lane | None:
        """A call that is sent to a blocked loop can't be had back until it wakes or dies, so none is."""
        lane = self._lane
        if lane is None or lane.is_late(now) or now < self.hold_until or len(lane.calls) >= lane.slots:
            return None
        return lane

    def _dispatch(self) -> None:
        if self._waiting and (lane := self._open_lane(monotonic())):
            # Oldest first. Sending one can fail it, and so come back here with the next for its key.
            for number in sorted(self._waiting):
                if len(lane.calls) < lane.slots and (call := self._waiting.pop(number, None)):
                    self._send(call, lane)

    def _send(self, call: Call, lane: Lane) -> None:
        target = self._aim(call, lane.targets)
        if call.probe:
            self.finish(call, None)
        elif target is None:
            what = f"handler {shorten(call.handler, 100)!r}" if call.request is None else "ASGI app"
            self._abandon(call, CallError("unknown_handler", f"{self.name} has no {what}"))
        elif target.streams and not call.takes_stream:
            self._abandon(
                call, CallError("invalid_request", f"{call.handler} is a stream; call it with Stream")
            )
        else:
            # Shares that shrink as calls add up, so that all the windows together fit max_buffered.
            share = (self.settings.max_buffered - self.buffered) // (8 * len(self.calls) + 8)
            call.window = 1 << 20 if share > 1 << 20 else max(share, 16 << 10)
            lane.send(call)

    # Deadlines.

    def _aim(self, call: Call, targets: dict[str, Target] | None) -> Target | None:
        """Find the call's handler, and with that its deadline."""
        target = targets.get(call.handler) if targets and (call.handler or call.request) else None
        own = self._path_timeout(call) if call.request else target.timeout if target else 0
        limit = min(call.timeout, own) if call.timeout and own else call.timeout or own
        call.target = target
        call.until_first = not limit or call.request is not None
        call.limit = limit = limit or self.settings.timeout
        call.deadline = call.arrived + limit
        if limit < _NEAR_SECONDS or call.timer:
            self._set_timer(call, again=True)
        return target

    def _path_timeout(self, call: Call) -> float:
        assert call.request
        if not (timeouts := self.settings.timeouts):
            return 0
        path = unquote(call.request.raw_path.decode("latin-1")).removeprefix(call.request.root_path)
        prefixes = [prefix for prefix in timeouts if prefix.startswith("/") and path.startswith(prefix)]
        return timeouts[max(prefixes, key=len)] if prefixes else 0

    def _set_timer(self, call: Call, again: bool = False) -> None:
        if call.timer and again:
            call.timer.cancel()
        if again or not call.timer:
            delay = max(0.001, call.deadline - monotonic())
            call.timer = asyncio.get_running_loop().call_later(delay, self._expire, call)

    def _expire(self, call: Call) -> None:
        call.timer = None
        if 0 < call.deadline <= monotonic():
            self._abandon(call, self._too_late(call))
        elif call.deadline:  # an upload has moved it, or the timer was early
            self._set_timer(call)

    def _too_late(self, call: Call) -> CallError:
        if call.limit == call.timeout:
            whose = "the caller's timeout"
        elif call.handler in self.settings.timeouts or (call.request and self._path_timeout(call)):
            whose = "its `timeouts` entry"
        else:
            whose = "the app's default timeout" if call.until_first else "the handler's timeout"
        waiting = "" if call.lane else " while the call waited for its key or for a worker"
        message = f"{whose} of {call.limit:.3g} s passed{waiting}"
        return CallError("deadline_exceeded", message, retryable=bool(call.target and call.target.idempotent))

    # On the way out.

    def began(self, call: Call) -> None:
        """Its first item has come, so it will never be sent again."""
        call.began_at = monotonic()
        self.release_bytes(call, len(call.payload))
        call.payload = b""
        if call.until_first:
            call.deadline = 0
        call.wake()

    def finish(self, call: Call, error: CallError | None) -> None:
        call.done = True
        del self.calls[call.number]
        if call.timer:
            call.timer.cancel()
        code = "ok"
        if error:
            if call.ran_before and error.reason in _DID_NOT_RUN:
                message = (
                    f"the call had started when its worker was lost, and can't run again: {error.message}"
                )
                error = CallError("worker_lost", message, retryable=True)
            error.call_id, call.error, code = call.call_id, error, error.reason
        elif call.head and call.head.status >= 500:
            code = "server_error"
        if call.held:  # the reply takes the request's place on the account
            change = (len(call.reply) if len(call.reply) <= call.window else 0) - len(call.payload)
            call.held += change
            self.buffered += change
        call.payload = b""
        self.last_active = now = monotonic()
        if self._asking:
            self._asking.pop(call, None)
        if error or not call.probe:
            target = call.target or (self.targets or {}).get(call.handler)
            tally = target.tally if target else self.figures.tally(UNKNOWN)
            tally.add(code, (call.began_at or now) - call.arrived)
        if call.span and self._spans:
            self._spans.end(call, code)
        call.wake()

    def cancel(self, call: Call, error: CallError | None = None) -> None:
        if not call.done:
            # A client that keeps the deadline too may hang up a moment before the timer here fires.
            expired = 0 < call.deadline < monotonic() + min(0.05, call.limit / 10)
            self._abandon(
                call, error or (self._too_late(call) if expired else CallError("cancelled", "cancelled"))
            )

    def _abandon(self, call: Call, error: CallError) -> None:
        if call.done:
            return
        self.finish(call, error)
        if call.lane:
            call.lane.cancel(call)
        else:
            self._waiting.pop(call.number, None)
            self.vacated(call)

    def vacated(self, call: Call) -> None:
        """Nothing of the call runs anywhere."""
        if call.key and call.done:
            self.keys.leave(call, self.requeue)
        if self._waiting:
            self._dispatch()

    # Payloads larger than their call's window.

    def ask(self, call: Call, size: int) -> None:
        self._asking[call] = size
        self._grant()

    def release_bytes(self, call: Call, size: int, granted: int = 0) -> None:
        call.held -= size
        self.buffered -= size
        if granted:
            call.granted -= granted
            self._granted -= granted
        if self._asking:
            self._grant()

    def _grant(self) -> None:
        """One at a time may always go, or requests that fill the buffer could never be answered."""
        for call, size in list(self._asking.items()):
            if call.lane and not call.granted and not (self._granted and self._check_room(size)):
                del self._asking[call]
                call.granted = size
                call.held += size
                self._granted += size
                self.buffered += size
                call.lane.link.send(call.number, GRANT)
