"""How a front's apps stop after an upgrade, and how a later front makes their commands hurry."""

import itertools
from collections.abc import Callable, Container, Iterable
from time import monotonic

import anyio

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import Reply
from app_supervisor.routing.admission.locks import Locks

_WHY = "is being upgraded"
_POLL_SECONDS = 0.02
# In place of an app's name. A front holds the key that is a command's name to say this to the others.
_HURRY, _KILL = "(hurry)", "(kill)"


async def retire(
    keepers: Iterable[Keeper], locks: Locks, urgent: Container[str], pending_apps: Callable[[], set[str]]
) -> None:
    """Stop every app, each as soon as its own calls allow.

    Admitted calls may take as long as they need, except in `urgent` apps, which get drain_timeout. An app
    may become urgent meanwhile. `pending_apps` names those with a request still arriving, and has "" for
    one whose app is unknown. Such requests have drain_timeout too. Commands and jobs finish their work.
    """
    began, running = monotonic(), set(keepers)
    programs = {keeper for keeper in running if keeper.view.settings.kind is not AppKind.APP}
    running -= programs
    stops: dict[Keeper, Reply] = {keeper: keeper.stop(_WHY, patient=True) for keeper in programs}
    unbounded: set[Keeper] = set()
    unasked = set(itertools.product(programs, (_HURRY, _KILL)))
    while running or not all(stop.done() for stop in stops.values()):
        pending = pending_apps() if running else set()
        for keeper in list(running):
            is_urgent = keeper.name in urgent
            expects_call = keeper.name in pending or ("" in pending and not is_urgent)
            if expects_call and monotonic() < began + keeper.view.settings.drain_timeout:
                continue
            # A stop allows calls only drain_timeout to start, and one may wait longer for its key.
            if is_urgent or keeper.queue.all_calls_started():
                running.remove(keeper)
                unbounded.add(keeper)
                stops[keeper] = keeper.stop(_WHY, patient=True)
        for keeper in [keeper for keeper in unbounded if keeper.name in urgent]:
            unbounded.remove(keeper)
            stops[keeper] = keeper.stop(_WHY, bounded=True)
        for keeper, request in list(unasked):
            if not stops[keeper].done() and locks.has_key_elsewhere(request, keeper.name):
                unasked.remove((keeper, request))
                keeper.stop(_WHY, force=request == _KILL)
        await anyio.sleep(_POLL_SECONDS)


async def hurry_earlier_fronts(name: str, locks: Locks, force: bool) -> None:
    """Wait until no earlier front runs the command, and have them allow it only drain_timeout, or kill it."""
    request = _KILL if force else _HURRY
    try:
        while locks.has_worker_elsewhere(name):
            locks.take_key(request, name)
            await anyio.sleep(_POLL_SECONDS)
    finally:
        locks.release_key(request, name)
