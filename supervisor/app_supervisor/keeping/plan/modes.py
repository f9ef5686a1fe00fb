"""Starting and stopping an app. What `status` shows is derived from its mode and its workers' phases.

any      -> RUNNING   Start, Restart or RollBack
STOPPED  -> IDLE      a lazy Start
IDLE     -> RUNNING   Wake
RUNNING  -> IDLE      IdleTimeout, unless a worker is missing or a deploy is under way
RUNNING  -> STOPPING  Stop; from IDLE too
STOPPING -> STOPPED   AllStarted, or drain_timeout has passed; at once if forced or idle
"""

from app_supervisor.keeping.plan import deploy_requests, deploys
from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import Mode, Release, Reply, WorkerPhase
from app_supervisor.keeping.plan.draft import STAYING, Draft


def start(draft: Draft, command: ev.Start) -> None:
    app = draft.app
    if command.lazily and app.mode is Mode.STOPPED:
        app.mode = Mode.IDLE
        draft.answer([command.reply])
        return
    draft.set_running()
    app.retry_at = 0
    _await_worker(draft, command.reply)


def wake(draft: Draft, command: ev.Wake) -> None:
    if draft.app.mode is Mode.IDLE:
        draft.app.mode = Mode.RUNNING
    if command.reply:
        _await_worker(draft, command.reply)


def _await_worker(draft: Draft, reply: Reply) -> None:
    if draft.app.in_phase(WorkerPhase.SERVING):
        draft.answer([reply])
    else:
        draft.app.awaiting_start += (reply,)


def start_afresh(draft: Draft) -> None:
    """Forget the failed starts of an app that has never run, so that it starts now and its calls wait."""
    if not draft.app.release.code:
        draft.app.failures, draft.app.retry_at, draft.app.start_error = 0, 0, ""


def go_idle(draft: Draft) -> None:
    app = draft.app
    if app.mode is Mode.RUNNING and len(app.fit) >= app.count and not app.has_deploy:
        app.mode = Mode.IDLE


def stop(draft: Draft, command: ev.Stop) -> None:
    app = draft.app
    cutoff = draft.now + app.release.settings.drain_timeout
    if app.mode in (Mode.RUNNING, Mode.IDLE):
        app.mode, app.stop_at = Mode.STOPPING, cutoff if app.mode is Mode.RUNNING else draft.now
    app.closed, app.stop_is_patient = command.why, command.patient
    app.awaiting_stop += (command.reply,)
    if command.bounded:
        app.stop_cutoff = min(app.stop_cutoff, cutoff)
    if command.force:
        app.stop_at = draft.now
        deploy_requests.kill_programs(draft)
        for worker in app.in_phase(*STAYING):
            draft.move(worker, WorkerPhase.ENDING)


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
