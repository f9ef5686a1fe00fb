"""When a job is due, on a given clock."""

import os
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from app_supervisor.keeping.jobs.job_record import JobRecord, advance
from app_supervisor.keeping.jobs.schedule import Schedule, next_time

NIGHTLY = Schedule("0 3 * * *", "UTC")
HOURLY = Schedule("0 * * * *", "UTC")


def at(text):
    return datetime.fromisoformat(text if "T" in text else f"2027-01-04T{text}Z").timestamp()


def runs(schedule, first, hours, zone, fronts_last=7 * 60):
    """The local times of the runs. Every few minutes the schedule is stopped and started, as in a restart."""
    record, found = JobRecord(), []
    for second in range(0, hours * 3600, 60):
        now = at(first) + second + 0.25
        record, is_due, missed = advance(record, schedule, now)
        assert not missed and record.next_run > now
        found += [datetime.fromtimestamp(now, ZoneInfo(zone)).strftime("%d %H:%M%z")] * is_due
        if second % fronts_last == 0:
            record = advance(JobRecord(), schedule, now + 1).record
    return found


DAYLIGHT_SAVING = [
    ("30 2 * * *", "America/New_York", "2027-03-14T05:00Z", 28, ["14 03:00-0400", "15 02:30-0400"]),
    ("30 1 * * *", "America/New_York", "2027-11-07T04:00Z", 28, ["07 01:30-0400", "08 01:30-0500"]),
    ("0 1 * * *", "Europe/Lisbon", "2027-03-27T23:00Z", 28, ["28 02:00+0100", "29 01:00+0100"]),
    ("0 1 * * *", "Europe/Lisbon", "2027-10-30T23:00Z", 28, ["31 01:00+0100", "01 01:00+0000"]),
    ("0 0 * * *", "America/Santiago", "2027-09-05T02:00Z", 28, ["05 01:00-0300", "06 00:00-0300"]),
    ("15 2 * * *", "Australia/Lord_Howe", "2027-10-02T14:00Z", 28, ["03 02:30+1100", "04 02:15+1100"]),
    ("30 * * * *", "Europe/Berlin", "2027-03-28T00:00Z", 2, ["28 01:30+0100", "28 03:30+0200"]),
    ("30 * * * *", "Europe/Berlin", "2027-10-31T00:00Z", 2, ["31 02:30+0200", "31 02:30+0100"]),
]


@pytest.mark.parametrize(("fields", "zone", "first", "hours", "expected"), DAYLIGHT_SAVING)
def test_daylight_saving_neither_repeats_nor_drops_a_run(fields, zone, first, hours, expected):
    assert runs(Schedule(fields, zone), first, hours, zone) == expected


@pytest.fixture
def set_host_zone():
    with pytest.MonkeyPatch.context() as patch:

        def set_host_zone(name):
            patch.setitem(os.environ, "TZ", name)
            time.tzset()
            next_time.cache_clear()

        yield set_host_zone
    time.tzset()
    next_time.cache_clear()


@pytest.mark.parametrize(("fields", "zone", "first", "hours", "expected"), DAYLIGHT_SAVING[:2])
def test_the_hosts_zone_is_the_default(set_host_zone, fields, zone, first, hours, expected):
    set_host_zone("EST5EDT,M3.2.0,M11.1.0")
    assert runs(Schedule(fields), first, hours, zone) == expected


def follow(*ticks):
    """What each tick finds, after the first. A tick is a time and a schedule."""
    record, found = JobRecord(), []
    for when, schedule in ticks:
        record, is_due, missed = advance(record, schedule, at(when))
        found.append(("run" if is_due else "") + (" missed" if missed else ""))
    return found[1:]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        pytest.param(["02:59", "03:00", "03:00", "03:00:01"], ["run", "", ""], id="once"),
        pytest.param(["03:00:01", "03:00:02"], [""], id="added just after its time"),
        pytest.param(["02:59", "03:05"], ["run"], id="in a gap between fronts"),
        pytest.param(["02:59", "03:00", "02:30", "03:00", "03:01"], ["run", "", "", ""], id="set back"),
        pytest.param(["03:30", "02:30", "03:00"], ["", "run"], id="set back before it ever ran"),
        pytest.param(["02:59", "14:00", "14:01"], [" missed", ""], id="set far ahead"),
        pytest.param(["1970-01-01T00:00:10Z", "14:00"], [" missed"], id="set at boot"),
        pytest.param(
            ["2031-01-01T02:59Z", "2031-01-01T03:00Z", "02:59", "03:00"], ["run", "", "run"], id="corrected"
        ),
    ],
)
def test_a_nightly_job_as_the_clock_moves(times, expected):
    assert follow(*((when, NIGHTLY) for when in times)) == expected


def test_times_that_passed_unseen_get_one_run():
    assert follow(("00:30", HOURLY), ("02:30", HOURLY), ("02:31", HOURLY)) == ["run missed", ""]


def test_a_new_schedule_counts_from_the_change():
    assert follow(("00:30", NIGHTLY), ("02:30", HOURLY), ("02:31", HOURLY)) == ["", ""]
    assert follow(("01:59", HOURLY), ("02:00:01", NIGHTLY), ("03:00", NIGHTLY)) == ["run", "run"]
    assert follow(("02:59", HOURLY), ("03:00", HOURLY), ("03:00", NIGHTLY), ("03:01", NIGHTLY))[1:] == [
        "",
        "",
    ]


def test_a_stopped_job_makes_up_for_nothing():
    assert follow(("02:00", NIGHTLY), ("02:30", None), ("03:30", NIGHTLY), ("03:31", NIGHTLY)) == [""] * 3


def test_a_failure_lasts_until_a_run_succeeds():
    record = JobRecord().begin_run(1).end_run(2, "one").begin_run(3).end_run(4, "two").begin_run(5)
    assert (record.failure, record.failing_since, record.last_run.result) == ("two", 2, "running")
    record = record.end_run(6, "")
    assert (record.failure, record.failing_since, record.last_success) == ("", 0, 6)
