"""The calls that one worker holds, and what becomes of them when it dies."""

from time import monotonic
from typing import TYPE_CHECKING

from app_protos import link_pb2 as wire
from app_protos.errors import CallError
from app_protos.link import Link
from app_protos.link_pb2 import DATA, END, OPEN, Frame
from app_protos.report_pb2 import Handler, Manifest
from app_protos.slate import Slate
from app_supervisor.config.settings import AppSettings
from app_supervisor.reporting.figures import ASGI, Tally
from app_supervisor.routing.call import Call, Head

if TYPE_CHECKING:
    from app_supervisor.routing.route import Route

_LATE_SECONDS = 0.25


class Target:
    """What the front knows of one handler. An ASGI app is the handler with no name."""

    def __init__(self, handler: Handler, timeout: float, tally: Tally) -> None:
        self.streams = handler.streams
        self.idempotent = handler.idempotent
        self.encoding = handler.reply.encoding
        self.message_type = handler.reply.message_type
        self.timeout = timeout
        self.tally = tally


class Lane:
    """A call stays here, with its slot and its key, until nothing of it runs in the worker."""

    def __init__(
        self, route: "Route", link: Link, slate: Slate, manifest: Manifest, settings: AppSettings
    ) -> None:
        self.link = link
        self.slate = slate
        self.calls: dict[int, Call] = {}
        self.targets = {
            handler.name: Target(
                handler,
                settings.timeouts.get(handler.name, handler.timeout),
                route.figures.tally(handler.name or ASGI),
            )
            for handler in [*manifest.handlers, *([Handler()] if manifest.asgi else [])]
        }
        self.slots = slate.slots
        self._free: list[int] = []  # last in, first out, so that few of the slate's pages are touched
        self._route = route
        self._not_a_call, link.receiver = link.receiver, self._receive

    def is_late(self, now: float) -> bool:
        return now > self.slate.beat_due() + _LATE_SECONDS

    def has_started(self, call: Call) -> bool:
        return self.slate.answer(call.slot, call.number) is not None

    def send(self, call: Call) -> None:
        call.slot = self._free.pop() if self._free else len(self.calls)
        call.lane = self
        self.calls[call.number] = call
        frame = self.link.send(call.number, OPEN, call.payload)
        frame.slot = call.slot
        frame.deadline = call.deadline
        frame.until_first = call.until_first
        frame.size = call.window
        frame.headers = call.headers
        if call.request is None:
            frame.handler = call.handler
        else:
            frame.request.CopyFrom(call.request)
            frame.more_body = call.more_body
            if call.left:
                self.link.send(call.number, wire.DISCONNECT, call.left[1], status=call.left[0])

    def cancel(self, call: Call) -> None:
        call.stuck_since = monotonic()
        self.link.discard(call.number)
        self.link.send(call.number, wire.CANCEL)

    def save_calls(self) -> None:
        """The worker is dead: pass on what it never started, and deliver what it had answered."""
        for call in list(self.calls.values()):
            answer = self.slate.answer(call.slot, call.number)
            if answer is None:
                self._hand_back(call)
            elif answer and not call.done:
                frame = Frame.FromString(answer)
                self._answer(call, frame, frame.payload)

    def settle(self, how: str) -> None:
        """So is all that it started, and its last frames have been read."""
        for call in list(self.calls.values()):
            assert call.target
            if not call.done and not call.may_run_again:
                message = f"the call had started when its worker {how}"
                self._route.finish(call, CallError("worker_lost", message, retryable=call.target.idempotent))
            call.ran_before = True
            self._hand_back(call)
        self.link.receiver = self._not_a_call

    def _receive(self, frame: Frame, payload: bytes) -> None:
        call = self.calls.get(frame.call)
        if call is None:
            self._not_a_call(frame, payload)
            return
        kind = frame.kind
        if kind == END:
            if not call.done:
                self._answer(call, frame, payload)
            if frame.lingers:
                self._linger(call, frame.working)
            else:
                self._release(call)
        elif kind == wire.WITHDRAWN:
            self._hand_back(call)
        elif kind == wire.RELEASE:
            if frame.lingers:
                self._linger(call, working=False)
            elif call.done:  # if not, STOP cancelled it, and `settle` decides
                self._release(call)
        elif not call.done:
            self._carry_on(call, frame, payload)

    def _carry_on(self, call: Call, frame: Frame, payload: bytes) -> None:
        if frame.kind == DATA:
            if not call.began_at:
                self._route.began(call)
            if frame.status:
                call.head = Head(frame.status, frame.headers, frame.subprotocol)
            else:
                call.add_item(payload.decode() if frame.text else payload, len(payload))
        elif frame.kind == wire.CREDIT:
            call.credit += frame.size
            call.wake()
        elif frame.kind == wire.ASK:
            self._route.ask(call, frame.size)
        elif frame.kind == wire.PROGRESS:
            call.progress = payload
            if call.on_progress:
                call.on_progress(payload)

    def _answer(self, call: Call, frame: Frame, payload: bytes) -> None:
        if frame.HasField("failure"):
            failure = frame.failure
            error = CallError(failure.reason, failure.message, code=failure.code, retryable=failure.retryable)
            self._route.finish(call, error)
            return
        if call.request is not None and frame.status:
            if frame.status < 1000:
                call.head = Head(frame.status, frame.headers, "")
            else:
                call.close_code = frame.status
        call.reply = payload
        self._route.finish(call, None)

    def _linger(self, call: Call, working: bool) -> None:
        call.working = working and not call.stuck_since
        if not call.working:
            call.stuck_since = call.stuck_since or monotonic()

    def _release(self, call: Call) -> None:
        del self.calls[call.number]
        self._free.append(call.slot)
        call.lane = None
        self._route.vacated(call)

    def _hand_back(self, call: Call) -> None:
        self.link.discard(call.number)
        self._release(call)
        if not call.done:
            self._route.requeue(call)
