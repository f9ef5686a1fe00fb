"""What an operator asks of deploys: a restart, a canary or a rollback, each refused or put in line."""

from dataclasses import replace

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.plan import actions, deploys
from app_supervisor.keeping.plan.app_state import (
    CALLED_OFF,
    AppState,
    Deploy,
    Mode,
    Release,
    Reply,
    WorkerPhase,
)
from app_supervisor.keeping.plan.draft import STAYING, Draft

_BUSY = "a deploy is under way; try again when it has ended"


def on_restart(draft: Draft, reply: Reply, deploy: Deploy, only_if_started: bool = False) -> None:
    """With `only_if_started`, a stopped app, or one that awaits its first call, only takes the settings."""
    if refusal := _why_not_restart(draft.app, deploy):
        draft.answer([reply], refusal)
    else:
        _ask(draft, reply, deploy, only_if_started)


def _why_not_restart(app: AppState, asked: Deploy) -> str:
    if not asked.canary:
        has_canary = any(deploy and deploy.canary for deploy in (app.deploy, app.next_deploy))
        waits = has_canary and not asked.force and app.mode is Mode.RUNNING
        return "a canary is under way; wait for its result, or use --force to end it" if waits else ""
    both = (app.release.settings, asked.release.settings)
    if any(settings.kind is not AppKind.APP for settings in both):
        return "a canary needs calls to judge by, and a command or a job takes none"
    if any(settings.exclusive for settings in both):
        return "a canary runs beside the old release, which `exclusive` forbids"
    if app.deploy or app.next_deploy:
        return _BUSY
    if not app.release.code or app.mode not in (Mode.RUNNING, Mode.IDLE):
        return "no release is serving, so a canary has nothing to be compared with"
    return ""


def on_roll_back(draft: Draft, reply: Reply, with_app: bool = False, is_gone: bool = False) -> None:
    """`with_app` is for a part that follows its app. If `is_gone`, the earlier directory was removed."""
    app, previous = draft.app, draft.app.past.previous
    if refusal := "" if with_app else _why_not_roll_back(app, is_gone):
        draft.answer([reply], refusal)
        return
    # A part that was not running with the earlier release starts afresh, where that release is.
    release = previous if previous and not is_gone else Release(app.newest_settings)
    deploy = Deploy(release, "operator", is_rollback=True, with_app=with_app)
    _ask(draft, reply, deploy, only_if_started=with_app)


def _why_not_roll_back(app: AppState, is_gone: bool) -> str:
    if whole := app.release.settings.part_of:
        return f"it is a part of {whole}, and follows that app's releases; roll back {whole}"
    if app.deploy or app.next_deploy:
        return _BUSY
    if app.past.undone:
        return "it has been rolled back already, and no older release is kept"
    if not (previous := app.past.previous) or not previous.code:
        return "there is no earlier release to go back to"
    return f"the earlier release's directory, {previous.code.directory}, is gone" if is_gone else ""


def _ask(draft: Draft, reply: Reply, deploy: Deploy, only_if_started: bool) -> None:
    app, force = draft.app, deploy.force
    replies: tuple[Reply, ...] = (reply,)
    if not only_if_started or (app.mode is Mode.IDLE and app.release.code):
        draft.set_running()
    elif app.mode is not Mode.RUNNING:
        draft.answer(replies)
        if app.mode is not Mode.STOPPING:
            app.release, app.past = Release(deploy.release.settings), app.past._replace(undone=None)
            return
        replies = ()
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
            deploys.fail(draft, CALLED_OFF)
        replies += deploys.abandon(draft, "a forced restart took its place")
        kill_programs(draft)
    app.next_deploy = replace(deploy, asked_at=draft.now, replies=replies, force=force)


def kill_programs(draft: Draft) -> None:
    """For a forced command: end `before_deploy`, a job's run, and whatever is draining."""
    if draft.app.preparing:
        draft.actions.append(actions.CancelPreparing())
    for worker in draft.app.in_phase(*STAYING, WorkerPhase.DRAINING):
        if worker.run or worker.phase is WorkerPhase.DRAINING:
            draft.move(worker, WorkerPhase.ENDING)


def on_call_off_canary(draft: Draft, reply: Reply) -> None:
    """A `before_deploy` that is running goes on to its end, since a migration may not survive a kill."""
    app, error = draft.app, ""
    if app.deploy and app.deploy.canary:
        deploys.fail(draft, CALLED_OFF)
    elif app.next_deploy and app.next_deploy.canary:
        draft.answer(app.next_deploy.replies, CALLED_OFF)
        app.next_deploy = None
    else:
        error = "no canary is under way"
    draft.answer([reply], error)
