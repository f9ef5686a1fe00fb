"""Whether there is room for another worker to start, and which must leave to make it."""

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.plan.app_state import AppState, WorkerPhase, WorkerState
from app_supervisor.keeping.plan.draft import STAYING, Draft

# How many workers may be draining, for each one that serves, when another starts.
DRAINING_FOR_A_RESTART = 2
DRAINING_FOR_A_RECOVERY = 4
# An exclusive app serves nobody until its sick worker has gone, so that worker's calls get only this long.
_URGENT_DRAIN_SECONDS = 0.3


def few_are_draining(draft: Draft, most_each: int) -> bool:
    """If too many are, this tells them to stop waiting for their stalled calls."""
    draining = draft.app.in_phase(WorkerPhase.DRAINING)
    if len(draining) < most_each * draft.app.count:
        return True
    for worker in draining:
        draft.change(worker, skip_stalled_calls=True)
    return False


def make_room(draft: Draft, force: bool = False) -> bool:
    """Whether a worker may start now. If others must be gone first, this retires them."""
    app = draft.app
    if app.workers and app.is_exclusive:
        _retire_all(draft, force)
        return False
    if app.release.settings.kind is AppKind.COMMAND and len(app.workers) >= app.count:
        _retire_one(draft, force)
        return False
    return True


def worst_first(app: AppState) -> list[WorkerState]:
    """The serving workers, in the order in which they should leave."""
    fit = app.fit
    return sorted(
        app.in_phase(WorkerPhase.SERVING),
        key=lambda worker: (not worker.sick_since, worker in fit, -worker.number),
    )


def _retire_all(draft: Draft, force: bool) -> None:
    for worker in draft.app.in_phase(*STAYING):
        if not worker.run:
            draft.retire(worker)
    for worker in draft.app.in_phase(WorkerPhase.DRAINING):
        if force:
            draft.move(worker, WorkerPhase.ENDING)
        elif not worker.is_program:
            seconds = worker.release.settings.drain_timeout
            draft.limit_drain(worker, min(seconds, _URGENT_DRAIN_SECONDS) if worker.urgent else seconds)


def _retire_one(draft: Draft, force: bool) -> None:
    """Stop one of a command's processes, unless another is starting or stopping: the rest keep working."""
    serving = worst_first(draft.app)
    if len(serving) == len(draft.app.workers):
        draft.retire(draft.change(serving[0], forced=serving[0].forced or force))
