"""Find the handlers and routes whose calls have stopped finishing in a worker."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from app_supervisor.keeping.clock import Clock
from app_supervisor.keeping.kept_worker import KeptWorker
from app_supervisor.routing.call import Call
from app_supervisor.routing.progress import Pace, Progress


@dataclass
class Stall:
    """A stall of one handler or route in one worker: no call to it has been answered since `since`."""

    since: float
    count: int  # calls that have gone unanswered for longer than is usual
    calls: list[Call]  # the unanswered calls that are still queued or running in the worker
    progress: Progress
    pace: Pace
    is_blocked: bool  # its calls queue behind strands

    @property
    def numbers(self) -> tuple[int, ...]:
        return (*(call.number for call in self.calls), *self.progress.missed)


def unanswered(worker: KeptWorker) -> dict[str, list[Call]]:
    """Return the worker's unanswered calls by handler or route, except those waiting for their client."""
    found = defaultdict(list)
    for call in worker.lane.calls.values():
        if (call.error or not call.done) and not (
            call.counted_as_answered or call.is_health_check or call.awaits_client
        ):
            found[call.name].append(call)
    return found


def find_stalls(worker: KeptWorker, clock: Clock, is_on_trial: bool) -> dict[str, Stall]:
    """Find the targets whose oldest unanswered call has waited hang_timeout, and far longer than usual.

    If a stalled route's strands have filled a pool for that long, calls that queue behind them count at once.
    """
    lane, report, hang_timeout = worker.lane, worker.process.report, worker.settings.hang_timeout
    is_wedged = is_on_trial and clock.since(report.wedged_since) >= hang_timeout
    blocked = set(report.blocked_calls) if is_wedged else set()
    names = {name for name, progress in lane.progress.items() if progress.missing_since}
    if (
        not names
        and not blocked
        and all(clock.now - call.sent_at < hang_timeout for call in lane.calls.values())
    ):
        return {}
    stalls, calls = {}, unanswered(worker)
    for name in names | calls.keys():
        progress, pace = lane.progress[name], lane.catalog.paces[name]
        if not calls[name] and progress.declined_at > progress.last_miss_sent_at:
            progress.forget_misses()  # nothing is stuck, and the app has since answered, if only with a 4xx
        waiting = [call for call in calls[name] if not call.done]
        recent = [call for call in waiting if call.sent_at > progress.answered_at]
        since = min(filter(None, [progress.missing_since, *(call.sent_at for call in recent)]), default=0)
        declared = max([progress.declared, *(call.declared for call in recent)])
        is_blocked = is_wedged and (name in worker.stalled or any(call.number in blocked for call in recent))
        patience = hang_timeout / 20 if is_blocked else max(hang_timeout, declared)
        if clock.since(since) >= max(patience, pace.too_long):
            overdue_if_before = clock.now - max(pace.too_long, hang_timeout / 20)
            count = progress.misses + sum(call.sent_at < overdue_if_before for call in waiting)
            stalls[name] = Stall(since, count, calls[name], progress, pace, is_blocked)
    return stalls


def queues_behind_healthy_work(worker: KeptWorker, now: float, calls: Container[int] | None = None) -> bool:
    """Whether `calls`, or any, wait for a pool whose threads do healthy work, so their turn will come."""
    within = worker.settings.hang_timeout
    return any(
        (calls is None or any(number in calls for number in queue.waiting_calls))
        and any(is_healthy(worker, number, now, within) for number in queue.holding_calls)
        for queue in worker.process.report.queues
    )


def is_healthy(worker: KeptWorker, number: int, now: float, within: float) -> bool:
    """Whether call `number` looks healthy.

    It does if its target has answered in the last `within` seconds, or may well take this long.
    """
    call = worker.lane.calls.get(number)
    if not call or not call.target or call.name in worker.stalled or call.done:
        return False
    may_take = max(call.declared, call.target.pace.too_long)
    return now - worker.lane.progress[call.name].answered_at < within or now - call.sent_at < may_take
