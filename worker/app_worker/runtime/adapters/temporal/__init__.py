"""Calls from Temporal. Handlers can answer them without Temporal's SDK, so it is imported only if needed."""

from app_protos.link_pb2 import Frame
from app_protos.report_pb2 import Manifest
from app_worker.runtime.adapters.temporal.handler_activity import HandlerAsActivity
from app_worker.runtime.link_call import CallHost, LinkCall
from app_worker.threads.pool import DEFAULT


def open_call(host: CallHost, frame: Frame, payload: bytes) -> LinkCall:
    if frame.handler in host.app.handlers:
        return HandlerAsActivity(host, frame, payload)
    from app_worker.runtime.adapters.temporal.activity_call import ActivityCall

    return ActivityCall(host, frame, payload)


def describe(host: CallHost, manifest: Manifest) -> None:
    """Add to the manifest the app's activities, and how many calls from Temporal it can run at once."""
    handlers = host.app.handlers.values()
    pools = {handler.pool for handler in handlers}
    all_plain = all(handler.plain for handler in handlers)
    if host.app.activities:
        from app_worker.runtime.adapters.temporal.activity_registry import activities_of

        for name, definition in activities_of(host.app).definitions.items():
            manifest.activities.add(name=name)
            all_plain &= not definition.is_async
        pools.add(DEFAULT)
    if all_plain:
        manifest.plain_threads = sum(host.loop.pools.threads_of(pool).width for pool in pools)
