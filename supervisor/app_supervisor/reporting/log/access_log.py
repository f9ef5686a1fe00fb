"""A line in the log for each call that fails, or for every call. Never a query, a header or a body."""

import asyncio
from time import monotonic

from app_protos.errors import CallError
from app_supervisor.reporting.log.logs import Logs
from app_supervisor.reporting.log.requests import TICKS_A_SECOND, Outcome, Request, quoted
from app_supervisor.routing.calls.call import Call, CallKind, new_call_id
from app_supervisor.routing.endpoints.paths import METHODS, OTHER_METHOD, UNKNOWN, WEBSOCKET

_BATCH_SECONDS = 0.025
_CALLS_AT_ONCE = 64  # describing calls in batches is faster, thanks to the CPU's cache
_LONGEST_PATH = 1024
# The rate limit applies to each outcome separately, so that a flood of one failure hides no other.
_BURST = 100
_LINES_A_SECOND = 10
_NOTE_SECONDS = 1
_REMEMBERED = 10_000  # entries in each cache
_DOOR_METHODS = {"http": "POST", "grpc": "gRPC", "temporal": "Temporal", "admin": "admin"}
_METHODS = METHODS.union(_DOOR_METHODS.values())

# A call's app, method, route, status and reason.
_Key = tuple[str, str, str, int | str, str]
_Parts = tuple[Outcome, str, str]  # with the path and the client, if those are logged


class AccessLog:
    """An observer of calls. Lines go to the log in batches, since one at a time would slow every call."""

    current: "AccessLog | None" = None  # the front's, for requests that a door refuses by itself

    def __init__(self, logs: Logs, everything: bool) -> None:
        AccessLog.current = self
        self._logs = logs
        self.sees_all = everything
        self._loop = asyncio.get_running_loop()
        self._ended: list[tuple[Call, str, str, float]] = []  # not yet described
        self._is_due = False
        self._batch: list[Request] = []
        self._outcomes: dict[_Key, Outcome] = {}
        self._successes: dict[tuple[str, str, str, str], _Parts | None] = {}
        self._spent_until: dict[Outcome, float] = {}
        self._dropped: dict[Outcome, int] = {}

    def started(self, call: Call, app: str) -> None:
        """Nothing is logged until the call ends."""

    def ended(self, call: Call, app: str, code: str) -> None:
        self._ended.append((call, app, code, monotonic()))
        if not self._is_due:
            self._write_soon()
        elif len(self._ended) >= _CALLS_AT_ONCE:
            self._describe_ended()

    def _describe_ended(self) -> None:
        ended, self._ended = self._ended, []
        for call, app, code, now in ended:
            if code == "ok" and call.request is None and not call.is_health_check:
                # These calls are the quickest, and their lines differ only in id and duration.
                alike = (app, call.name, call.door, call.client)
                if (parts := self._successes.get(alike)) is None:
                    if len(self._successes) > _REMEMBERED:
                        self._successes.clear()
                    parts = self._successes[alike] = self._describe(call, app, code)
            else:
                parts = self._describe(call, app, code)
            if parts:
                outcome, path, client = parts
                ticks = int((now - call.arrived) * TICKS_A_SECOND) + 1
                self._batch.append((outcome, call.number, ticks, path, client))

    def _describe(self, call: Call, app: str, code: str) -> _Parts | None:
        """Return the parts of the call's log line, or None if it gets no line."""
        # Cancelling is how many streams normally end.
        failed = code != "ok" and not (code == "cancelled" and call.began_at)
        if not failed and (call.is_health_check or not self.sees_all):
            return None
        key = _key(call, app, code)
        outcome = self._outcomes.get(key) or self._new_outcome(key, failed)
        if not self.sees_all:
            return (outcome, "", "") if self._within_limit(outcome) else None
        if (request := call.request) is None:
            return outcome, outcome.path, _client(call.client)
        return outcome, quoted(request.raw_path[:_LONGEST_PATH].encode()), _client(request.client_host)

    def refused(
        self, app: str, method: str, status: int | str, error: CallError, target: bytes, client: str
    ) -> None:
        key = (app, method if method in _METHODS else OTHER_METHOD, UNKNOWN, status, error.reason)
        outcome, number = self._outcomes.get(key) or self._new_outcome(key, True), int(error.call_id, 16)
        self._describe_ended()  # to keep the lines in order
        self._write_soon()
        if self.sees_all:
            path = quoted(target.partition(b"?")[0][:_LONGEST_PATH]) or "-"
            self._batch.append((outcome, number, 0, path, _client(client)))
        elif self._within_limit(outcome):
            self._batch.append((outcome, number, 0, "", ""))

    def served_file(self, key: _Key, target: bytes, client: str, seconds: float) -> None:
        """Log a static file. Call this only if the log `sees_all`."""
        outcome = self._outcomes.get(key) or self._new_outcome(key, False)
        self._describe_ended()
        self._write_soon()
        path = quoted(target.partition(b"?")[0][:_LONGEST_PATH])
        ticks = int(seconds * TICKS_A_SECOND) + 1
        self._batch.append((outcome, int(new_call_id(), 16), ticks, path, _client(client)))

    def flush(self) -> None:
        self._write_batch()
        self._note_dropped()

    def _write_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(_BATCH_SECONDS, self._write_batch)

    def _write_batch(self) -> None:
        self._is_due = False
        self._describe_ended()
        if batch := self._batch:
            self._batch = []
            self._logs.add_requests(batch)

    def _new_outcome(self, key: _Key, failed: bool) -> Outcome:
        if len(self._outcomes) > _REMEMBERED:
            self._outcomes.clear()
            self._spent_until.clear()
        outcome = self._outcomes[key] = Outcome(*key, failed)
        return outcome

    def _within_limit(self, outcome: Outcome) -> bool:
        now = monotonic()
        spent_until = max(self._spent_until.get(outcome, -1e9), now - _BURST / _LINES_A_SECOND)
        if spent_until + 1 / _LINES_A_SECOND <= now:
            self._spent_until[outcome] = spent_until + 1 / _LINES_A_SECOND
            return True
        if not self._dropped:
            self._loop.call_later(_NOTE_SECONDS, self._note_dropped)
        self._dropped[outcome] = self._dropped.get(outcome, 0) + 1
        return False

    def _note_dropped(self) -> None:
        dropped, self._dropped = self._dropped, {}
        for outcome, count in dropped.items():
            self._logs.add(
                outcome.level, outcome.app, 0, "", f"{count} more lines were dropped: {outcome.text}"
            )


def _client(address: str) -> str:
    """Quote a client's address, which may be any text if it came from a proxy's header."""
    return quoted(address[:100].encode()) or "-"


def _key(call: Call, app: str, code: str) -> _Key:
    status: int | str
    if (request := call.request) is None:
        method = call.method or _DOOR_METHODS.get(call.door, "gRPC")
        if call.door == "http":
            status = call.error.http_status if call.error else 200
        else:
            status = call.error.code if call.error else "OK"
    else:
        method = request.method or WEBSOCKET
        if call.head:
            status = call.head.status
        elif call.error:
            status = call.error.http_status
        else:  # a WebSocket was refused, or the client had gone
            status = 403 if call.kind is CallKind.WEBSOCKET and not call.client_disconnect else 499
    route = call.name or UNKNOWN
    if method not in _METHODS and not route.startswith(f"{method} "):
        method = OTHER_METHOD
    return app, method, route, status, code
