"""Every transition of an app and of its workers, as one pure function. It is given the time.

An event is one of this folder's `on_` functions, with its arguments. A command is an event that carries its
own reply, so that no caller gets another command's result.

`decide` takes two steps. First the event records what a command asks for, or what has happened. Then,
whatever the event was, it starts, promotes and retires workers until they match what is wanted. The rules:

- A worker that serves is never given up for one that has not started, unless the app is exclusive.
- A command never has more processes than `workers`: each is stopped before the next starts, one at a time.
- A job's run is started once. Only a stop, or --force, cuts it short.
- Only a deploy loads code from disk, and it proves one worker before it replaces the others.
- A worker that is lost is replaced at once. Any other start waits while too many workers are draining.
- Calls wait for a worker only while there is reason to expect one. After a failed start they fail fast.
- A worker's phase only moves forward, as `draft.py` allows. `on_gone` removes it from any phase.
"""

import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol

from app_supervisor.keeping.plan.actions import Action
from app_supervisor.keeping.plan.app_state import AppState, Mode
from app_supervisor.keeping.plan.draft import Draft
from app_supervisor.keeping.plan.reconciling import reconcile

P = ParamSpec("P")
Event = Callable[[Draft], None]


class Tell(Protocol):
    """Put an event in a keeper's inbox, as in `tell(worker_events.on_lost, 7, "crashed")`."""

    def __call__(
        self, event: Callable[Concatenate[Draft, P], None], /, *a: P.args, **k: P.kwargs
    ) -> None: ...


def decide(app: AppState, event: Event, now: float) -> tuple[AppState, list[Action]]:
    """Return the app's next state, and what its keeper must do. `app` is not changed."""
    draft = Draft(app, now)
    event(draft)
    reconcile(draft)
    return draft.app, draft.actions


def next_timer(app: AppState, now: float) -> float:
    """Return the time at which `decide` next needs `on_timer`, or infinity."""
    times = (app.retry_at, app.stop_at if app.mode is Mode.STOPPING else 0)
    return min((time for time in times if time > now), default=math.inf)


def on_timer(draft: Draft) -> None:
    """Only time has passed."""
