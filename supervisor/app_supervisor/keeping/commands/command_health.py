"""Run a command's `health` check: another command, or a GET of an http:// URL."""

import contextlib
import http.client
from urllib.parse import urlsplit

import anyio
from anyio import to_thread

from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.processes import StartError, describe_exit
from app_supervisor.processes.code import Code
from app_supervisor.processes.programs.program import RunProgram

_RETRY_SECONDS = 0.2
_LEAST_PATIENCE_SECONDS = 5  # for one check, which otherwise has health_interval
_FAILURES = 2  # in a row


class CommandHealth:
    def __init__(self, name: str, settings: AppSettings, code: Code, run_program: RunProgram) -> None:
        self.error = "had not finished"  # how the last check failed, or "" if it passed
        self.output: list[str] = []  # the last check's last lines, which only admins may see
        self._name = name
        self._settings = settings
        self._code = code
        self._run_program = run_program
        self._timed_out = False

    async def wait_to_pass(self) -> None:
        """Raises StartError if the check can't be run at all, which waiting would not mend."""
        while await self._check():
            await anyio.sleep(_RETRY_SECONDS)

    async def wait_to_fail(self) -> Verdict:
        failures = 0
        while failures < _FAILURES:
            await anyio.sleep(self._settings.health_interval)
            try:
                await self._check()
            except StartError as error:
                self.error, self.output, self._timed_out = "could not be run", [str(error)], False
            failures = failures + 1 if self.error else 0
        summary = f"its health check failed twice, and last {self.error}"
        # A program that says no may still be finishing a job. One that says nothing is not waited for.
        return Verdict("unresponsive", summary, must_exit_soon=self._timed_out)

    async def _check(self) -> str:
        health, seconds = self._settings.health, max(self._settings.health_interval, _LEAST_PATIENCE_SECONDS)
        assert health
        error = f"gave no answer within {seconds:g} s"
        with anyio.move_on_after(seconds) as limit:
            if isinstance(health, str):
                # With a limiter of its own, so that hung servers can't use up the front's threads.
                error = await to_thread.run_sync(
                    _get, health, seconds + 1, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
                )
            else:
                error = await self._run(health)
        self.error, self._timed_out = error, limit.cancelled_caught
        return error

    async def _run(self, words: tuple[str, ...]) -> str:
        program = await self._run_program(self._name, self._settings, words, self._code, logged=False)
        try:
            code = await program.finish()
        finally:
            self.output = list(program.last_lines)
        return describe_exit(code) if code else ""


def _get(address: str, seconds: float) -> str:
    """Return how the request failed, or "". No proxy is used, and no redirect is followed."""
    url = urlsplit(address)
    target = (url.path or "/") + f"?{url.query}" * bool(url.query)
    try:
        server = http.client.HTTPConnection(url.hostname or "", url.port or 80, timeout=seconds)
        with contextlib.closing(server):
            server.request(
                "GET", target, headers={"User-Agent": "app-supervisor-health", "Connection": "close"}
            )
            with server.getresponse() as response:
                response.read(1 << 16)  # or the server would log a broken connection
                return f"answered {response.status}" if response.status >= 400 else ""
    except OSError as error:
        return f"failed: {error.strerror or error}"
    except (http.client.HTTPException, UnicodeError) as error:
        return f"failed: {type(error).__name__}"
