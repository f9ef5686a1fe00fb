"""Read one worker's vital signs, for `verdicts.judge`."""

from collections import deque

from app_supervisor.detection.clock import Clock
from app_supervisor.detection.verdicts import Facts
from app_supervisor.keeping.checks.starvation import Starvation
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.app_queue import AppQueue

_BUSY_SHARE = 0.05  # of a core


class Vitals:
    def __init__(self, worker: KeptWorker, queue: AppQueue) -> None:
        self._worker = worker
        self._queue = queue
        self._cpu: deque[tuple[float, float]] = deque()
        self._over_memory_at = 0.0
        self._starvation = Starvation(worker.pid, worker.process.slate, worker.settings.hang_timeout)

    def read(self, clock: Clock) -> Facts:
        process, lane, settings = self._worker.process, self._worker.lane, self._worker.settings
        report, calls = process.report, lane.calls.values()
        silent = clock.since(process.slate.beat_due())
        facts = Facts(
            memory=process.memory,
            silent=0 if self._starvation.explains(silent, clock.now) else silent,
            overdue_background=report.overdue_background,
        )
        is_over = settings.max_memory and facts.memory > settings.max_memory
        self._over_memory_at = (self._over_memory_at or clock.now) if is_over else 0
        if not (calls or facts.silent or report.oldest_strand or report.wedged_since or is_over):
            return facts
        facts.over_memory = clock.since(self._over_memory_at)
        facts.using_cpu = self._is_using_cpu(clock.now, facts.silent)
        if facts.silent >= settings.hang_timeout or is_over:
            facts.has_wanted_call = any(
                call.is_wanted and not call.client_disconnect and lane.has_started(call) for call in calls
            )
        strands = [call.stranded_at for call in calls if call.stranded_at]
        facts.oldest_strand = clock.since(min(filter(None, [report.oldest_strand, *strands]), default=0))
        facts.wedged = max(clock.since(report.wedged_since), self._crowded_out(clock))
        for holder in self._queue.keys.holders_in_the_way():
            if holder.lane is lane and holder.stranded_at:
                holder.blocking_since = holder.blocking_since or clock.now
                facts.key_blocked = max(facts.key_blocked, clock.since(holder.blocking_since))
        return facts

    def _crowded_out(self, clock: Clock) -> float:
        """Return how long abandoned calls have filled this worker's share of max_calls, or 0."""
        admission, worker = self._queue.admission, self._worker
        if admission.taken < admission.settings.max_calls or not admission.full_at:
            return 0
        since = [
            call.stranded_at or call.sent_at
            for call in worker.lane.calls.values()
            if call.has_place and (call.stranded_at or (call.client_disconnect and worker.is_stuck(call)))
        ]
        is_full = len(since) * len(self._queue.dispatcher.lanes) >= admission.settings.max_calls
        return clock.since(max(since)) if is_full and admission.full_at > max(since) else 0

    def _is_using_cpu(self, now: float, silent: float) -> bool:
        hang_timeout = self._worker.settings.hang_timeout
        window = min(1, hang_timeout / 2)
        if silent < hang_timeout - 2 * window or not silent:
            self._cpu.clear()
            return False
        self._cpu.append((now, self._worker.process.cpu_seconds()))
        while len(self._cpu) > 2 and self._cpu[1][0] < now - window:
            self._cpu.popleft()
        (then, used_then), (_, used_now) = self._cpu[0], self._cpu[-1]
        return used_now - used_then > _BUSY_SHARE * (now - then)
