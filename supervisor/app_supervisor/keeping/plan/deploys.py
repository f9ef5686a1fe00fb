"""A deploy, from the request to its result. An app has one under way, and at most one waiting.

    waiting ─▶ before_deploy ─▶ its first worker starts ─▶ canary ─▶ the release is in force

The second and fourth steps are only for deploys that ask for them. Until the last, the old release stays in
force, so a failure changes nothing. A rollback is a deploy of a release that has served before.
"""

import math
from dataclasses import replace

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan import following, room
from app_supervisor.keeping.plan.app_state import (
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

CALLED_OFF = "the canary was called off"
_BUSY = "a deploy is under way; try again when it has ended"

# Requests.


def restart(draft: Draft, command: ev.Restart) -> None:
    app = draft.app
    if refusal := _why_not_restart(app, command):
        draft.answer([command.reply], refusal)
        return
    release, replies = Release(command.settings), (command.reply,)
    deploy = Deploy(
        release, command.reason, draft.now, replies, command.force, command.canary, with_app=command.with_app
    )
    _ask(draft, deploy, command.only_if_started)


def _why_not_restart(app: AppState, command: ev.Restart) -> str:
    if not command.canary:
        has_canary = any(deploy and deploy.canary for deploy in (app.deploy, app.next_deploy))
        waits = has_canary and not command.force and app.mode is Mode.RUNNING
        return "a canary is under way; wait for its result, or use --force to end it" if waits else ""
    both = (app.release.settings, command.settings)
    if any(settings.kind is not AppKind.APP for settings in both):
        return "a canary needs calls to judge by, and a command or a job takes none"
    if any(settings.exclusive for settings in both):
        return "a canary runs beside the old release, which `exclusive` forbids"
    if app.deploy or app.next_deploy:
        return _BUSY
    if not app.release.code or app.mode not in (Mode.RUNNING, Mode.IDLE):
        return "no release is serving, so a canary has nothing to be compared with"
    return ""


def roll_back(draft: Draft, command: ev.RollBack) -> None:
    app, previous = draft.app, draft.app.past.previous
    if refusal := "" if command.with_app else _why_not_roll_back(app, command):
        draft.answer([command.reply], refusal)
        return
    # A part that was not running with the earlier release starts afresh, where that release is.
    release = previous if previous and not command.is_gone else Release(app.newest_settings)
    deploy = Deploy(
        release, "operator", draft.now, (command.reply,), is_rollback=True, with_app=command.with_app
    )
    _ask(draft, deploy, only_if_started=command.with_app)


def _why_not_roll_back(app: AppState, command: ev.RollBack) -> str:
    if whole := app.release.settings.part_of:
        return f"it is a part of {whole}, and follows that app's releases; roll back {whole}"
    if app.deploy or app.next_deploy:
        return _BUSY
    if app.past.undone:
        return "it has been rolled back already, and no older release is kept"
    if not (previous := app.past.previous) or not previous.code:
        return "there is no earlier release to go back to"
    return f"the earlier release's directory, {previous.code.directory}, is gone" if command.is_gone else ""


def _ask(draft: Draft, deploy: Deploy, only_if_started: bool) -> None:
    app = draft.app
    if not only_if_started or (app.mode is Mode.IDLE and app.release.code):
        draft.set_running()
    elif app.mode is not Mode.RUNNING:
        draft.answer(deploy.replies)
        if app.mode is not Mode.STOPPING:
            app.release, app.past = Release(deploy.release.settings), app.past._replace(undone=None)
            return
        deploy = replace(deploy, replies=())
    replies, force = deploy.replies, deploy.force
    if waiting := app.next_deploy:
        if waiting.canary:
            draft.answer(waiting.replies, CALLED_OFF)
        else:
            replies, force = replies + waiting.replies, force or waiting.force
    # Abandon the starts that this deploy supersedes. One that is already loading from disk could miss the
    # newest code, and one that keeps failing would only delay the deploy.
    for worker in app.in_phase(WorkerPhase.STARTING):
        is_stale = app.failures or (deploy.force and not worker.release.code)
        if is_stale and worker.release is app.release and not (worker.run or worker.deploy):
            draft.retire(draft.change(worker, forced=deploy.force))
    if deploy.force:
        if app.deploy and app.deploy.canary:
            fail(draft, CALLED_OFF)
        replies += abandon(draft, "a forced restart took its place")
        kill_programs(draft)
    app.next_deploy = replace(deploy, replies=replies, force=force)


def kill_programs(draft: Draft) -> None:
    """For a forced command: end `before_deploy`, a job's run, and whatever is draining."""
    if draft.app.preparing:
        draft.actions.append(ev.CancelPreparing())
    for worker in draft.app.in_phase(*STAYING, WorkerPhase.DRAINING):
        if worker.run or worker.phase is WorkerPhase.DRAINING:
            draft.move(worker, WorkerPhase.ENDING)


def call_off_canary(draft: Draft, command: ev.CallOffCanary) -> None:
    """A `before_deploy` that is running goes on to its end, since a migration may not survive a kill."""
    app, error = draft.app, ""
    if app.deploy and app.deploy.canary:
        fail(draft, CALLED_OFF)
    elif app.next_deploy and app.next_deploy.canary:
        draft.answer(app.next_deploy.replies, CALLED_OFF)
        app.next_deploy = None
    else:
        error = "no canary is under way"
    draft.answer([command.reply], error)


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
        draft.actions.append(ev.DeployBegan(deploy))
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
    draft.actions.append(ev.Prepare(release))


def prepared(draft: Draft, event: ev.Prepared) -> None:
    app = draft.app
    assert app.preparing
    before, app.preparing = app.preparing, None
    release = replace(before, location=event.location, prepared=event.succeeded)
    if app.begun_deploy:
        app.begun_deploy = replace(app.begun_deploy, release=release)
        if event.error:
            fail(draft, event.error)
    elif before is app.release:
        app.release = release
        if event.error:
            draft.back_off(event.error)


def worker_started(draft: Draft, worker: WorkerState, is_same_code: bool) -> None:
    """The first worker of a release has started: a deploy's, or that of an app that had no code."""
    deploy, release = worker.deploy, replace(worker.release, code=worker.code)
    worker = draft.change(worker, deploy=None, release=release)
    if deploy and deploy.canary:
        draft.app.begun_deploy = replace(deploy, release=release, is_same_code=is_same_code)
        draft.actions.append(ev.CanaryBegan(draft.app.begun_deploy))
        draft.move(worker, WorkerPhase.CANARY)
        return
    if deploy:
        _succeed(draft, deploy, release, is_same_code)
    else:
        _put_in_force(draft.app, release, is_same_code)
        draft.actions.append(ev.Loaded(release))
    draft.serve(worker)


def canary_ended(draft: Draft, event: ev.CanaryEnded) -> None:
    app, deploy = draft.app, draft.app.canary
    if deploy and event.error:
        fail(draft, event.error)
    elif deploy:
        app.begun_deploy = None
        _succeed(draft, deploy, deploy.release, deploy.is_same_code)
        for worker in app.in_phase(WorkerPhase.CANARY):
            draft.serve(worker)


# Results.


def _succeed(draft: Draft, deploy: Deploy, release: Release, is_same_code: bool) -> None:
    app = draft.app
    draft.actions += [ev.CountRestart(reason, number) for number, reason in app.unreplaced]
    if not release.is_job:
        draft.actions.append(ev.CountRestart(deploy.reason, None))
    draft.actions.append(ev.DeployEnded(deploy))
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
    is_same = previous and served and is_same_code and served.settings == release.settings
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
    draft.actions.append(ev.DeployEnded(deploy, why))
    return deploy.replies
