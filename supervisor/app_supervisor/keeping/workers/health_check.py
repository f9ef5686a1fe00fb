"""Run one worker's `health` check. It is an ordinary call, except that no metric or cap counts it."""

import asyncio
import contextlib
import string
from time import monotonic
from urllib.parse import quote, unquote_to_bytes

import anyio

from app_protos.errors import CallError, shorten
from app_protos.formats import headers
from app_protos.formats.web_request import Request
from app_protos.report_pb2 import Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, CallKind
from app_supervisor.routing.calls.phases import CallPhase
from app_supervisor.routing.lanes.lane import Lane

_RETRY_SECONDS = 0.2


def why_not_checkable(settings: AppSettings, manifest: Manifest) -> str:
    if not isinstance(health := settings.health, str):
        return ""
    handlers = [handler.name for handler in manifest.handlers]
    if manifest.has_web_app if health.startswith("/") else health in handlers:
        return ""
    return f"`health` names {health}, which is neither a handler nor a web app's path"


class HealthChecker:
    """Checks one worker's health, and holds the results. A time of 0 means never."""

    error = ""  # how the last check failed
    failing_since = 0.0
    failed_at = 0.0  # when the last check that failed was sent
    passed_at = 0.0  # when the last check that passed was sent

    def __init__(self, app: str, settings: AppSettings, lane: Lane) -> None:
        self._settings = settings
        self._lane = lane
        self._queue = AppQueue(app, settings)
        self._queue.serve(settings, [lane])
        self._wanted = asyncio.Event()
        self._last: Call | None = None

    def check_soon(self) -> None:
        self._wanted.set()

    async def keep_checking(self) -> None:
        while True:
            if not self._lane.is_late(monotonic()):  # a silent loop is judged in verdicts.py instead
                await self._check()
            self._wanted.clear()
            await anyio.sleep(min(_RETRY_SECONDS, self._settings.health_interval))
            with anyio.move_on_after(self._settings.health_interval - _RETRY_SECONDS):
                await self._wanted.wait()

    async def wait_to_pass(self) -> str:
        """Check until the worker passes, for up to hang_timeout. Returns the last error, or "" on a pass."""
        give_up = monotonic() + self._settings.hang_timeout
        await self._check()
        while self.error and monotonic() < give_up:
            await anyio.sleep(_RETRY_SECONDS)
            await self._check()
        return self.error

    async def _check(self) -> None:
        sent_at = monotonic()
        # Checks must not pile up threads behind one that is stuck.
        is_stuck = self._last and self._last.phase is CallPhase.STRANDED and self.error
        self.error = self.error if is_stuck else await self._call()
        if self.error:
            self.failing_since, self.failed_at = self.failing_since or sent_at, sent_at
        else:
            self.failing_since, self.passed_at = 0, sent_at

    async def _call(self) -> str:
        call = self._last = self._new_call()
        self._queue.submit(call)
        try:
            with anyio.move_on_after(self._settings.hang_timeout), contextlib.suppress(CallError):
                while not (call.done or call.began_at):
                    await call.changed()
                while await call.items():
                    pass
            if call.error:
                return f"failed with {call.error.reason}: {shorten(call.error.message, 200)}"
            if not (call.done or call.began_at):
                return f"got no answer within {self._settings.hang_timeout:g} s"
            if call.head and call.head.status >= 400:
                return f"answered {call.head.status}"
            return "answered false" if call.request is None and call.reply == b"false" else ""
        finally:
            call.close()

    def _new_call(self) -> Call:
        settings = self._settings
        assert isinstance(settings.health, str)
        if settings.health.startswith("/"):
            host = settings.hosts[0] if settings.hosts else "localhost"
            sent = [(b"host", host.encode()), (b"user-agent", b"app-supervisor-health")]
            call = Call(CallKind.HTTP, "", b"", headers.pack(sent))
            path, _, query = quote(settings.health, safe=string.punctuation).partition("?")
            call.request = Request("GET", path, query, "", "http", "1.1", "127.0.0.1", "0", "127.0.0.1", "80")
            call.path = unquote_to_bytes(path)
        else:
            call = Call(CallKind.UNARY, settings.health, b"", b"")
        call.is_health_check = True
        return call
