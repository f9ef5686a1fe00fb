"""Starting and stopping an app. What `status` shows is derived from its mode and its workers' phases.

any      -> RUNNING   a start, a restart or a rollback
STOPPED  -> IDLE      a lazy start
IDLE     -> RUNNING   a wake
RUNNING  -> IDLE      idle_timeout, unless a worker is missing or a deploy is under way
RUNNING  -> STOPPING  a stop; from IDLE too
STOPPING -> STOPPED   all calls have started, or drain_timeout has passed; at once if forced or idle
"""

from app_supervisor.keeping.plan import deploy_requests, deploys
from app_supervisor.keeping.plan.app_state import Mode, Release, Reply, WorkerPhase
from app_supervisor.keeping.plan.draft import STAYING, Draft


def on_start(draft: Draft, reply: Reply, lazily: bool = False) -> None:
    """A lazy start only goes idle, and leaves the rest to the first call."""
    app = draft.app
    if lazily and app.mode is Mode.STOPPED:
        app.mode = Mode.IDLE
        draft.answer([reply])
        return
    draft.set_running()
    app.retry_at = 0
    _await_worker(draft, reply)


def on_wake(draft: Draft, reply: Reply | None = None) -> None:
    """Start an idle app, but leave a stopped one stopped."""
    if draft.app.mode is Mode.IDLE:
        draft.app.mode = Mode.RUNNING
    if reply:
        _await_worker(draft, reply)


def _await_worker(draft: Draft, reply: Reply) -> None:
    if draft.app.in_phase(WorkerPhase.SERVING):
        draft.answer([reply])
    else:
        draft.app.awaiting_start += (reply,)


def on_address_freed(draft: Draft) -> None:
    """An address that the app could not listen on is now its own.

    If it has never run, forget its failed starts, so that it starts now and its calls wait.
    """
    if not draft.app.release.code:
        draft.app.failures, draft.app.retry_at, draft.app.start_error = 0, 0, ""


def on_idle_timeout(draft: Draft) -> None:
    app = draft.app
    if app.mode is Mode.RUNNING and len(app.fit) >= app.count and not app.has_deploy:
        app.mode = Mode.IDLE


def on_worker_count(draft: Draft, count: int, trial: bool) -> None:
    """The app needs `count` serving workers, and a trial worker if `trial`."""
    draft.app.count, draft.app.wants_trial = count, trial


def on_stop(
    draft: Draft, reply: Reply, why: str, force: bool = False, bounded: bool = False, patient: bool = False
) -> None:
    """`why` completes the refusal "APP ...". A `bounded` stop takes at most drain_timeout in all.

    In a `patient` one, a job's run goes on to its end, and a command has as long as it needs to exit.
    """
    app = draft.app
    cutoff = draft.now + app.release.settings.drain_timeout
    if app.mode in (Mode.RUNNING, Mode.IDLE):
        app.mode, app.stop_at = Mode.STOPPING, cutoff if app.mode is Mode.RUNNING else draft.now
    app.closed, app.stop_is_patient = why, patient
    app.awaiting_stop += (reply,)
    if bounded:
        app.stop_cutoff = min(app.stop_cutoff, cutoff)
    if force:
        app.stop_at = draft.now
        deploy_requests.kill_programs(draft)
        for worker in app.in_phase(*STAYING):
            draft.move(worker, WorkerPhase.ENDING)


def on_all_started(draft: Draft) -> None:
    """Every call that was admitted before a stop has started."""
    draft.app.stop_at = draft.now


def finish_stopping(draft: Draft) -> None:
    """Mark the app stopped. Its next start loads what is on disk, unless it has been rolled back."""
    app = draft.app
    is_held = app.past.undone and not (app.deploy or app.next_deploy)
    release = app.release if is_held else Release(app.newest_settings)
    app.past = app.past if is_held else app.past._replace(undone=None)
    app.awaiting_start += deploys.abandon(draft, "the app was stopped")
    app.awaiting_start += app.next_deploy.replies if app.next_deploy else ()
    app.mode, app.release, app.next_deploy = Mode.STOPPED, release, None
    app.failures, app.short_lives, app.retry_at, app.deploy_error = 0, 0, 0, ""


def wind_down(draft: Draft) -> None:
    """Retire a stopped or idle app's workers. A `before_deploy` that is running goes on to its end."""
    app = draft.app
    for worker in app.in_phase(*STAYING):
        if not (worker.run and app.stop_is_patient):
            draft.retire(worker)
    for worker in app.in_phase(WorkerPhase.DRAINING):
        draft.limit_drain(worker, app.stop_cutoff - draft.now)
        if worker.is_program and not app.stop_is_patient:
            draft.limit_drain(worker, worker.release.settings.drain_timeout)
    draft.answer(app.awaiting_start, "the app was stopped before its worker had started")
    app.awaiting_start, app.unreplaced, app.wants_trial = (), (), False
    if not app.workers and not app.preparing:
        draft.answer(app.awaiting_stop)
        app.awaiting_stop = ()
