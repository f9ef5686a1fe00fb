"""A deploy, from the request to its result. An app has one under way, and at most one waiting.

    waiting ─▶ before_deploy ─▶ its first worker starts ─▶ canary ─▶ the release is in force

The second and fourth steps are only for deploys that ask for them. Until the last, the old release stays in
force, so a failure changes nothing. A rollback is a deploy of a release that has served before.
"""

import math
from dataclasses import replace

from app_supervisor.keeping.plan import actions, following, room
from app_supervisor.keeping.plan.app_state import (
    CALLED_OFF,
    AppState,
    Deploy,
    Mode,
    Past,
    Release,
    Reply,
    WorkerPhase,
    WorkerState,
)
from app_supervisor.keeping.plan.draft import STAYING, Draft
from app_supervisor.processes.code import Location

# Steps.


def advance(draft: Draft) -> None:
    """Take the deploy that is under way, or else the next, as far as it can go."""
    app = draft.app
    deploy = app.begun_deploy or app.next_deploy
    if not deploy or app.mode is not Mode.RUNNING or app.preparing or app.deploying:
        return
    if app.canary and deploy.canary:
        _keep_canary(draft, deploy.release, deploy.canary.percent)
        return
    release = deploy.release if app.begun_deploy else following.locate(app, deploy.release)
    if not release or (app.is_loading_from_disk and not app.release.is_job):
        return
    deploy = replace(deploy, release=release)
    if not (release.needs_preparing or release.is_job or _has_room(draft, deploy)):
        return
    if not app.begun_deploy:
        app.next_deploy = None
        draft.actions.append(actions.DeployBegan(deploy))
    app.begun_deploy = None
    if release.needs_preparing:
        app.begun_deploy = deploy
        prepare(draft, release)
    elif release.is_job:
        _succeed(draft, deploy, release, is_same_code=False)
    else:
        draft.launch(release, None if release.code else deploy.asked_at, deploy)


def _keep_canary(draft: Draft, release: Release, percent: float) -> None:
    """Give a canary its share of workers. A lost one is replaced, as the old release may crash as often."""
    for _ in range(math.ceil(draft.app.count * percent / 100) - len(draft.app.canary_workers)):
        draft.launch(release, None)


def _has_room(draft: Draft, deploy: Deploy) -> bool:
    is_served = any(not worker.sick_since for worker in draft.app.in_phase(WorkerPhase.SERVING))
    if is_served and not deploy.force and not room.few_are_draining(draft, room.DRAINING_FOR_A_RESTART):
        return False
    return room.make_room(draft, deploy.force)


def prepare(draft: Draft, release: Release) -> None:
    draft.app.preparing = release
    draft.actions.append(actions.Prepare(release))


def on_prepared(draft: Draft, location: Location, succeeded: int, error: str) -> None:
    """Each `Prepare` ends with this, even if cancelled. `succeeded` counts earlier tries' commands too."""
    app = draft.app
    assert app.preparing
    before, app.preparing = app.preparing, None
    release = replace(before, location=location, prepared=succeeded)
    if app.begun_deploy:
        app.begun_deploy = replace(app.begun_deploy, release=release)
        if error:
            fail(draft, error)
    elif before is app.release:
        app.release = release
        if error:
            draft.back_off(error)


def worker_started(draft: Draft, worker: WorkerState) -> None:
    """The first worker of a release has started: a deploy's, or that of an app that had no code."""
    deploy, is_same_code = worker.deploy, worker.is_same_code
    release = replace(worker.release, code=worker.code)
    worker = draft.change(worker, deploy=None, release=release)
    if deploy and deploy.canary:
        draft.app.begun_deploy = replace(deploy, release=release, is_same_code=is_same_code)
        draft.actions.append(actions.CanaryBegan(draft.app.begun_deploy))
        draft.move(worker, WorkerPhase.CANARY)
        return
    if deploy:
        _succeed(draft, deploy, release, is_same_code)
    else:
        _put_in_force(draft.app, release, is_same_code)
        draft.actions.append(actions.Loaded(release))
    draft.serve(worker)


def on_canary_ended(draft: Draft, error: str = "") -> None:
    """With no `error`, the canary takes over."""
    app, deploy = draft.app, draft.app.canary
    if deploy and error:
        fail(draft, error)
    elif deploy:
        app.begun_deploy = None
        _succeed(draft, deploy, deploy.release, deploy.is_same_code)
        for worker in app.in_phase(WorkerPhase.CANARY):
            draft.serve(worker)


# Results.


def _succeed(draft: Draft, deploy: Deploy, release: Release, is_same_code: bool) -> None:
    app = draft.app
    draft.actions += [actions.CountRestart(reason, number) for number, reason in app.unreplaced]
    if not release.is_job:
        draft.actions.append(actions.CountRestart(deploy.reason, None))
    draft.actions.append(actions.DeployEnded(deploy))
    app.awaiting_start += deploy.replies
    app.unreplaced, app.wants_trial = (), False
    for old in app.in_phase(WorkerPhase.SERVING, WorkerPhase.TRIAL):
        draft.change(old, forced=old.forced or deploy.force)
    if deploy.is_rollback:
        app.past = Past(release, None, undone=app.release.settings)
        app.release, app.deploy_error = release, ""
    else:
        _put_in_force(app, release, is_same_code)


def _put_in_force(app: AppState, release: Release, is_same_code: bool) -> None:
    served, previous, _ = app.past
    # A restart that changes nothing must not lose the way back. A part's way back is set by its app.
    is_same = previous and is_same_code
    if served and served.code and not is_same and not release.settings.part_of:
        previous = served
    app.release, app.past, app.deploy_error = release, Past(release, previous), ""


def fail(draft: Draft, error: str) -> None:
    """End the deploy that is under way, and go on with the release in force, if there is one."""
    app, deploy = draft.app, draft.app.deploy
    assert deploy
    what = "failed to start" if app.deploying else "the deploy failed"
    draft.answer(abandon(draft, error), error)
    if not app.release.is_settled:  # no earlier release has ever started, so keep trying this one
        app.release = deploy.release
        draft.back_off(error)
    elif error != CALLED_OFF:
        app.deploy_error = error
        serving = app.in_phase(WorkerPhase.SERVING)
        next_step = "the old worker goes on serving" if serving else "going back to the code that it ran"
        draft.report_failure(error, next_step, what)


def abandon(draft: Draft, why: str) -> tuple[Reply, ...]:
    """End any deploy that is under way. Returns its replies, which have yet to be answered."""
    app, deploy = draft.app, draft.app.deploy
    if not deploy:
        return ()
    for canary in app.canary_workers:
        draft.retire(draft.change(canary, skip_stalled_calls=True))
    app.begun_deploy = None
    if worker := app.deploying:
        worker = draft.change(worker, deploy=None)
        if worker.phase in STAYING:
            draft.retire(worker)
    draft.actions.append(actions.DeployEnded(deploy, why))
    return deploy.replies
