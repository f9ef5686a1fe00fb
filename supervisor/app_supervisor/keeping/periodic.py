"""The front's two periodic tasks: one checks each app's workers, and one checks memory."""

import asyncio
import itertools
import logging
from time import monotonic, thread_time

import anyio

from app_supervisor.config.kinds import AppKind
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.verdicts import Verdict
from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.plan.app_state import State
from app_supervisor.routing.figures import SAMPLE_SECONDS
from app_supervisor.text.units import size

log = logging.getLogger("app_supervisor")

_TICK_SECONDS = 0.1
_QUIET_TICKS = 4  # an app with no calls is looked at less often
_MEMORY_SECONDS = 0.5


async def check_apps(apps: Apps) -> None:
    clock, worked = Clock(monotonic()), thread_time()
    next_sample = clock.now + SAMPLE_SECONDS
    most_stranded: dict[Keeper, int] = {}  # a hang can come and go between two samples
    for tick in itertools.count():
        await anyio.sleep(_TICK_SECONDS)
        worked_before, worked = worked, thread_time()
        clock.advance(monotonic(), _TICK_SECONDS, worked - worked_before)
        checks_quiet_apps = tick % _QUIET_TICKS == 0
        for keeper in apps.everyone():
            if keeper.queue.calls or keeper.view.troubles or (checks_quiet_apps and _is_watched(keeper)):
                try:
                    keeper.check(clock)
                except Exception:  # one app's trouble must not end the watch on the others
                    log.exception("the check of an app failed", extra={"app": keeper.name})
                if count := keeper.view.stranded:
                    most_stranded[keeper] = max(count, most_stranded.get(keeper, 0))
        if clock.now >= next_sample:
            next_sample = max(next_sample, clock.now - 1) + SAMPLE_SECONDS
            for keeper in apps.keepers.values():
                keeper.queue.figures.sample(most_stranded.get(keeper, 0))
            most_stranded.clear()
            _let_go_of_unused_templates(apps)


def _is_watched(keeper: Keeper) -> bool:
    """A route's warning, or a trial's record, must end even while its app has no worker."""
    trials = keeper.view.trials
    return keeper.has_processes or bool(keeper.queue.figures.warnings or (trials and not trials[-1].ending))


def _let_go_of_unused_templates(apps: Apps) -> None:
    views = [keeper.view for keeper in apps.everyone()]
    needed = [(view.settings, view.code) for view in views if view.state is not State.STOPPED]
    needed += [(view.newest_settings, None) for view in views if view.starting_since]
    needed += [(one.release.settings, one.release.code) for view in views for one in view.deploys]
    apps.dependencies.launcher.keep_only([one for one in needed if one[0].kind is AppKind.APP])


async def check_memory(apps: Apps, limit: int | None) -> None:
    """Measure memory, and enforce the server's `limit`. Each keeper enforces its own app's limits."""
    measure = apps.dependencies.launcher.measure
    if limit:
        await measure()  # before calls have made the front grow
    while True:
        await anyio.sleep(_MEMORY_SECONDS)
        settings = (keeper.view.settings for keeper in apps.everyone())
        if not limit and not any(app.max_memory or app.recycle_memory for app in settings):
            continue
        total = await measure()
        # A process's share of shared pages changes as others come and go, so measure exactly before a kill.
        if not limit or total <= limit or (total := await measure(exactly=True)) <= limit:
            continue
        workers = [one.worker for keeper in apps.everyone() for one in keeper.view.workers]
        if living := [worker for worker in workers if not worker.stopping]:
            largest = max(living, key=lambda worker: worker.process.memory)
            summary = (
                f"all processes together use {size(total)}, past the server's max_memory of {size(limit)}, "
                f"and this worker is the largest, at {size(largest.process.memory)}"
            )
            largest.mark_for_replacement(Verdict("memory", summary, kill=True))
            await asyncio.wait([largest.process.gone], timeout=5)
