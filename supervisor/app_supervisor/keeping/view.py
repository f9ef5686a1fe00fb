"""What doors and reporting know of one app. A keeper makes a new view after each event.

Figures change with every call, so a view holds no copy of them: its methods read them when asked. Take the
keeper's newest view each time, since an old one may list workers that are gone.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from app_protos.admin_pb2 import CanaryStatus, Trial, WorkerStatus
from app_protos.link_pb2 import BackgroundTask
from app_protos.report_pb2 import CallInFlight, PoolFigures
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.orders import Trouble
from app_supervisor.keeping.deploys.canary import RunningCanary
from app_supervisor.keeping.history import History
from app_supervisor.keeping.jobs.job_ledger import JobLedger
from app_supervisor.keeping.jobs.job_record import JobRecord
from app_supervisor.keeping.plan.app_state import Deploy, Past, Release, State, WorkerPhase
from app_supervisor.keeping.workers.kept_process import KeptProcess
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.processes.code import Code, Location
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call
from app_supervisor.routing.figures import Figures

_UP = (State.READY, State.RESTARTING, State.IDLE, State.SCHEDULED, State.RUNNING)
_PROGRESS_SHOWN = 10  # calls, for each worker


class WorkerView(NamedTuple):
    worker: KeptProcess
    phase: WorkerPhase
    sick: bool

    @property
    def state(self) -> str:
        if self.phase is WorkerPhase.SERVING and self.sick:
            return "sick"
        return WorkerPhase.DRAINING if self.phase is WorkerPhase.ENDING else self.phase

    @property
    def is_serving(self) -> bool:
        return self.phase is WorkerPhase.SERVING

    @property
    def pools(self) -> Sequence[PoolFigures]:
        return self.worker.process.report.pools if isinstance(self.worker, KeptWorker) else ()

    def status(self) -> WorkerStatus:
        worker, now = self.worker, monotonic()
        found = WorkerStatus(
            pid=worker.pid,
            state=self.state,
            uptime_seconds=now - worker.started_at,
            stranded=sum(pool.stranded for pool in self.pools),
            memory_bytes=worker.process.memory,
            cpu_seconds=worker.process.cpu_total,
        )
        if isinstance(worker, KeptWorker):
            found.calls_in_flight = sum(not call.done for call in worker.lane.calls.values())
            if not worker.stopping and worker.lane.is_late(now):
                found.silent_seconds = max(0.001, now - worker.process.slate.beat_due())
        return found

    def progress(self) -> list[CallInFlight]:
        """Describe the first few unanswered calls that have reported their progress."""
        if not isinstance(self.worker, KeptWorker):
            return []
        calls = (call for call in self.worker.lane.calls.values() if call.progress and not call.done)
        return list(map(self.worker.inspector.describe_call, itertools.islice(calls, _PROGRESS_SHOWN)))


@dataclass(frozen=True)
class View:
    _queue: AppQueue
    _ledger: JobLedger
    history: History
    state: State
    release: Release  # in force
    newest_settings: AppSettings  # the settings of a deploy that is under way, or else those in force
    past: Past
    workers: tuple[WorkerView, ...] = ()  # oldest first, from when each is ready until it is gone
    closed_why: str = ""  # if it is stopped or stopping; it completes "APP ..."
    has_been_ready: bool = False
    starting_since: float = 0  # on the monotonic clock; 0 unless a worker is starting, trials apart
    start_error: str = ""  # why the last start failed, until one succeeds
    deploy_error: str = ""  # why the last deploy failed, if the earlier code is in force
    deploys: tuple[Deploy, ...] = ()  # the one that is under way, and the one that waits
    running_canary: RunningCanary | None = None
    troubles: tuple[Trouble, ...] = ()
    trials: Sequence[Trial] = ()  # the last few, oldest first; it changes in place
    past_cpu_seconds: float = 0  # of the workers that are gone

    @property
    def name(self) -> str:
        return self._queue.name

    @property
    def settings(self) -> AppSettings:
        return self.release.settings

    @property
    def code(self) -> Code | None:
        return self.release.code

    @property
    def location(self) -> Location | None:
        """Where the release in force is, if that has been settled."""
        return self.code.location if self.code else self.release.location

    @property
    def closed(self) -> bool:
        return bool(self.closed_why)

    @property
    def rolled_back(self) -> bool:
        return self.past.undone is not None

    @property
    def serving(self) -> list[KeptProcess]:
        return [one.worker for one in self.workers if one.is_serving]

    @property
    def taking_calls(self) -> list[KeptWorker]:
        """Those of `serving` that are a Python app's workers, rather than commands."""
        return [worker for worker in self.serving if isinstance(worker, KeptWorker)]

    @property
    def draining_pids(self) -> list[int]:
        return [one.worker.pid for one in self.workers if one.state == WorkerPhase.DRAINING]

    @property
    def is_up(self) -> bool:
        return self.state in _UP and not self.closed

    # What changes between one view and the next.

    @property
    def figures(self) -> Figures:
        return self._queue.figures

    @property
    def job(self) -> JobRecord:
        return self._ledger.job(self.name)

    @property
    def canary(self) -> CanaryStatus | None:
        """What anyone may see of the canary that is running."""
        return self.running_canary.status() if self.running_canary else None

    @property
    def stranded(self) -> int:
        return sum(pool.stranded for one in self.workers for pool in one.pools)

    @property
    def failing_tasks(self) -> list[BackgroundTask]:
        tasks = (task for worker in self.taking_calls for task in worker.process.report.background_tasks)
        return [task for task in tasks if task.state == BackgroundTask.FAILING]

    @property
    def cannot_poll(self) -> bool:
        return self._queue.cannot_poll

    @property
    def buffered_bytes(self) -> int:
        return self._queue.buffer.used

    @property
    def calls_in_flight(self) -> int:
        return len(self._queue.calls)

    @property
    def calls_waiting(self) -> int:
        """How many of those no worker has yet."""
        return sum(not call.lane for call in self._queue.calls.values())

    @property
    def calls_by_route(self) -> Counter[str]:
        return Counter(call.name for call in self._queue.calls.values())

    @property
    def oldest_call(self) -> Call | None:
        """The oldest call that has had no part of its answer."""
        return next((call for call in self._queue.calls.values() if not call.began_at), None)

    @property
    def longest_wait(self) -> float:
        return monotonic() - call.arrived if (call := self.oldest_call) else 0
