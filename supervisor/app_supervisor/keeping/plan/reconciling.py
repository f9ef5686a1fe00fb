"""Start, promote and retire workers until they match what is wanted."""

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.plan import deploys, following, modes, room, runs
from app_supervisor.keeping.plan.app_state import RECYCLED, AppState, Mode, WorkerPhase
from app_supervisor.keeping.plan.draft import Draft


def reconcile(draft: Draft) -> None:
    app = draft.app
    if app.mode is Mode.STOPPING and draft.now >= app.stop_at:
        modes.finish_stopping(draft)
    runs.drop_unwanted(draft)
    fewest, most = app.release.settings.workers
    if app.mode in (Mode.STOPPED, Mode.IDLE):
        modes.wind_down(draft)
        app.count = fewest
        return
    app.count = max(fewest, min(app.count, most))
    if not app.release.is_job:
        _promote_trial(draft)
        _retire_surplus(draft)
        if len(app.fit) >= app.count:
            draft.answer(app.awaiting_start)
            app.awaiting_start, app.unreplaced = (), ()
            app.failures, app.start_error = 0, ""
    following.fail_if_nothing_to_follow(draft)
    deploys.advance(draft)
    if app.release.is_job:
        runs.keep_job(draft)
    else:
        _fill(draft)
        _keep_trial(draft)


def _promote_trial(draft: Draft) -> None:
    """Use a trial in place of a missing worker, which is quicker than starting another."""
    app = draft.app
    for worker in app.trials:
        if worker.release is app.release and app.missing > 0:
            app.wants_trial = False
            worker = draft.change(worker, for_trial=False)
            if worker.phase is WorkerPhase.TRIAL:
                draft.serve(worker)


def _retire_surplus(draft: Draft) -> None:
    app = draft.app
    canaries = app.canary_workers
    for worker in app.in_phase(WorkerPhase.STARTING):
        is_for_deploy = worker.deploy or worker in canaries
        outdated = worker.release is not app.release
        if not is_for_deploy and (outdated or (not worker.for_trial and app.missing < 0)):
            draft.retire(worker)
    for worker in room.worst_first(app)[: -app.count]:
        draft.retire(worker)


def _fill(draft: Draft) -> None:
    """Start workers until the app has as many as it needs."""
    app = draft.app
    if draft.now < app.retry_at or _is_left_to_deploy(app) or not _make_ready_to_load(draft):
        return
    serving = app.in_phase(WorkerPhase.SERVING)
    while app.missing > 0 and (app.release.code or not app.is_loading_from_disk):
        if len(serving) + len(app.replacements) >= app.release.settings.workers[0]:
            recycling = {worker.unfit for worker in serving} - {""} == {RECYCLED}
            most = room.DRAINING_FOR_A_RESTART if recycling else room.DRAINING_FOR_A_RECOVERY
            if not room.few_are_draining(draft, most):
                return
        if not room.make_room(draft):
            return
        is_recovery = app.release.code and not app.failures and (serving or app.unreplaced)
        draft.launch(app.release, None if is_recovery else draft.now)


def _is_left_to_deploy(app: AppState) -> bool:
    """Whether a deploy is about to start its own worker, so that no other need start.

    A lost or unfit worker is still replaced, in case the deploy fails.
    """
    if not app.has_deploy:
        return False
    if not app.release.code:
        return True
    if app.preparing or (app.deploy and app.deploy.canary):  # these may take minutes
        return False
    return not app.unreplaced or app.is_exclusive


def _make_ready_to_load(draft: Draft) -> bool:
    """Whether the release can start. One that has no code yet takes a deploy's first steps."""
    app = draft.app
    if app.release.code:
        return True
    if app.preparing or not (release := following.locate(app, app.release)):
        return False
    app.release = release
    if release.needs_preparing:
        deploys.prepare(draft, release)
    return not app.preparing


def _keep_trial(draft: Draft) -> None:
    app = draft.app
    can_run_twice = app.release.settings.kind is AppKind.APP and not app.is_exclusive
    wanted = app.wants_trial and app.release.code and can_run_twice
    for worker in app.trials:
        if not wanted or worker.release is not app.release:
            draft.retire(worker)
    if wanted and not app.trials and app.fit and room.few_are_draining(draft, room.DRAINING_FOR_A_RECOVERY):
        draft.launch(app.release, None, for_trial=True)
