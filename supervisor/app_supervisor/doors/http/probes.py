"""The metrics listener: /metrics, the probes and the status page. Nothing here changes anything."""

from collections.abc import Callable
from urllib.parse import parse_qs

from app_supervisor.doors.access import Access
from app_supervisor.doors.http.http_door import split_target
from app_supervisor.doors.http.replies import TEXT, refuse, respond
from app_supervisor.doors.net.exchange import Exchange
from app_supervisor.keeping.apps import Apps
from app_supervisor.reporting.status import metrics
from app_supervisor.reporting.status.web import page


class Probes:
    def __init__(self, apps: Apps, access: Access, is_ready: Callable[[], bool]) -> None:
        self._apps = apps
        self._access = access
        self._started = False
        self._probes = {
            "/healthz": lambda: not apps.services.broken(),
            "/readyz": is_ready,
            "/startupz": self._has_started,
        }

    def __call__(self, exchange: Exchange) -> None:
        exchange.on_error = refuse
        exchange.discard_body()
        _, query, path = split_target(exchange)
        if exchange.method not in (b"GET", b"HEAD", b"OPTIONS"):
            respond(exchange, 405, TEXT, b"this listener is read-only\n", (b"allow", b"GET, HEAD"))
        elif probe := self._probes.get(path):
            status, body = (200, b"ok\n") if probe() else (503, b"not now\n")
            respond(exchange, status, TEXT, body)
        elif path not in ("/", "/metrics"):
            respond(exchange, 404, TEXT, b"try /, /metrics, /healthz, /readyz or /startupz\n")
        else:
            self._access.check_metrics(dict(exchange.headers))
            exchange.run(self._report(exchange, path, query))

    async def _report(self, exchange: Exchange, path: str, query: bytes) -> None:
        await self._apps.dependencies.launcher.measure()
        keepers = list(self._apps.keepers.values())
        # Reports yield to calls between apps. Generators take each view only then, so that none is stale.
        if path == "/":
            opened = set(parse_qs(query.decode("latin-1")).get("open", ()))
            keepers.sort(key=lambda keeper: keeper.name.casefold())
            views = (keeper.view for keeper in keepers)
            body = await page.render(views, opened, self._apps.dependencies.apps_file)
            respond(exchange, 200, b"text/html; charset=utf-8", body, *page.HEADERS)
        else:
            body = await metrics.exposition(keeper.view for keeper in keepers)
            respond(exchange, 200, b"text/plain; version=0.0.4; charset=utf-8", body)

    def _has_started(self) -> bool:
        keepers = self._apps.keepers.values()
        self._started = self._started or all(
            keeper.view.has_been_ready or not keeper.view.settings.required for keeper in keepers
        )
        return self._started
