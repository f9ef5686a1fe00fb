"""The observers of every call: the access log and the traces."""

import logging
from typing import TYPE_CHECKING

import anyio

from app_protos import tracing
from app_supervisor.config.settings import ServerSettings
from app_supervisor.reporting.log.access_log import AccessLog
from app_supervisor.reporting.log.logs import Logs
from app_supervisor.routing.calls.observer import Observer

if TYPE_CHECKING:
    from app_supervisor.reporting.spans import Spans

log = logging.getLogger("app_supervisor")


class Observers:
    def __init__(self, server: ServerSettings, logs: Logs) -> None:
        self.access_log = None if server.access_log == "off" else AccessLog(logs, server.access_log == "all")
        self._spans = _spans() if tracing.wanted() else None
        self.all: list[Observer] = [one for one in (self.access_log, self._spans) if one]

    async def flush(self) -> None:
        """Flush before the front exits. A trace collector that does not answer delays this by 2 s at most."""
        if self.access_log:
            self.access_log.flush()
        if self._spans:
            with anyio.move_on_after(2):
                await anyio.to_thread.run_sync(self._spans.flush, abandon_on_cancel=True)


def _spans() -> "Spans | None":
    try:
        from app_supervisor.reporting.spans import Spans

        return Spans()
    except (ImportError, ValueError) as error:  # ValueError: a bad OTEL_* variable
        log.warning("calls are not traced: %s. Traces need the `otel` extra", error)
        return None
