"""Every transition of an app and of its workers, as one pure function. It is given the time.

`decide` takes two steps. First it records the event: what a command asks for, or what has happened to a
worker. Then, whatever the event was, it starts, promotes and retires workers until they match what is wanted.
The rules:

- A worker that serves is never given up for one that has not started, unless the app is exclusive.
- A command never has more processes than `workers`: each is stopped before the next starts, one at a time.
- A job's run is started once. Only a stop, or --force, cuts it short.
- Only a deploy loads code from disk, and it proves one worker before it replaces the others.
- A worker that is lost is replaced at once. Any other start waits while too many workers are draining.
- Calls wait for a worker only while there is reason to expect one. After a failed start they fail fast.
- A worker's phase only moves forward, as `draft.py` allows. `Gone` removes it from any phase.
"""

import math
from typing import assert_never

from app_supervisor.keeping.plan import deploy_requests, deploys, following, modes, runs, worker_events
from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import AppState, Mode
from app_supervisor.keeping.plan.draft import Draft
from app_supervisor.keeping.plan.reconciling import reconcile


def decide(app: AppState, event: ev.Event, now: float) -> tuple[AppState, list[ev.Action]]:
    """Return the app's next state, and what its keeper must do. `app` is not changed."""
    draft = Draft(app, now)
    _record(draft, event)
    reconcile(draft)
    return draft.app, draft.actions


def next_timer(app: AppState, now: float) -> float:
    """Return the time at which `decide` next needs a Timer event, or infinity."""
    times = (app.retry_at, app.stop_at if app.mode is Mode.STOPPING else 0)
    return min((time for time in times if time > now), default=math.inf)


def _record(draft: Draft, event: ev.Event) -> None:
    app = draft.app
    match event:
        case ev.Start():
            modes.start(draft, event)
        case ev.Stop():
            modes.stop(draft, event)
        case ev.Wake():
            modes.wake(draft, event)
        case ev.IdleTimeout():
            modes.go_idle(draft)
        case ev.AddressFreed():
            modes.start_afresh(draft)
        case ev.AllStarted():
            app.stop_at = draft.now
        case ev.Restart():
            deploy_requests.restart(draft, event)
        case ev.RollBack():
            deploy_requests.roll_back(draft, event)
        case ev.CallOffCanary():
            deploy_requests.call_off_canary(draft, event)
        case ev.Prepared():
            deploys.prepared(draft, event)
        case ev.CanaryEnded():
            deploys.canary_ended(draft, event)
        case ev.Follow():
            following.follow(draft, event)
        case ev.KeepForRollback():
            following.keep_for_rollback(draft)
        case ev.RunJob():
            runs.ask(draft, event)
        case ev.SameCode():
            draft.change(app.workers[event.worker], is_same_code=True)
        case ev.Started():
            worker_events.started(draft, event)
        case ev.StartFailed():
            worker_events.start_failed(draft, event)
        case ev.Unfit():
            worker_events.unfit(draft, event)
        case ev.Lost():
            worker_events.lost(draft, event)
        case ev.Gone():
            worker_events.gone(draft, event)
        case ev.SetWorkerCount():
            app.count, app.wants_trial = event.count, event.trial
        case ev.Timer():
            pass
        case _:
            assert_never(event)
