"""Make an ASGI request's scope, with the app's prefix where its framework expects it."""

import functools
import sys
from typing import Any
from urllib.parse import unquote

from app_protos.formats import headers
from app_protos.formats.web_request import Request
from app_worker.runtime.link_call import CallHost
from app_worker.runtime.routes import route_readers

_ROUTE_BY_ROOT_PATH = frozenset({"starlette", "django", "quart", "litestar"})


def make_scope(request: Request, packed_headers: bytes, host: CallHost) -> dict[str, Any]:
    path = request.raw_path
    scope: dict[str, Any] = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": request.http_version,
        "server": (request.server_host, int(request.server_port) if request.server_port else None),
        "client": (request.client_host, int(request.client_port)) if request.client_host else None,
        "scheme": request.scheme,
        "method": request.method,
        "root_path": request.root_path,
        "path": unquote(path),
        "raw_path": path.encode(),
        "query_string": request.query.encode("latin-1"),
        "headers": headers.unpack(packed_headers),
        "state": host.asgi_state.copy(),
    }
    if not request.root_path:
        return scope
    own_prefix, routes_by_root_path = _prefix_habits(host)
    if own_prefix:
        _replace_prefix(scope, own_prefix)
        return scope
    return _PrefixedScope(scope) if routes_by_root_path else scope  # compiled frameworks need a plain dict


@functools.cache
def _prefix_habits(host: CallHost) -> tuple[str, bool]:
    """The prefix that the app is set to use, if any, and whether its framework routes by `root_path`."""
    return route_readers.own_prefix(host.app.asgi), not _ROUTE_BY_ROOT_PATH.isdisjoint(sys.modules)


class _PrefixedScope(dict[str, Any]):
    """The scope of a request under `/APP/`, for a framework that routes by `root_path`.

    Middleware may overwrite `root_path`, for a proxy in front. The framework could then no longer strip our
    prefix from the path, so this class strips it at that moment.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "root_path":
            _replace_prefix(self, value)
        dict.__setitem__(self, key, value)

    def copy(self) -> "_PrefixedScope":
        return _PrefixedScope(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy` and `pickle`, which would otherwise set the items one by one."""
        return _PrefixedScope, (dict(self),)


def _replace_prefix(scope: dict[str, Any], own_prefix: str) -> None:
    """Take our prefix out of the scope, unless the app's own prefix covers it."""
    if own_prefix and f"{scope['path']}/".startswith(f"{own_prefix.rstrip('/') or own_prefix}/"):
        return
    prefix = scope.get("root_path", "")
    path, raw_path = scope["path"].removeprefix(prefix), scope["raw_path"].removeprefix(prefix.encode())
    scope.update(path=path or "/", raw_path=raw_path or b"/", root_path="")
