"""Which app answers for a gRPC service. Several may offer one, if all but one have `hosts` or `listen`."""

from collections.abc import Iterable

from app_supervisor.config.settings import AppSettings
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.endpoints.catalog import Catalog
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
        self._defaults: dict[str, AppQueue] = {}  # a cache of the app that takes each service's other calls

    def offering(self, service: str) -> list[AppQueue]:
        return [queue for queue in self._router.queues.values() if _offers(queue, service)]

    def find(self, service: str, host: str) -> AppQueue | None:
        """Return the app with that host name, or else the one that callers have the fewest ways to name."""
        if (queue := self._router.hosts.get(host)) and _offers(queue, service):
            return queue
        queue = self._defaults.get(service)
        is_current = queue and self._router.queues.get(queue.name) is queue
        if queue and is_current and _offers(queue, service) and not _has_own_address(queue.settings):
            return queue
        queues = self.offering(service)
        nameless = [queue for queue in queues if not queue.settings.hosts]
        candidates = [queue for queue in nameless if not queue.settings.listen] or nameless or queues
        if len(candidates) != 1:
            return None
        if service != _CHANNELZ:
            self._defaults[service] = candidates[0]
        return candidates[0]

    def find_for_sure(self, service: str, host: str) -> AppQueue | None:
        """Like `find`, but return None if an app that has not started yet might have a better claim."""
        queue, named = self.find(service, host), self._router.hosts.get(host)
        if queue is None or queue is named:
            return queue
        if named and not named.catalog:
            return None
        if _has_own_address(queue.settings) and not all(
            one.catalog or one.admission.closed for one in self._router.queues.values()
        ):
            return None
        return queue


def _has_own_address(settings: AppSettings) -> bool:
    return bool(settings.hosts or settings.listen)


def _offers(queue: AppQueue, service: str) -> bool:
    return queue.catalog is not None and service in queue.catalog.services
