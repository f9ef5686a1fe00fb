"""All that one version of an app offers to callers."""

from collections import defaultdict

from app_protos.activities import DYNAMIC
from app_protos.report_pb2 import Handler, Manifest
from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.call import ACTIVITY, RPC, Call
from app_supervisor.routing.paths import Paths
from app_supervisor.routing.progress import Pace
from app_supervisor.routing.target import Target

# Many apps add these to their gRPC servers. The door answers them for all.
_DOOR_SERVICES = {
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
}


def service_of(method: str) -> str:
    return method[1:].partition("/")[0]


class Catalog:
    def __init__(self, manifest: Manifest, settings: AppSettings, previous: "Catalog | None") -> None:
        """The paces that the `previous` version had learnt are carried over."""
        self.manifest = manifest
        self.settings = settings
        self.has_web_app = manifest.asgi
        self.is_wsgi = manifest.wsgi
        self.paths = Paths(manifest)
        self.paces: defaultdict[str, Pace] = previous.paces if previous else defaultdict(Pace)
        self._routes: dict[str, Target] = {}
        self.handlers = {handler.name: self._target(handler.name, handler) for handler in manifest.handlers}
        self.activities = {one.name: self._target(one.name, one) for one in manifest.activities}
        self.methods = {one.name: self._target(one.name, one) for one in manifest.methods}
        self.services = set(map(service_of, self.methods)) - _DOOR_SERVICES

    def find(self, call: Call) -> Target | None:
        if call.kind is RPC:
            return self.methods.get(call.handler)
        if (request := call.request) is None:
            target = self.handlers.get(call.handler)
            if target is None and call.kind is ACTIVITY:
                return self.activities.get(call.handler) or self.activities.get(DYNAMIC)
            return target
        if not self.has_web_app:
            return None
        request.route = name = self.paths.label(request.method, request.raw_path, request.root_path)
        if (target := self._routes.get(name)) is None:
            target = self._routes[name] = self._target(name, Handler())
        return target

    def _target(self, name: str, handler: Handler) -> Target:
        return Target(name, handler, self.settings.timeouts.get(name, handler.timeout), self.paces[name])
