"""All that one version of an app offers to callers."""

import functools
import re

from app_protos.formats.activity_info import DYNAMIC
from app_protos.report_pb2 import Handler, Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.track_record import TrackRecord
from app_supervisor.routing.calls.call import ACTIVITY, RPC, Call
from app_supervisor.routing.calls.endpoint import Endpoint
from app_supervisor.routing.endpoints.paths import UNKNOWN, Paths

# Many apps add these to their gRPC servers. The door answers them for all.
_DOOR_SERVICES = {
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
}
_MOST_SHAPES = 256
_VALUE = re.compile(r"[^/]*\d[^/]*")


def service_of(method: str) -> str:
    return method[1:].partition("/")[0]


class Catalog:
    def __init__(self, manifest: Manifest, settings: AppSettings, previous: "Catalog | None") -> None:
        """The records that the `previous` version had learnt are carried over."""
        self.manifest = manifest
        self.settings = settings
        self.has_web_app = manifest.has_web_app
        self.is_wsgi = manifest.wsgi
        self.paths = Paths(manifest)
        self.records: dict[str, TrackRecord] = previous.records if previous else {}  # by name, or by shape
        self._routes: dict[str, Endpoint] = {}
        self.handlers = {handler.name: self._endpoint(handler.name, handler) for handler in manifest.handlers}
        self.activities = {one.name: self._endpoint(one.name, one) for one in manifest.activities}
        self.methods = {one.name: self._endpoint(one.name, one) for one in manifest.methods}
        self.services = set(map(service_of, self.methods)) - _DOOR_SERVICES

    def find(self, call: Call) -> Endpoint | None:
        if (request := call.request) is None:
            if call.kind is RPC:
                return self.methods.get(call.handler)
            endpoint = self.handlers.get(call.handler)
            if endpoint is None and call.kind is ACTIVITY:
                return self.activities.get(call.handler) or self.activities.get(DYNAMIC)
            return endpoint
        if not self.has_web_app:
            return None
        request.route = name = self.paths.label(request.method, call.path)
        key = shape(request.method, call.path[:200]) if name is UNKNOWN else name
        if (endpoint := self._routes.get(key)) is None:
            if name is UNKNOWN:
                self._forget_old_shapes()
            endpoint = self._routes[key] = self._endpoint(name, Handler(), key)
        return endpoint

    def _endpoint(self, name: str, handler: Handler, key: str = "") -> Endpoint:
        record = self.records.setdefault(key or name, TrackRecord(name))
        return Endpoint(name, handler, self.settings.timeouts.get(name, handler.timeout), record)

    def _forget_old_shapes(self) -> None:
        if len(self.records) % (_MOST_SHAPES // 4):
            return
        shapes = sorted((one.called_at, key) for key, one in self.records.items() if one.name is UNKNOWN)
        for _, key in shapes[:-_MOST_SHAPES]:
            del self.records[key]
            self._routes.pop(key, None)


@functools.lru_cache(_MOST_SHAPES)
def shape(method: str, path: bytes) -> str:
    """Tell undeclared routes apart, so that one that works hides none that hangs. Only admins may see it."""
    first_segments = "/".join(path.decode("latin-1").split("/", 4)[:4])
    return f"?{method} {_VALUE.sub('*', first_segments)}"
