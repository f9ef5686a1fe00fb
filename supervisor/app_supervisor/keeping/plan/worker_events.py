"""Record what has happened to a worker."""

from app_supervisor.keeping.plan import actions, deploys
from app_supervisor.keeping.plan.app_state import RECYCLED, WorkerPhase, WorkerState, backoff
from app_supervisor.keeping.plan.draft import Draft
from app_supervisor.processes.code import Code

# After this many workers in a row that lived under a second, the next start waits a little.
_SHORT_LIVES = 5


def on_same_code(draft: Draft, number: int) -> None:
    """The worker is about to load from disk, which still has the code that its `Launch` compared with."""
    draft.change(draft.app.workers[number], is_same_code=True)


def on_started(draft: Draft, number: int, code: Code) -> None:
    worker = draft.app.workers[number]
    if worker.phase is not WorkerPhase.STARTING:
        return  # the keeper abandoned this start before the event arrived
    worker = draft.change(worker, code=code)
    if worker.run:
        draft.move(worker, WorkerPhase.SERVING)
    elif worker.for_trial:
        draft.move(worker, WorkerPhase.TRIAL)
    elif worker in draft.app.canary_workers:
        draft.move(worker, WorkerPhase.CANARY)
    elif worker.deploy or not worker.release.code:
        deploys.worker_started(draft, worker)
    else:
        draft.serve(worker)


def on_start_failed(draft: Draft, number: int, error: str) -> None:
    worker = draft.app.workers[number]
    if worker.phase is not WorkerPhase.STARTING:
        return
    is_for_deploy = worker.deploy or worker in draft.app.canary_workers
    draft.move(worker, WorkerPhase.ENDING)
    if worker.run:
        draft.report_failure(error, "it will be tried at its next time")
    elif worker.for_trial:
        draft.app.wants_trial = False
        draft.report_failure(error, "it was only a trial")
    elif is_for_deploy:
        deploys.fail(draft, error)
    else:
        draft.back_off(error)


def on_unfit(
    draft: Draft, number: int, reason: str, urgent: bool = False, skip_stalled_calls: bool = False
) -> None:
    """A serving worker should be replaced, and then drained. It is sick, unless it is only recycled."""
    worker, sick = draft.app.workers.get(number), reason != RECYCLED
    if worker and sick:
        _count_against_release(draft, worker, reason)
    if not worker or worker.phase is not WorkerPhase.SERVING:
        return
    _owe_replacement(draft, worker, reason)
    worker = draft.change(
        worker,
        unfit=reason,
        sick_since=worker.sick_since or (draft.now if sick else 0),
        urgent=worker.urgent or urgent,
        skip_stalled_calls=worker.skip_stalled_calls or skip_stalled_calls,
    )
    if worker.is_program and sick:  # its replacement can't start until it is gone
        draft.retire(worker)


def on_lost(draft: Draft, number: int, reason: str) -> None:
    """The worker has exited, or must be killed."""
    app = draft.app
    if (worker := app.workers.get(number)) is None or worker.phase is WorkerPhase.ENDING:
        return
    _count_against_release(draft, worker, reason)
    if worker.deploy:
        deploys.fail(draft, "the new worker was lost as it started")
        return
    if worker.phase is WorkerPhase.TRIAL:
        app.wants_trial = False
    elif worker.phase is WorkerPhase.SERVING and not worker.run:
        _owe_replacement(draft, worker, reason)
        app.short_lives = app.short_lives + 1 if draft.now - worker.since < 1 else 0
        delay = backoff(app.short_lives - _SHORT_LIVES, min(1, app.release.settings.max_backoff))
        app.retry_at = max(app.retry_at, draft.now + delay)
    draft.move(worker, WorkerPhase.ENDING)


def on_gone(draft: Draft, number: int, failure: str = "") -> None:
    """Every worker's last event: it and its descendants are cleared up. `failure` is a job's run's."""
    if run := draft.app.workers.pop(number).run:
        draft.answer([run], failure)


def _count_against_release(draft: Draft, worker: WorkerState, reason: str) -> None:
    is_judged = draft.app.canary and worker.phase in (WorkerPhase.CANARY, WorkerPhase.SERVING)
    if is_judged and not worker.sick_since:
        draft.actions.append(actions.CountLoss(worker.phase is WorkerPhase.CANARY, reason))


def _owe_replacement(draft: Draft, worker: WorkerState, reason: str) -> None:
    """Note that the worker needs replacing. It counts as one restart, under its first fault."""
    if not worker.sick_since and not worker.run:
        others = tuple(entry for entry in draft.app.unreplaced if entry[0] != worker.number)
        draft.app.unreplaced = (*others, (worker.number, reason))
