"""The calls that one worker holds, and what becomes of them when it goes silent or dies."""

from collections.abc import Callable
from time import monotonic

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.link_pb2 import DATA, END, OPEN, Frame
from app_protos.transport.link import Link
from app_protos.transport.slate import Slate
from app_supervisor.detection.observations import Fate
from app_supervisor.routing.calls.call import ACTIVITY, SENT, Call, CallPhase, Head, Kind
from app_supervisor.routing.endpoints.catalog import Catalog
from app_supervisor.routing.lanes.outcomes import WAITING, Outcomes, is_success

_LATE_SECONDS = 0.25
_BUSY_BEAT_SECONDS = 0.1  # a worker beats this often once it has a call
_NO_SLOT = -1
_WITHHELD = (
    "the app's worker had stopped finishing such calls, so this one ran in a fresh worker, which turned it "
    "down, perhaps only for want of the old one's state"
)


class Lane:
    """The calls that were sent to one worker. Each stays, and keeps its key, until all its work ends."""

    def __init__(self, pid: int, link: Link, slate: Slate, catalog: Catalog) -> None:
        self.pid = pid
        self.link = link
        self.slate = slate
        self.catalog = catalog
        self.calls: dict[int, Call] = {}
        self.load = 0  # calls that have a slot: all but background tasks
        self.sent_at = 0.0
        self.outcomes = Outcomes(pid)
        # This worker may lack an app's sessions, so the callers of these calls are to see only successes.
        self.screened: set[int] = set()
        self.declined: set[int] = set()  # screened calls that go on to another worker, once this one lets go
        self.on_fewer: Callable[[], None] | None = None  # called when a call is stranded or leaves the lane
        self._free: list[int] = []  # free slots; reused last in, first out, to touch few of the slate's pages
        self._retired = False
        self._stops_new_calls = False  # the slate forbids the worker to start calls
        self._recalled: set[int] = set()  # calls that were taken back, and that the worker may still have
        self._idle_beat = 0.0  # the beat that was due when the idle worker was last given a call
        self._woken_at = 0.0
        self._not_a_call, link.receiver = link.receiver, self._receive

    def is_late(self, now: float) -> bool:
        """Whether the worker's heartbeat is overdue, which suggests that its loop is blocked."""
        due = self.slate.beat_due()
        if due == self._idle_beat:  # no beat since that call, so expect one at a busy worker's interval
            due = min(due, self._woken_at + _BUSY_BEAT_SECONDS)
        return now > due + _LATE_SECONDS

    def is_open(self, now: float) -> bool:
        """Whether to send new calls here. Those sent to a blocked loop would only have to be taken back."""
        return not self._stops_new_calls and self.load < self.slate.slots and not self.is_late(now)

    def has_started(self, call: Call) -> bool:
        return call.slot == _NO_SLOT or self.slate.answer(call.slot, call.number) is not None

    def labels(self, call: Call) -> bytes:
        return b"" if call.slot == _NO_SLOT else self.slate.labels(call.slot, call.number)

    def send(self, call: Call, now: float) -> None:
        if not self.load and (due := self.slate.beat_due()) != self._idle_beat:
            self._idle_beat, self._woken_at = due, now
        call.slot = self._free.pop() if self._free else self.load
        call.lane = self
        call.phase, call.fate = SENT, WAITING
        call.sent_at = self.sent_at = now
        self.load += 1
        self.calls[call.number] = call
        frame = self.link.send(call.number, OPEN, call.payload)
        frame.slot = call.slot
        frame.deadline = call.deadline
        frame.until_first = call.until_first
        frame.size = call.window
        frame.headers = call.headers
        if call.request is None:
            frame.handler = call.handler
            if call.rpc is not None:
                frame.rpc.CopyFrom(call.rpc)
                if call.timeout:
                    frame.rpc.deadline = call.deadline
            elif call.kind is ACTIVITY:
                frame.activity = True
        else:
            frame.request = call.request.pack()
        if call.more_body:
            frame.more_body = True
        if call.client_disconnect:
            self.link.send(
                call.number, wire.DISCONNECT, call.client_disconnect[1], status=call.client_disconnect[0]
            )

    def cancel(self, call: Call) -> None:
        if call.fate is WAITING or call.began_at:
            self.outcomes.note_given_up(call)
        self.link.discard(call.number)
        self.link.send(call.number, wire.CANCEL)
        self._strand(call)

    def stop_screening(self) -> None:
        """The worker has taken over, so its refusals are the app's own."""
        self.screened &= self.declined

    # Getting calls back.

    def retire(self) -> None:
        """Tell the worker to start no more calls, and to hand back those that wait for a thread."""
        if not self._retired:
            self._retired = self._stops_new_calls = True
            self.slate.stop_new_calls()
            self.link.send(0, wire.DRAIN)

    def withdraw_if_queued(self, call: Call) -> None:
        """Ask for a stalled call back if it has not started, or else free its payload if it can't rerun."""
        if call.done or call.fate is not WAITING:
            return
        if not self.has_started(call):
            self.outcomes.note_given_up(call)
            self.link.send(call.number, wire.DRAIN)
        elif not call.may_run_again:
            call.drop_payload()

    def recall_if_late(self, now: float, has_alternative: bool) -> None:
        """Take back the calls that a blocked loop has not started. Call this on every check.

        It takes two checks, so as not to race the worker: the first bars it from starting calls, and the
        second reads which ones it had already started.
        """
        if not self.is_late(now):
            if self._stops_new_calls and not self._retired and not self._recalled:
                self._stops_new_calls = False
                self.slate.allow_new_calls()
        elif self._stops_new_calls:
            self._deliver_saved_answers()
            for call in [call for call in self.calls.values() if not self.has_started(call)]:
                self._recalled.add(call.number)
                self._hand_back(call)
                self.link.send(call.number, wire.CANCEL)
        elif has_alternative and not all(map(self.has_started, self.calls.values())):
            self._stops_new_calls = True
            self.slate.stop_new_calls()

    def requeue_unstarted(self) -> None:
        """After the worker's death, requeue the calls that it never started and deliver its saved answers."""
        self._retired = self._stops_new_calls = True
        self._deliver_saved_answers()
        for call in [call for call in self.calls.values() if not self.has_started(call)]:
            self._hand_back(call)

    def _deliver_saved_answers(self) -> None:
        """Answer the calls whose replies are on the slate, but never left the worker."""
        for call in list(self.calls.values()):
            if not call.done and (answer := self.slate.answer(call.slot, call.number)):
                frame = Frame.FromString(answer)
                call.queue.free_place(call)
                self._answer(call, frame, frame.payload)

    def fail_started(self, how: str) -> None:
        """Fail or retry the calls that the dead worker had started. Its descendants must be dead too."""
        for call in list(self.calls.values()):
            assert call.endpoint
            if (
                call.client_disconnect and call.request and not call.done
            ):  # nobody is there to be told of a failure
                call.queue.finish(call, CallError("cancelled", "its client had gone"))
            elif not call.done and not call.may_run_again:
                message = f"the call had started when its worker {how}"
                call.queue.finish(call, CallError("worker_lost", message, retryable=call.endpoint.idempotent))
            call.ran_before = True
            self._hand_back(call)
        self.link.receiver = self._not_a_call
        for record in self.catalog.records.values():
            record.succeeded_at.pop(self.pid, None)

    # Frames from the worker.

    def _receive(self, frame: Frame, payload: bytes) -> None:
        call = self.calls.get(frame.call)
        kind = frame.kind
        if call is None:
            if self._recalled and kind in (wire.WITHDRAWN, wire.RELEASE):
                self._recalled.discard(frame.call)
            self._not_a_call(frame, payload)
        elif self.screened and call.number in self.screened and self._screen(call, frame):
            pass
        elif kind == END:
            lingers = frame.lingers
            if not call.done:
                # Free the place first, since the caller may call again at once.
                if not lingers or frame.working:
                    call.queue.free_place(call)
                self._answer(call, frame, payload)
            if not lingers:
                self._release(call)
            elif frame.working and call.phase is SENT:
                self._move_to_background(call)
            else:
                self._strand(call)
        elif kind == wire.WITHDRAWN:
            self._hand_back(call)
        elif kind == wire.RELEASE:
            if frame.lingers:
                self._strand(call)
            elif call.done:  # an unanswered call was cancelled by STOP, and is left to `settle`
                if frame.completed:  # the work finished, though too late for its caller, so it is progress
                    self.outcomes.note_late_success(call)
                self._release(call)
        elif not call.done:
            self._carry_on(call, frame, payload)

    def _carry_on(self, call: Call, frame: Frame, payload: bytes) -> None:
        if frame.kind == DATA:
            if frame.status and call.kind is Kind.RPC:
                if call.on_head and frame.status == 200:
                    call.on_head(frame.headers)
                if not (call.endpoint and call.endpoint.streams):  # its one reply is still to come
                    return
            elif frame.status:
                call.head = Head(frame.status, frame.headers, frame.subprotocol)
            if not call.began_at:
                call.queue.on_first_item(call)
            if not frame.status:
                self.outcomes.note_item(call)
                call.add_item(payload.decode() if frame.text else payload, len(payload))
        elif frame.kind == wire.CREDIT:
            call.credit += frame.size
            call.wake()
        elif frame.kind == wire.ASK:
            if call.fate is WAITING:  # the reply is ready, so any further wait is the front's doing
                self.outcomes.note_reply(call)
            call.queue.buffer.ask(call, frame.size)
        elif frame.kind == wire.PROGRESS:
            call.progress, call.sent_at = payload, monotonic()
            if call.on_progress:
                call.on_progress(payload)

    def _answer(self, call: Call, frame: Frame, payload: bytes) -> None:
        if call.rpc is not None and frame.status:
            call.trailers = frame.headers
        if frame.HasField("failure"):
            failure = frame.failure
            error = CallError(failure.reason, failure.message, code=failure.code, retryable=failure.retryable)
            error.details = failure.details
            if call.fate is WAITING:
                self.outcomes.note_error(call, error.http_status)
            call.queue.finish(call, error)
            return
        if (status := frame.status if call.request is not None else 0) >= 1000:
            call.close_code = status
        elif status:
            call.head = Head(status, frame.headers, "")
        if call.client_disconnect and call.request and not status and not frame.completed:
            self.outcomes.note_given_up(call)  # the app dropped it when its client left, as Django does
        elif not call.close_code or call.began_at:
            self.outcomes.note_end(call)
        else:
            self.outcomes.note_error(call, 403)  # a WebSocket that was closed before it was accepted
        call.reply = payload
        call.queue.finish(call, None)

    def _screen(self, call: Call, frame: Frame) -> bool:
        """Keep a trial's refusal from its caller. Returns whether `frame` has been dealt with."""
        if call.done:
            return False
        if call.number not in self.declined:
            if call.began_at or call.client_disconnect or not _is_refusal(call, frame):
                return False
            may_resend = _may_resend(call)
            if not may_resend:
                call.fate = Fate.WITHHELD
                call.queue.finish(call, CallError("worker_lost", _WITHHELD))
            if frame.kind != END:
                self.link.send(call.number, wire.CANCEL)
            if not may_resend:
                return False
            self.declined.add(call.number)
        if frame.kind in (END, wire.RELEASE) and not frame.lingers:
            call.ran_before = True
            self._hand_back(call)
        return True

    # A call's last phases.

    def _move_to_background(self, call: Call) -> None:
        call.phase = CallPhase.BACKGROUND
        self._free_slot(call)

    def _strand(self, call: Call) -> None:
        call.phase = CallPhase.STRANDED
        call.stranded_at = call.stranded_at or monotonic()
        if self.on_fewer:
            self.on_fewer()

    def _free_slot(self, call: Call) -> None:
        if call.slot != _NO_SLOT:
            self._free.append(call.slot)
            self.load -= 1
            call.slot = _NO_SLOT

    def _release(self, call: Call) -> None:
        del self.calls[call.number]
        if self.screened:
            self.screened.discard(call.number)
        self._free_slot(call)
        call.lane = None
        call.queue.on_left_worker(call)
        if self.on_fewer:
            self.on_fewer()

    def _hand_back(self, call: Call) -> None:
        self.link.discard(call.number)
        self._release(call)
        if not call.done:
            call.queue.requeue(call)


def _is_refusal(call: Call, frame: Frame) -> bool:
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
