"""Decide whether a failing `health` check is the worker's fault.

A worker is sick only if it fails again after another worker has passed.
"""

from app_supervisor.keeping.health import HealthChecker
from app_supervisor.keeping.kept_worker import KeptWorker
from app_supervisor.keeping.stalls import queues_behind_healthy_work
from app_supervisor.keeping.troubles import Trouble, TroubleKind
from app_supervisor.keeping.verdicts import Verdict

_EXCLUSIVE_RETRY = 6  # times hang_timeout


class HealthCase:
    def __init__(self) -> None:
        self.wants_trial = False
        self.no_better = False  # a fresh worker failed the check too
        self._failing: dict[KeptWorker, HealthChecker] = {}
        self._proof_at: dict[KeptWorker, float] = {}  # when another worker was seen to pass

    def advance(
        self, now: float, serving: list[KeptWorker], trial: KeptWorker | None, may_try: bool
    ) -> dict[KeptWorker, Verdict]:
        """Update the case from the latest checks. Returns a verdict for each worker that is proven sick."""
        healths = {worker: worker.health for worker in (*serving, trial) if worker and worker.health}
        self._failing = {one: health for one, health in healths.items() if health.error and one is not trial}
        passing = [health for health in healths.values() if health.passed_at and not health.error]
        self._proof_at = {
            worker: at
            for worker, at in self._proof_at.items()
            if worker in self._failing and (passing or worker.settings.exclusive)
        }
        if not self._failing:
            self.wants_trial = self.no_better = False
        elif trial in healths and healths[trial].error:
            self.end_round(failed=True)
        elif len(self._failing) == len(serving) and may_try and not serving[0].settings.exclusive:
            self.wants_trial = True
        return {
            worker: Verdict("unhealthy", f"its health check, {worker.settings.health}, {health.error}")
            for worker, health in self._failing.items()
            if self._is_sick(worker, health, passing, now)
        }

    def end_round(self, failed: bool) -> None:
        self.no_better = self.no_better or failed
        self.wants_trial = False

    def trouble(self) -> Trouble | None:
        for worker, health in self._failing.items():
            rest = "; a fresh worker did no better, so look to what it depends on" if self.no_better else ""
            full = f"its health check, {worker.settings.health}, {health.error}{rest}"
            return Trouble(TroubleKind.UNHEALTHY, f"its health check fails{rest}", full)
        return None

    def _is_sick(
        self, worker: KeptWorker, health: HealthChecker, passing: list[HealthChecker], now: float
    ) -> bool:
        if worker.settings.exclusive:  # an exclusive app can have no trial, so the replacement is the test
            self.no_better = not health.passed_at
            if self.no_better:
                return now - worker.started_at > _EXCLUSIVE_RETRY * worker.settings.hang_timeout
            self._proof_at.setdefault(worker, now)
        elif any(other.passed_at > health.failing_since for other in passing):
            self._proof_at.setdefault(worker, now)
        if worker not in self._proof_at:
            for other in passing:
                other.check_soon()
            return False
        health.check_soon()
        is_overloaded = queues_behind_healthy_work(worker, now)
        return health.failed_at > self._proof_at[worker] and not is_overloaded
