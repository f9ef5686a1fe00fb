"""The front's two clocks: one looks at each app, and one at memory."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from time import monotonic

from app_supervisor.keeping.apps import Apps
from app_supervisor.keeping.keeper import Keeper
from app_supervisor.keeping.verdicts import Clock, Verdict
from app_supervisor.reporting.status import stranded
from app_supervisor.routing.figures import SAMPLE_SECONDS
from app_supervisor.units import size

log = logging.getLogger("app_supervisor")

_TICK_SECONDS = 0.1
_QUIET_TICKS = 4  # an app with no calls is looked at less often
_MEMORY_SECONDS = 0.5


async def check_apps(apps: Apps, on_sample: Callable[[], None]) -> None:
    clock = Clock(monotonic())
    next_sample = clock.now + SAMPLE_SECONDS
    most_stranded: dict[Keeper, int] = {}  # a hang can come and go between two samples
    for tick in itertools.count():
        await asyncio.sleep(_TICK_SECONDS)
        clock.advance(monotonic(), _TICK_SECONDS)
        for keeper in apps.everyone():
            if keeper.route.calls or (tick % _QUIET_TICKS == 0 and (keeper.serving or keeper.draining)):
                try:
                    keeper.check(clock)
                    if count := stranded(keeper):
                        most_stranded[keeper] = max(count, most_stranded.get(keeper, 0))
                except Exception:  # one app's trouble must not end the watch on the others
                    log.exception("the check of an app failed", extra={"app": keeper.name})
        if clock.now >= next_sample:
            next_sample = max(next_sample, clock.now - 1) + SAMPLE_SECONDS
            for keeper in apps.keepers.values():
                figures = keeper.route.figures
                figures.history.append(figures.totals(most_stranded.get(keeper, 0)))
            most_stranded.clear()
            apps.around.launcher.keep_only([keeper.settings for keeper in apps.everyone()])
        if tick % _QUIET_TICKS == 0:
            on_sample()


async def check_memory(apps: Apps, limit: int | None) -> None:
    """Each keeper judges its own app's figure. The limit on all of them together is applied here."""
    launcher = apps.around.launcher
    while True:
        await asyncio.sleep(_MEMORY_SECONDS)
        if not limit and not any(keeper.route.settings.max_memory for keeper in apps.everyone()):
            continue
        total = await launcher.measure()
        # A share of a page changes as others come and go, so only a fresh count may condemn.
        if not limit or total <= limit or (total := await launcher.measure(exactly=True)) <= limit:
            continue
        living = [(keeper, one) for keeper in apps.everyone() for one in keeper.generations if not one.ending]
        if living:
            keeper, largest = max(living, key=lambda pair: pair[1].worker.memory)
            summary = (
                f"all processes together use {size(total)}, past the server's max_memory of {size(limit)}, "
                f"and this worker is the largest, at {size(largest.worker.memory)}"
            )
            keeper.condemn(largest, Verdict("memory", summary, kill=True))
            await asyncio.wait([largest.gone], timeout=5)
