"""A part loads its code from where its app's release is, so it must know that before it can start."""

from dataclasses import replace

from app_supervisor.keeping.plan.app_state import AppState, Release
from app_supervisor.keeping.plan.draft import Draft
from app_supervisor.processes.code import Location


def on_follow(draft: Draft, location: Location | None, error: str = "") -> None:
    """The part's next deploy loads from its app's `location`. `error` says why there is none yet."""
    draft.app.followed, draft.app.cannot_follow = location, error


def on_app_deployed(draft: Draft) -> None:
    """If its app's new release is rolled back, the part returns to the one that it has now."""
    app = draft.app
    app.past = app.past._replace(previous=app.release if app.release is app.past.served else None)


def locate(app: AppState, release: Release) -> Release | None:
    """Point a part's release at its app's. Returns None if the part must wait to learn where that is."""
    if not release.settings.part_of or release.code or release.location:
        return release
    return app.followed and replace(release, location=app.followed)


def fail_if_nothing_to_follow(draft: Draft) -> None:
    """Keep nobody waiting for a part whose app can't be deployed. The part starts once the app can."""
    app, error = draft.app, draft.app.cannot_follow
    if error and app.next_deploy and not locate(app, app.next_deploy.release):
        draft.answer(app.next_deploy.replies, error)
        app.release = app.release if app.release.code else app.next_deploy.release
        app.next_deploy = None
    if error and not locate(app, app.release):
        draft.answer(filter(None, (*app.awaiting_start, app.next_run)), error)
        app.awaiting_start, app.next_run, app.start_error, app.failures = (), None, error, 1
