"""A cron schedule's times, as seconds on the wall clock."""

from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim
from dateutil.tz import tzlocal


@dataclass(frozen=True)
class Schedule:
    fields: str
    timezone: str | None = None  # None is the host's


@lru_cache(maxsize=4096)
def next_time(schedule: Schedule, after: float) -> float:
    """Return the schedule's first time that is later than `after`.

    Daylight saving is treated as in Debian's cron. A fixed time of day comes once, even if the clocks skip it
    or repeat it. A schedule whose minute or hour starts with `*` follows the clock.
    """
    zone = ZoneInfo(schedule.timezone) if schedule.timezone else tzlocal()
    times = (one.timestamp() for one in CronSim(schedule.fields, datetime.fromtimestamp(after, zone)))
    # From the second pass of a repeated hour, cronsim offers a fixed time in the first.
    return next(time for time in times if time > after)
