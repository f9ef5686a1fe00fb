"""A line in the log for each call that fails, or for every call. Never a query, a header or a body."""

import asyncio
from time import monotonic

from app_protos.errors import CallError
from app_supervisor.reporting.logs import Logs
from app_supervisor.reporting.requests import TICKS_A_SECOND, Outcome, Request, quoted
from app_supervisor.routing.call import Call, Kind
from app_supervisor.routing.paths import METHODS, OTHER_METHOD, UNKNOWN, WEBSOCKET

_BATCH_SECONDS = 0.025
_CALLS_AT_ONCE = 64  # the same work done many times over runs from the processor's cache
_LONGEST_PATH = 1024
# The limit is for each outcome apart, so that a flood of one failure hides no other.
_BURST = 100
_LINES_A_SECOND = 10
_NOTE_SECONDS = 1
_REMEMBERED = 10_000  # outcomes, and clients
_DOOR_METHODS = {"http": "POST", "grpc": "gRPC", "temporal": "Temporal", "admin": "admin"}
_METHODS = METHODS.union(_DOOR_METHODS.values())

# A call's app, method, route, status and reason.
_Key = tuple[str, str, str, int | str, str]


class AccessLog:
    """A route's observer. Lines go to the log in batches, since one at a time would slow every call."""

    current: "AccessLog | None" = None  # the front's, for requests that a door refuses by itself

    def __init__(self, logs: Logs, everything: bool) -> None:
        AccessLog.current = self
        self._logs = logs
        self._everything = everything
        self._loop = asyncio.get_running_loop()
        self._ended: list[tuple[Call, str, str, float]] = []  # not yet described
        self._is_due = False
        self._batch: list[Request] = []
        self._outcomes: dict[_Key, Outcome] = {}
        self._clients: dict[str, str] = {}
        self._spent_until: dict[Outcome, float] = {}
        self._dropped: dict[Outcome, int] = {}

    def started(self, call: Call, app: str) -> None:
        """Nothing is logged until the call ends."""

    def ended(self, call: Call, app: str, code: str) -> None:
        if code != "ok" or self._everything:
            self._ended.append((call, app, code, monotonic()))
            if not self._is_due:
                self._write_soon()
            elif len(self._ended) >= _CALLS_AT_ONCE:
                self._describe_ended()

    def _describe_ended(self) -> None:
        ended, self._ended = self._ended, []
        for call, app, code, now in ended:
            failed = code != "ok" and not (code == "cancelled" and call.began_at)  # as many streams end
            if not failed and (call.is_health_check or not self._everything):
                continue
            key = _key(call, app, code)
            outcome = self._outcomes.get(key) or self._new_outcome(key, failed)
            ticks = int((now - call.arrived) * TICKS_A_SECOND) + 1
            if self._everything:
                if (request := call.request) is None:
                    path, client = outcome.path, call.client
                else:
                    path, client = quoted(request.raw_path[:_LONGEST_PATH]), request.client_host
                client = self._clients.get(client) or self._new_client(client)
                self._batch.append((outcome, call.number, ticks, path, client))
            elif self._within_limit(outcome):
                self._batch.append((outcome, call.number, ticks, "", ""))

    def refused(
        self, app: str, method: str, status: int | str, error: CallError, target: bytes, client: str
    ) -> None:
        key = (app, method if method in _METHODS else OTHER_METHOD, UNKNOWN, status, error.reason)
        outcome, number = self._outcomes.get(key) or self._new_outcome(key, True), int(error.call_id, 16)
        self._describe_ended()  # to keep the lines in order
        self._write_soon()
        if self._everything:
            path = quoted(target.partition(b"?")[0][:_LONGEST_PATH]) or "-"
            self._batch.append((outcome, number, 0, path, self._new_client(client)))
        elif self._within_limit(outcome):
            self._batch.append((outcome, number, 0, "", ""))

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

    def _new_client(self, client: str) -> str:
        if len(self._clients) > _REMEMBERED:
            self._clients.clear()
        text = self._clients[client[:100]] = quoted(client[:100].encode()) or "-"
        return text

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
            status = 403 if call.kind is Kind.WEBSOCKET and not call.left else 499
    if method not in _METHODS and not call.label.startswith(f"{method} "):
        method = OTHER_METHOD
    return app, method, call.label, status, code
