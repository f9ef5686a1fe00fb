"""Where an app's calls go, given the state of its workers."""

from collections.abc import Mapping

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.deploys.canary import RunningCanary
from app_supervisor.keeping.deploys.static_folders import static_folders
from app_supervisor.keeping.plan.app_state import AppState, Mode, State, WorkerPhase, WorkerState
from app_supervisor.keeping.workers.kept_process import WorkerContext
from app_supervisor.keeping.workers.kept_worker import KeptWorker
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.lanes.lane import Lane

_HOLD_SECONDS = 2  # for how long calls wait for a sick worker's replacement, rather than go to it
_REFUSALS = {
    State.FAILED: "failed to start, and will be tried again; its log says why",
    State.RETRYING: "failed to start, and is being tried again; its log says why",
}


def direct_calls(
    queue: AppQueue, app: AppState, contexts: Mapping[int, WorkerContext], canary: RunningCanary | None
) -> None:
    """Give the app's queue the lanes that should take calls now, or the reason to refuse calls."""

    def lanes(states: list[WorkerState]) -> list[Lane]:
        workers = (contexts[state.number].worker for state in states)
        return [worker.lane for worker in workers if isinstance(worker, KeptWorker)]

    settings = app.release.settings
    serving = app.in_phase(WorkerPhase.SERVING)
    well = [state for state in serving if not state.sick_since]
    sick_since = max((state.sick_since for state in serving), default=0) if not well else 0
    hold = min(_HOLD_SECONDS, settings.hang_timeout) if sick_since and not app.failures else 0
    queue.dispatcher.hold_until = hold and sick_since + hold
    closed = app.closed_why
    refusal = _REFUSALS.get(app.state, "")
    if settings.kind is not AppKind.APP:
        closed = refusal = f"is a {settings.kind}, and takes no calls"
    queue.serve(
        settings, lanes(well or serving), closed or refusal, final=bool(refusal) or app.mode is Mode.STOPPED
    )
    queue.static_folders = static_folders(app)
    queue.set_split(canary)
    if canary:
        canary.serve(lanes(app.in_phase(WorkerPhase.CANARY)))
