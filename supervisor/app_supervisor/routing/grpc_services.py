"""Which app answers for a gRPC service. Several may offer one, if all but one have `hosts` or `listen`."""

from collections.abc import Iterable

from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.catalog import Catalog
from app_supervisor.routing.route import Route
from app_supervisor.routing.router import Router

# It describes a process, so any number of apps may add it. If several do, callers must name one by its host.
_CHANNELZ = "grpc.channelz.v1.Channelz"


def conflict(name: str, catalog: Catalog, others: Iterable[tuple[str, Catalog | None]]) -> str:
    """Return why this version of an app can't be served beside the others, or "" if it can."""
    if _has_own_address(catalog.settings):
        return ""
    for other, theirs in others:
        if other == name or not theirs or _has_own_address(theirs.settings):
            continue
        if shared := (catalog.services & theirs.services) - {_CHANNELZ}:
            return (
                f"{name} and {other} both offer the gRPC service {', '.join(sorted(shared))}. "
                "Give one of them `listen` or `hosts`, and have its clients dial that"
            )
    return ""


class Directory:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._defaults: dict[str, Route] = {}  # a cache of the app that takes each service's other calls

    def offering(self, service: str) -> list[Route]:
        return [route for route in self._router.routes.values() if _offers(route, service)]

    def find(self, service: str, host: str) -> Route | None:
        """Return the app with that host name, or else the one that callers have the fewest ways to name."""
        if (route := self._router.hosts.get(host)) and _offers(route, service):
            return route
        route = self._defaults.get(service)
        if (
            route
            and _offers(route, service)
            and not _has_own_address(route.settings)
            and self._is_current(route)
        ):
            return route
        routes = self.offering(service)
        nameless = [route for route in routes if not route.settings.hosts]
        candidates = [route for route in nameless if not route.settings.listen] or nameless or routes
        if len(candidates) != 1:
            return None
        if service != _CHANNELZ:
            self._defaults[service] = candidates[0]
        return candidates[0]

    def find_for_sure(self, service: str, host: str) -> Route | None:
        """Like `find`, but return None if an app that has not started yet might have a better claim."""
        route, named = self.find(service, host), self._router.hosts.get(host)
        if route is None or route is named:
            return route
        if named and not named.catalog:
            return None
        if _has_own_address(route.settings) and not all(
            one.catalog or one.admission.closed for one in self._router.routes.values()
        ):
            return None
        return route

    def _is_current(self, route: Route) -> bool:
        return self._router.routes.get(route.name) is route


def _has_own_address(settings: AppSettings) -> bool:
    return bool(settings.hosts or settings.listen)


def _offers(route: Route, service: str) -> bool:
    return route.catalog is not None and service in route.catalog.services
