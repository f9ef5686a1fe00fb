"""The metrics listener: /metrics, the probes and the status page. Nothing here changes anything."""

from collections.abc import Callable

from app_protos.errors import CallError
from app_supervisor.doors.access import Access
from app_supervisor.doors.http_server import Receive, Scope, Send, refuse, respond
from app_supervisor.keeping.apps import Apps
from app_supervisor.reporting import metrics, page

_TEXT = b"text/plain; charset=utf-8"
_POLICY = (b"content-security-policy", b"default-src 'none'; style-src 'unsafe-inline'")


class Probes:
    def __init__(self, apps: Apps, access: Access, is_ready: Callable[[], bool]) -> None:
        self._apps = apps
        self._access = access
        self._started = False
        self._probes = {"/healthz": lambda: True, "/readyz": is_ready, "/startupz": self._has_started}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif scope["method"] not in ("GET", "HEAD", "OPTIONS"):
            await respond(send, 405, _TEXT, b"this listener is read-only\n", (b"allow", b"GET, HEAD"))
        elif probe := self._probes.get(path):
            await (respond(send, 200, _TEXT, b"ok\n") if probe() else respond(send, 503, _TEXT, b"not now\n"))
        elif path not in ("/", "/metrics"):
            await respond(send, 404, _TEXT, b"try /, /metrics, /healthz, /readyz or /startupz\n")
        else:
            await self._report(scope, send)

    async def _report(self, scope: Scope, send: Send) -> None:
        try:
            self._access.check_metrics(dict(scope["headers"]))
        except CallError as error:
            await refuse(scope, send, error)
            return
        await self._apps.around.launcher.measure()
        if scope["path"] == "/":
            await respond(send, 200, b"text/html; charset=utf-8", await page.render(self._apps), _POLICY)
        else:
            body = await metrics.exposition(list(self._apps.keepers.values()))
            await respond(send, 200, b"text/plain; version=0.0.4; charset=utf-8", body)

    def _has_started(self) -> bool:
        keepers = self._apps.keepers.values()
        self._started = self._started or all(
            keeper.has_been_ready or not keeper.settings.required for keeper in keepers
        )
        return self._started
