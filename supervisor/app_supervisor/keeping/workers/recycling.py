"""Choose a worker or command to replace because it is past recycle_after or recycle_memory."""

import logging
from collections.abc import Sequence

from app_supervisor.keeping.plan import worker_events
from app_supervisor.keeping.plan.app_state import RECYCLED, AppState, Mode, State, backoff
from app_supervisor.keeping.plan.decide import Tell
from app_supervisor.keeping.workers.kept_process import KeptProcess
from app_supervisor.text.units import duration, size

log = logging.getLogger("app_supervisor")

# An app that starts out past recycle_memory is recycled ever more rarely, down to once in this long.
_LONGEST_PAUSE_SECONDS = 60


class Recycler:
    def __init__(self, name: str, tell: Tell) -> None:
        self._name = name
        self._tell = tell
        self._quick_recyclings = 0

    def check(self, app: AppState, serving: Sequence[KeptProcess], now: float) -> None:
        """Replace at most one process, and only while all the others are well."""
        settings = app.release.settings
        if not (settings.recycle_after or settings.recycle_memory):
            return
        well = [worker for worker in serving if not worker.verdict and not worker.stopping]
        is_ready = app.mode is Mode.RUNNING and app.state is State.READY
        if not is_ready or not len(app.fit) == len(well) == app.count:
            return
        for worker in well:
            age, memory = now - worker.started_at, worker.process.memory
            least_age = backoff(self._quick_recyclings, _LONGEST_PAUSE_SECONDS)
            if settings.recycle_after and age > settings.recycle_after:
                worker.summary.text = f"it had served for {duration(age)}, past recycle_after"
            elif settings.recycle_memory and memory > settings.recycle_memory and age > least_age:
                self._quick_recyclings = self._quick_recyclings + 1 if age < least_age + 2 else 0
                worker.summary.text = f"it used {size(memory)}, past recycle_memory"
            else:
                continue
            log.info("recycling worker %d: %s", worker.pid, worker.summary.text, extra={"app": self._name})
            self._tell(worker_events.on_unfit, worker.number, RECYCLED)
            return
