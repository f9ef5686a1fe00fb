"""History in words, the same for `supervisor history` and the status page."""

from app_protos.admin_pb2 import Event
from app_supervisor.keeping.history import EntryKind, Histories, HistoryEntry
from app_supervisor.text.units import timestamp

# Why a worker was replaced for a fault of its own, in a newcomer's words.
FAULTS = {
    "crashed": "it crashed",
    "unresponsive": "it stopped responding",
    "stranded": "its threads were stuck",
    "stalled": "its calls had stopped finishing",
    "unhealthy": "its health check was failing",
    "memory": "it used too much memory",
}
_REASONS = FAULTS | {"recycled": "it was due for recycling"}


def public_summary(entry: HistoryEntry) -> str:
    """What anyone may read of an entry. A replacement may have only its reason."""
    return entry.summary or _REASONS.get(entry.reason, entry.reason)


def result(entry: HistoryEntry) -> str:
    return entry.result or ("ongoing" if entry.ended is None else "")


async def events(histories: Histories, app: str) -> list[Event]:
    """One app's history with the details that are for admins, oldest first. An empty `app` means all."""
    found = []
    for name in [app] if app else await histories.apps():
        found += [_event(name, entry) for entry in await histories.of(name).read()]
    return sorted(found, key=lambda event: event.time)


def _event(app: str, entry: HistoryEntry) -> Event:
    parts = (
        [entry.detail]
        if entry.kind == EntryKind.PROBLEM and entry.detail
        else [public_summary(entry), entry.detail]
    )
    return Event(
        time=timestamp(entry.time),
        app=app,
        kind=entry.kind,
        summary=": ".join(filter(None, parts)),
        ended=timestamp(entry.ended) if entry.ended else "",
        result=result(entry),
        commit=entry.commit,
        incident=entry.incident,
        routes=entry.routes,
    )
