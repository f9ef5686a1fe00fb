"""How many workers an app with a range of them needs."""

from collections import deque
from typing import NamedTuple

from app_supervisor.detection.track_record import TrackRecord
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.calls.call import Call

_SAMPLE_SECONDS = 0.25
_SAMPLES_TO_GROW = 4  # of which all but one must show calls waiting
_CALM_SECONDS = 10
# Shares of a worker's CPU or threads. The gap between the two keeps the count from flapping.
_SATURATED = 0.8
_COMFORTABLE = 0.6


class Load(NamedTuple):
    """The load on all of an app's workers together."""

    demand: float  # how many workers' CPU or threads are in use
    calls_wait: bool  # calls wait for CPU or threads, rather than for something that the app depends on


class Scaler:
    """Turns load samples into a number of workers. It does no I/O, and is given the time."""

    def __init__(self) -> None:
        self._waits: deque[bool] = deque(maxlen=_SAMPLES_TO_GROW)
        self._crowded_at = 0.0  # when one worker fewer would last have been too few

    def advise(self, count: int, load: Load, now: float) -> int:
        """Return `count`, one more if calls keep waiting, or one fewer after a long calm."""
        self._waits.append(load.calls_wait)
        if load.calls_wait or load.demand > _COMFORTABLE * (count - 1) or not self._crowded_at:
            self._crowded_at = now
        if load.calls_wait and sum(self._waits) >= _SAMPLES_TO_GROW - 1:
            self._waits.clear()
            return count + 1
        if now - self._crowded_at > _CALM_SECONDS:
            self._crowded_at = now - _CALM_SECONDS * 0.8  # shrink again sooner if the load stays low
            return count - 1
        return count


class LoadMeter:
    def __init__(self) -> None:
        self._read_at = 0.0
        self._cpu: dict[KeptWorker, float] = {}

    def forget(self, worker: KeptWorker) -> None:
        self._cpu.pop(worker, None)

    def read(self, workers: list[KeptWorker], calls: int, now: float) -> Load | None:
        """Sample the load, or return None if it is too soon after the last sample."""
        if (elapsed := now - self._read_at) < _SAMPLE_SECONDS:
            return None
        before, self._read_at = self._cpu, now
        # Time spent waiting for a core counts, or a busy host would hide a saturated worker.
        self._cpu = {one: one.process.cpu_seconds() + one.process.cpu_wait_seconds() for one in workers}
        cpu = sum(min(1, (used - before.get(one, used)) / elapsed) for one, used in self._cpu.items())
        threads = sum(map(_share_of_threads, workers))
        wait_for_cpu = cpu >= _SATURATED * len(workers) and calls > len(workers)
        queues = sum(_has_moving_queue(worker, now) for worker in workers)
        return Load(max(cpu, threads), wait_for_cpu or queues > len(workers) / 2)


def _has_moving_queue(worker: KeptWorker, now: float) -> bool:
    """Whether calls queue for threads that are making progress.

    Threads that are stuck on a dependency have a queue too, but more workers would not shorten it.
    """
    lane, recently = worker.lane, now - 2 * _SAMPLE_SECONDS

    def is_answering(record: TrackRecord) -> bool:
        return record.succeeded_at.get(worker.pid, 0) > recently

    def is_moving(call: Call | None) -> bool:
        if call is None:  # it has ended since the worker's report
            return any(map(is_answering, lane.catalog.records.values()))
        if not call.endpoint or call.done or worker.is_stuck(call):
            return False
        record = call.endpoint.record
        return is_answering(record) or now - call.sent_at < max(call.configured_timeout, record.too_long)

    queues = worker.process.report.queues
    return any(is_moving(lane.calls.get(number)) for queue in queues for number in queue.holding_calls)


def _share_of_threads(worker: KeptWorker) -> float:
    """Return the busy share of the worker's fullest thread pool, not counting strands."""
    pools = [pool for pool in worker.process.report.pools if pool.threads] if worker.lane.load else []
    return max((min(1, (pool.busy - pool.stranded) / pool.threads) for pool in pools), default=0)
