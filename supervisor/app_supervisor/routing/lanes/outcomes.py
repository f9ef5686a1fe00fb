"""Note how each call to one worker fares, for hang detection."""

import re
from collections import deque
from time import monotonic

from app_protos.formats import headers
from app_supervisor.detection.observations import Fate, SeenCall
from app_supervisor.detection.track_record import TrackRecord
from app_supervisor.routing.calls.call import Call, CallKind

WAITING, SUCCEEDED = Fate.WAITING, Fate.SUCCEEDED  # for the path of every call, as in `phases.py`

_LOSSES_KEPT = 256
_EVENTS = b"text/event-stream"
_LOGIN = re.compile(rb"log[-_]?[io]n|sign[-_]?[io]n|auth|\bsso\b", re.IGNORECASE)


def is_success(status: int, head: bytes, record: TrackRecord) -> bool:
    """Whether an HTTP reply shows that the work was done, and not that a session was missing."""
    if status < 300 or status == 304:
        return True
    if status >= 400 or record.gives_content:
        return False
    return not _LOGIN.search(dict(headers.unpack(head)).get(b"location", b""))


def is_open_stream(call: Call) -> bool:
    """Whether the call has begun a reply that may go quiet for long. A download may not."""
    if not call.began_at or not call.endpoint:
        return False
    is_download = call.kind is CallKind.HTTP and call.endpoint.record.streams_end
    return not is_download or bool(call.head and _EVENTS in call.head.headers)


def describe(call: Call, fate: Fate) -> SeenCall:
    assert call.endpoint
    record, times = call.endpoint.record, (call.arrived, call.sent_at)
    return SeenCall(
        call.number, record, *times, fate, call.configured_timeout, is_open_stream(call), call.awaits_client
    )


class Outcomes:
    def __init__(self, pid: int) -> None:
        self.lost: deque[SeenCall] = deque(maxlen=_LOSSES_KEPT)  # the keeper takes these
        self._pid = pid

    def note_item(self, call: Call) -> None:
        """A stream that is known to end can hang part-way, so its first item is not yet a success."""
        if call.fate is WAITING and call.endpoint:
            has_flowed = monotonic() - call.began_at > call.queue.settings.hang_timeout / 2
            if has_flowed or not call.endpoint.record.streams_end:
                self.note_reply(call)
        call.sent_at = monotonic()

    def note_end_of_stream(self, call: Call) -> None:
        if call.fate is WAITING:
            self.note_reply(call)
        if call.endpoint and not call.client_disconnect and call.kind is not CallKind.WEBSOCKET:
            call.endpoint.record.streams_end = True

    def note_reply(self, call: Call) -> None:
        if (endpoint := call.endpoint) is None or call.is_health_check:
            return
        record, head = endpoint.record, call.head
        if head is not None:
            if head.status < 300:
                record.gives_content = True
            elif not is_success(head.status, head.headers, record):
                self.note_error(call, head.status)
                return
        call.fate = SUCCEEDED
        now = record.succeeded_at[self._pid] = monotonic()
        if call.sent_at >= record.sampled_at:
            record.sample(now - call.sent_at, now)

    def note_late_success(self, call: Call) -> None:
        """Its work has finished, though too late for its caller."""
        if call.endpoint and not call.is_health_check:
            call.fate, call.endpoint.record.succeeded_at[self._pid] = SUCCEEDED, monotonic()

    def note_error(self, call: Call, status: int) -> None:
        """A prompt failure is no evidence of a stall."""
        is_fault = status >= 500 or status == 429
        if not (is_fault and self._note_loss(call, Fate.FAILED, call.queue.settings.hang_timeout / 20)):
            call.fate = Fate.DECLINED

    def note_given_up(self, call: Call) -> None:
        fate = Fate.LEFT
        if call.error and call.error.reason == "deadline_exceeded" and not call.client_disconnect:
            is_callers = (
                call.deadline.limit == call.timeout and call.deadline.limit != call.configured_timeout
            )
            fate = Fate.EXPIRED if is_callers else Fate.TIMED_OUT
        if not self._note_loss(call, fate, call.queue.settings.hang_timeout / 100):
            call.fate = Fate.DROPPED

    def _note_loss(self, call: Call, fate: Fate, least: float) -> bool:
        """Record a loss if the call had waited unusually long, and return whether it had."""
        if not call.endpoint or call.is_health_check or call.awaits_client:
            return False
        if monotonic() - call.sent_at <= max(call.endpoint.record.too_long, least):
            return False
        call.fate = fate
        self.lost.append(describe(call, fate))
        return True
