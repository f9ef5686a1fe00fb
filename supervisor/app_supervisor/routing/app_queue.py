"""One app's calls, from admission to answer. Each gets exactly one answer, through `finish`."""

import asyncio
import math
from collections.abc import Callable, Sequence
from time import monotonic

from app_protos.errors import DID_NOT_RUN, CallError, shorten
from app_protos.report_pb2 import Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.admission.admission import Admission
from app_supervisor.routing.admission.keys import Keys
from app_supervisor.routing.admission.locks import Locks
from app_supervisor.routing.admission.silent_callers import SilentCallers
from app_supervisor.routing.calls import deadlines
from app_supervisor.routing.calls.buffer import Buffer
from app_supervisor.routing.calls.call import PROBE, Call, CallKind
from app_supervisor.routing.calls.observer import Observer
from app_supervisor.routing.calls.phases import ANSWERED, OVER, CallPhase
from app_supervisor.routing.endpoints.catalog import Catalog
from app_supervisor.routing.endpoints.paths import UNKNOWN
from app_supervisor.routing.figures import Figures
from app_supervisor.routing.lanes.dispatch import Dispatcher, Split
from app_supervisor.routing.lanes.lane import Lane


class AppQueue:
    """The path of one app's calls. It outlives the app's workers, whose lanes the keeper swaps in `serve`."""

    def __init__(
        self,
        name: str,
        settings: AppSettings,
        on_demand: Callable[[], None] = lambda: None,
        observers: Sequence[Observer] = (),
        locks: Locks | None = None,
    ) -> None:
        """`on_demand` is called when a call waits, and there is no worker."""
        self.name = name
        self.settings = settings
        self.timeout = settings.timeout  # every call reads it, and a pydantic model's attributes are slow
        self.figures = Figures()
        self.calls: dict[int, Call] = {}  # the unanswered calls, by number
        self.keys = Keys(name, locks)
        self.buffer = Buffer(name, settings.max_buffered)
        self.silent_callers = SilentCallers(self.calls, self.buffer)
        self.buffer.on_shortage = self.silent_callers.free_memory
        self.dispatcher = Dispatcher(self._send_from_queue, self._refuse_if_full)
        self.dispatcher.by_client = settings.affinity == "client"
        self.admission = Admission(
            name, settings, self.buffer, self.silent_callers.cut_for_place, self.dispatcher.places_lent_to
        )
        self.free_place, self.reading = self.admission.free_place, self.admission.reading
        self.catalog: Catalog | None = None  # the newest worker's; None until one has started
        # For each prefix in `static`, the folder of the release in force, and then a canary's.
        self.static_folders: dict[str, list[str]] = {
            prefix: [path] for prefix, path in settings.static.items()
        }
        self.last_active = monotonic()
        self.cannot_poll = False  # Temporal's door sets this while it fails to connect
        # Slow calls' watcher sets these. It is told of each call that took at least `slow_from` seconds.
        self.slow_from = math.inf
        self.on_slow: Callable[[Call], None] = lambda call: None
        self._no_worker_is_coming = False
        self._is_ticking = False
        self._on_demand = on_demand
        self._usual_observers = observers
        self._observe_with(observers)

    # For the keeper.

    def catalog_for(self, manifest: Manifest, settings: AppSettings) -> Catalog:
        """Return the catalog for a new worker. Workers with the same manifest and settings share one."""
        known = self.catalog
        if known and known.manifest == manifest and known.settings == settings:
            return known
        return Catalog(manifest, settings, known)

    def serve(self, settings: AppSettings, lanes: list[Lane], closed: str = "", final: bool = False) -> None:
        """Set the lanes that take calls.

        A non-empty `closed` is the reason to refuse new calls. Calls that were already admitted wait for a
        lane, unless `final` says that none is coming.
        """
        self.settings, self.timeout = settings, settings.timeout
        self.admission.use(settings)
        self.buffer.limit = settings.max_buffered
        self.dispatcher.by_client = settings.affinity == "client"
        self.dispatcher.lanes, self.admission.closed, self._no_worker_is_coming = lanes, closed, final
        if lanes and self.catalog is not lanes[-1].catalog:
            self.catalog = lanes[-1].catalog
            for name in self.catalog.handlers:
                self.figures.tally(name)
        if final:
            for call in [call for call in self.calls.values() if not call.lane]:
                self.cancel(call, self.admission.unavailable())
        self.dispatcher.dispatch()

    def set_split(self, split: Split | None) -> None:
        """Let a canary choose each call's lane and see how it fares, or end that."""
        if split is not self.dispatcher.split:
            self._observe_with([*self._usual_observers, split] if split else self._usual_observers)
            self.dispatcher.set_split(split)

    def _observe_with(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._observers_of_all = [observer for observer in observers if observer.sees_all]

    def all_calls_started(self) -> bool:
        """Whether a worker has started every unanswered call. Only slates show this, so callers poll."""
        return all(call.lane and call.lane.has_started(call) for call in self.calls.values())

    def _tick_soon(self) -> None:
        self._is_ticking = bool(self.calls)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(deadlines.TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        """Attend to what gives no event: deadlines, another front's keys, and a loop that runs again."""
        self._tick_soon()
        deadlines.set_near_timers(self.calls.values(), monotonic())
        self.keys.try_again(self.requeue)
        self.dispatcher.dispatch()

    # On the way in.

    def submit(self, call: Call) -> None:
        """Admit a call and send or queue it. This never raises or waits: a refusal is the call's answer."""
        self._register(call)
        if error := self.admission.admit(call):
            self._turn_away(call, error)
            return
        deadlines.set_deadline(call)
        if not self._is_ticking:
            self._tick_soon()
        dispatcher, now = self.dispatcher, monotonic()
        if call.key and not self.keys.take(call):
            call.enter(CallPhase.AWAITING_KEY)
        elif not dispatcher.waiting and dispatcher.is_direct and (lane := dispatcher.choose_lane(call, now)):
            if lane.catalog is self.catalog:
                self._send(call, lane, now)
            else:
                self._send_from_queue(call, lane, now)
        else:
            self.requeue(call)

    def refuse(self, call: Call, error: CallError) -> None:
        """Answer and count a call that its door refused while reading it. Use this in place of `submit`."""
        self._register(call)
        self._turn_away(call, error)

    def _turn_away(self, call: Call, error: CallError) -> None:
        self.finish(call, error)
        call.enter(OVER)

    def _register(self, call: Call) -> None:
        call.queue = self
        self.calls[call.number] = call
        if self.catalog and (endpoint := self.catalog.find(call)):
            call.endpoint = endpoint
            if not call.is_health_check:
                endpoint.record.called_at = call.arrived
        if self._observers_of_all and call.kind is not PROBE:
            for observer in self._observers_of_all:
                observer.started(call, self.name)

    def _refuse_if_full(self, call: Call) -> bool:
        """Refuse a call that was admitted past max_calls for a detour that could not take it."""
        if full := self.admission.taken > self.settings.max_calls:
            self.cancel(call, self.admission.overloaded())
        return full

    def requeue(self, call: Call) -> None:
        """Queue a call for a worker. If the call has a key, it must already hold that key."""
        self.buffer.stop_asking(call)
        if call.granted:
            self.buffer.release(call, call.granted, call.granted)
        call.enter(CallPhase.AWAITING_WORKER)
        call.stranded_at = call.blocking_since = 0
        if self._no_worker_is_coming:
            self.cancel(call, self.admission.unavailable())
        elif call.deadline.at <= monotonic():
            self.cancel(call, deadlines.too_late(call, None))
        else:
            self.dispatcher.add(call)
            if not self.dispatcher.lanes:
                self._on_demand()

    def _send_from_queue(self, call: Call, lane: Lane, now: float) -> None:
        """Look up the endpoint and deadline again, then send: the app's version may have changed."""
        call.endpoint = lane.catalog.find(call)
        deadlines.set_deadline(call)
        self._send(call, lane, now)

    def _send(self, call: Call, lane: Lane, now: float) -> None:
        if (endpoint := call.endpoint) is None:
            if call.kind is PROBE:
                self.finish(call, None)
                self.on_left_worker(call)
            else:
                what = f"handler {shorten(call.handler, 100)!r}" if call.request is None else "web app"
                self.cancel(call, CallError("unknown_handler", f"{self.name} has no {what}"))
        elif endpoint.streams and call.kind in (CallKind.UNARY, CallKind.ACTIVITY):
            self.cancel(
                call, CallError("invalid_request", f"{call.handler} is a stream; call it with Stream")
            )
        else:
            call.window = self.buffer.window(len(self.calls))
            lane.send(call, now)

    # On the way out.

    def on_first_item(self, call: Call) -> None:
        call.began_at = monotonic()
        call.drop_payload()
        if call.client_disconnect:
            deadlines.limit_unattended(call)
        elif call.deadline.until_first:
            call.deadline.at = 0
        call.wake()

    def on_client_disconnect(self, call: Call) -> None:
        if call.began_at:
            deadlines.limit_unattended(call)

    def finish(self, call: Call, error: CallError | None) -> None:
        """Give the call its one answer, count it, and wake its door. Its work may still be running."""
        call.enter(ANSWERED)
        del self.calls[call.number]
        if call.deadline.timer:
            call.deadline.timer.cancel()
        code = "ok"
        if error:
            if call.ran_before and error.reason in DID_NOT_RUN:
                message = (
                    f"the call had started when its worker was lost, and can't run again: {error.message}"
                )
                error = CallError("worker_lost", message, retryable=True)
            error.call_id, call.error, code = call.call_id, error, error.reason
            self.buffer.stop_asking(call)
        elif call.head and call.head.status >= 500:
            code = "server_error"
        if call.held:  # the reply takes the request's place in the buffer, unless it has a grant
            reply = len(call.reply)
            self.buffer.hold(call, (reply if reply <= call.window else 0) - len(call.payload))
        call.payload = b""
        self.last_active = now = monotonic()
        if error or call.kind is not PROBE:
            tally = self.figures.tally(call.endpoint.name if call.endpoint else UNKNOWN)
            tally.add(code, seconds := (call.began_at or now) - call.arrived)
            if seconds >= self.slow_from:
                self.on_slow(call)
            if error and code == "app_error" and error.http_status >= 500:
                tally.server_faults += 1
            for observer in self._observers_of_all if code == "ok" else self._observers:
                observer.ended(call, self.name, code)
        call.wake()

    def cancel(self, call: Call, error: CallError | None = None) -> None:
        """Answer with `error`, and stop the work.

        No `error` means that the caller left or the deadline passed.
        """
        if call.done:
            return
        if error is None and deadlines.has_passed(call):
            holder = self.keys.holder(call.key) if call.phase is CallPhase.AWAITING_KEY else None
            error = deadlines.too_late(call, holder)
        elif error and call.lane and error.reason in DID_NOT_RUN:  # the worker may start it at any moment
            error = error.part_way()
        self.finish(call, error or CallError("cancelled", "cancelled"))
        if call.lane:
            call.lane.cancel(call)
        elif call.phase is not OVER:
            self.dispatcher.remove(call)
            self.on_left_worker(call)

    def on_left_worker(self, call: Call) -> None:
        """Clean up once no worker runs any part of the call. An unanswered call is about to be sent again."""
        if call.done:
            call.enter(OVER)
            if call.has_place:
                self.free_place(call)
            if call.key:
                self.keys.leave(call, self.requeue)
            if call.stranded_at:  # its door may be waiting for the work to end
                call.wake()
        if self.dispatcher.waiting:
            self.dispatcher.dispatch()
