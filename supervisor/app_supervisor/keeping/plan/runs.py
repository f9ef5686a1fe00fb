"""A job's runs. Each is started once, when it is asked for, and is never replaced or tried again."""

from app_supervisor.keeping.plan import following
from app_supervisor.keeping.plan.app_state import Mode, Reply
from app_supervisor.keeping.plan.draft import STAYING, Draft


def on_run(draft: Draft, reply: Reply) -> None:
    """Run the job once. The reply comes when the run is over."""
    app = draft.app
    if app.next_run or any(worker.run for worker in app.workers.values()):
        draft.answer([reply], "was not run, since the run before it had not ended")
    else:
        app.next_run = reply


def drop_unwanted(draft: Draft) -> None:
    """Answer for a run that has yet to start, and now never will."""
    app = draft.app
    if app.next_run and (app.mode is not Mode.RUNNING or not app.release.is_job):
        draft.answer([app.next_run], "was stopped before it had started")
        app.next_run = None


def keep_job(draft: Draft) -> None:
    """Start the run that is wanted, once all else is gone, such as what the app ran before it was a job."""
    app = draft.app
    for worker in app.in_phase(*STAYING):
        if not worker.run and not worker.deploy:
            draft.retire(worker)
    draft.answer(app.awaiting_start)
    app.awaiting_start, app.has_been_ready = (), True
    if not (release := following.locate(app, app.release)):
        return
    app.release, app.past = release, app.past._replace(served=release)
    app.failures, app.start_error = 0, ""
    if app.next_run and not app.workers and app.mode is Mode.RUNNING:
        draft.launch(release, None, run=app.next_run)
        app.next_run = None
