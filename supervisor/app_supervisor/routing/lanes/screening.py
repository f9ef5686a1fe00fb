"""Keep a trial's refusals from their callers.

A fresh worker lacks the old one's sessions, so it may turn down a call that the app would have served. Such a
call goes on to another worker if it is safe to repeat, and otherwise fails with worker_lost.
"""

from collections.abc import Callable

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.transport.link import Link
from app_supervisor.detection.observations import Fate
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.lanes.outcomes import is_success

_WITHHELD = (
    "the app's worker had stopped finishing such calls, so this one ran in a fresh worker, which turned it "
    "down, perhaps only for want of the old one's state"
)


class Screen:
    """The screened calls of one lane, by number."""

    def __init__(self, link: Link, hand_back: Callable[[Call], None]) -> None:
        self.calls: set[int] = set()
        self.declined: set[int] = set()  # these go on to another worker, once this one lets go
        self._link = link
        self._hand_back = hand_back

    def stop(self) -> None:
        """The worker has taken over, so its refusals are the app's own."""
        self.calls &= self.declined

    def hides(self, call: Call, frame: wire.Frame) -> bool:
        """Whether `frame` is a refusal that the caller must not see, or follows one."""
        if call.number not in self.calls or call.done:
            return False
        if call.number in self.declined:
            return True
        return not (call.began_at or call.client_disconnect) and _is_refusal(call, frame)

    def withhold(self, call: Call, frame: wire.Frame) -> None:
        """Deal with a frame that the screen `hides`. The call is either answered, or declined."""
        if call.number not in self.declined:
            if _may_resend(call):
                self.declined.add(call.number)
            else:
                call.fate = Fate.WITHHELD
                call.queue.finish(call, CallError("worker_lost", _WITHHELD))
            if frame.kind != wire.END:
                self._link.send(call.number, wire.CANCEL)
        if not call.done and frame.kind in (wire.END, wire.RELEASE) and not frame.lingers:
            call.ran_before = True
            self._hand_back(call)


def _is_refusal(call: Call, frame: wire.Frame) -> bool:
    if frame.HasField("failure"):
        return True
    if call.request is None or not frame.status or not call.endpoint:
        return False
    return not is_success(frame.status, frame.headers, call.endpoint.record)


def _may_resend(call: Call) -> bool:
    """HTTP lets a GET or HEAD be repeated, and a WebSocket's handshake is a GET."""
    if call.more_body or call.credit or call.rpc is not None:
        return False
    return call.may_run_again if call.request is None else call.request.method in ("GET", "HEAD", "")
