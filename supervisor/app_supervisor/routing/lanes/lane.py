"""The calls that one worker holds, and what becomes of them when it goes silent or dies."""

from collections.abc import Callable
from time import monotonic
from typing import Literal

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.transport.link import Link
from app_protos.transport.slate import Slate
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.calls.phases import ANSWERED, SENT, CallPhase
from app_supervisor.routing.endpoints.catalog import Catalog
from app_supervisor.routing.lanes import frames
from app_supervisor.routing.lanes.outcomes import WAITING, Outcomes
from app_supervisor.routing.lanes.screening import Screen

_LATE_SECONDS = 0.25
_BUSY_BEAT_SECONDS = 0.1  # a worker beats this often once it has a call
_NO_SLOT = -1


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
        self.screen = Screen(link, self._hand_back)
        self.on_fewer: Callable[[], None] | None = None  # called when a call is stranded or leaves the lane
        self._free: list[int] = []  # free slots; reused last in, first out, to touch few of the slate's pages
        # Whether the slate lets the worker start calls. It is paused while a blocked loop's are taken back.
        self._intake: Literal["open", "paused", "retired"] = "open"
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
        return self._intake == "open" and self.load < self.slate.slots and not self.is_late(now)

    def has_started(self, call: Call) -> bool:
        return call.slot == _NO_SLOT or self.slate.answer(call.slot, call.number) is not None

    def labels(self, call: Call) -> bytes:
        return b"" if call.slot == _NO_SLOT else self.slate.labels(call.slot, call.number)

    def send(self, call: Call, now: float) -> None:
        if not self.load and (due := self.slate.beat_due()) != self._idle_beat:
            self._idle_beat, self._woken_at = due, now
        call.slot = self._free.pop() if self._free else self.load
        call.lane = self
        call.enter(SENT)
        call.fate = WAITING
        call.sent_at = self.sent_at = now
        self.load += 1
        self.calls[call.number] = call
        frames.send_open(self.link, call)

    def cancel(self, call: Call) -> None:
        if call.fate is WAITING or call.began_at:
            self.outcomes.note_given_up(call)
        self.link.discard(call.number)
        self.link.send(call.number, wire.CANCEL)
        self._strand(call)

    # Getting calls back.

    def retire(self) -> None:
        """Tell the worker to start no more calls, and to hand back those that wait for a thread."""
        if self._intake != "retired":
            self._intake = "retired"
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

        It takes two checks, so as not to race the worker: the first stops it from starting calls, and the
        second reads which ones it had already started.
        """
        if not self.is_late(now):
            if self._intake == "paused" and not self._recalled:
                self._intake = "open"
                self.slate.allow_new_calls()
        elif self._intake != "open":
            self._deliver_saved_answers()
            for call in [call for call in self.calls.values() if not self.has_started(call)]:
                self._recalled.add(call.number)
                self._hand_back(call)
                self.link.send(call.number, wire.CANCEL)
        elif has_alternative and not all(map(self.has_started, self.calls.values())):
            self._intake = "paused"
            self.slate.stop_new_calls()

    def requeue_unstarted(self) -> None:
        """After the worker's death, requeue the calls that it never started and deliver its saved answers."""
        self._intake = "retired"
        self._deliver_saved_answers()
        for call in [call for call in self.calls.values() if not self.has_started(call)]:
            self._hand_back(call)

    def _deliver_saved_answers(self) -> None:
        """Answer the calls whose replies are on the slate, but never left the worker."""
        for call in list(self.calls.values()):
            if not call.done and (answer := self.slate.answer(call.slot, call.number)):
                frame = wire.Frame.FromString(answer)
                if not self.screen.hides(call, frame):
                    call.queue.free_place(call)
                    frames.read_end(call, frame, frame.payload, self.outcomes)

    def fail_started(self, how: str) -> None:
        """Fail or retry the calls that the dead worker had started. Its descendants must be dead too."""
        for call in list(self.calls.values()):
            assert call.endpoint
            if call.client_disconnect and call.request and not call.done:  # nobody is left to tell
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

    def _receive(self, frame: wire.Frame, payload: bytes) -> None:
        kind = frame.kind
        if (call := self.calls.get(frame.call)) is None:
            if kind in (wire.WITHDRAWN, wire.RELEASE):
                self._recalled.discard(frame.call)
            self._not_a_call(frame, payload)
            return
        if self.screen.calls and self.screen.hides(call, frame):
            self.screen.withhold(call, frame)
            if call.number in self.screen.declined:
                return
        if kind == wire.END:
            self._on_end(call, frame, payload)
        elif kind == wire.WITHDRAWN:
            self._hand_back(call)
        elif kind == wire.RELEASE:
            self._on_release(call, frame)
        elif not call.done:
            frames.read_part(call, frame, payload, self.outcomes)

    def _on_end(self, call: Call, frame: wire.Frame, payload: bytes) -> None:
        lingers = frame.lingers
        if not call.done:
            if not lingers or frame.working:  # free the place first, since the caller may call again at once
                call.queue.free_place(call)
            frames.read_end(call, frame, payload, self.outcomes)
        if not lingers:
            self._release(call)
        elif frame.working and call.phase is ANSWERED:
            call.enter(CallPhase.BACKGROUND)
            self._free_slot(call)
        else:
            self._strand(call)

    def _on_release(self, call: Call, frame: wire.Frame) -> None:
        if frame.lingers:
            self._strand(call)
        elif call.done:  # an unanswered call was cancelled by STOP, and is left to `fail_started`
            if frame.completed:  # the work finished, though too late for its caller, so it is progress
                self.outcomes.note_late_success(call)
            self._release(call)

    # A call's last phases.

    def _strand(self, call: Call) -> None:
        call.enter(CallPhase.STRANDED if call.done else CallPhase.INTERRUPTED)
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
        if self.screen.calls:
            self.screen.calls.discard(call.number)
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
