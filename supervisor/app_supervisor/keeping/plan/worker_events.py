"""Record what has happened to a worker."""

from app_supervisor.keeping.plan import deploys
from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import WorkerPhase, WorkerState, backoff
from app_supervisor.keeping.plan.draft import Draft

# After this many workers in a row that lived under a second, the next start waits a little.
_SHORT_LIVES = 5


def started(draft: Draft, event: ev.Started) -> None:
    worker = draft.app.workers[event.worker]
    if worker.phase is not WorkerPhase.STARTING:
        return  # the keeper abandoned this start before the event arrived
    worker = draft.change(worker, code=event.code)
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


def start_failed(draft: Draft, event: ev.StartFailed) -> None:
    worker = draft.app.workers[event.worker]
    if worker.phase is not WorkerPhase.STARTING:
        return
    is_for_deploy = worker.deploy or worker in draft.app.canary_workers
    draft.move(worker, WorkerPhase.ENDING)
    if worker.run:
        draft.report_failure(event.error, "it will be tried at its next time")
    elif worker.for_trial:
        draft.app.wants_trial = False
        draft.report_failure(event.error, "it was only a trial")
    elif is_for_deploy:
        deploys.fail(draft, event.error)
    else:
        draft.back_off(event.error)


def unfit(draft: Draft, event: ev.Unfit) -> None:
    worker = draft.app.workers.get(event.worker)
    if not worker or worker.phase is not WorkerPhase.SERVING:
        return
    _owe_replacement(draft, worker, event.reason)
    worker = draft.change(
        worker,
        unfit=event.reason,
        sick_since=worker.sick_since or (draft.now if event.sick else 0),
        urgent=worker.urgent or event.urgent,
        skip_stalled_calls=worker.skip_stalled_calls or event.skip_stalled_calls,
    )
    if worker.is_program and event.sick:  # its replacement can't start until it is gone
        draft.retire(worker)


def lost(draft: Draft, event: ev.Lost) -> None:
    app = draft.app
    if (worker := app.workers.get(event.worker)) is None or worker.phase is WorkerPhase.ENDING:
        return
    if worker.deploy:
        deploys.fail(draft, "the new worker was lost as it started")
        return
    if worker.phase is WorkerPhase.TRIAL:
        app.wants_trial = False
    elif worker.phase is WorkerPhase.SERVING and not worker.run:
        _owe_replacement(draft, worker, event.reason)
        app.short_lives = app.short_lives + 1 if draft.now - worker.since < 1 else 0
        delay = backoff(app.short_lives - _SHORT_LIVES, min(1, app.release.settings.max_backoff))
        app.retry_at = max(app.retry_at, draft.now + delay)
    draft.move(worker, WorkerPhase.ENDING)


def gone(draft: Draft, event: ev.Gone) -> None:
    if run := draft.app.workers.pop(event.worker).run:
        draft.answer([run], event.failure)


def _owe_replacement(draft: Draft, worker: WorkerState, reason: str) -> None:
    """Note that the worker needs replacing. It counts as one restart, under its first fault."""
    if not worker.sick_since and not worker.run:
        others = tuple(entry for entry in draft.app.unreplaced if entry[0] != worker.number)
        draft.app.unreplaced = (*others, (worker.number, reason))
