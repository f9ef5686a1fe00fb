"""How problems are told, and how they become entries of the history, on a given clock."""

import asyncio
import re
import time

import pytest

from app_supervisor.keeping.history import Histories
from app_supervisor.reporting.status.problems.problem import Diagnosis, Problem
from app_supervisor.reporting.status.problems.recording import Episodes

BLOCKED = Problem("unresponsive", "blocked", "stacks")
STOPPED = Problem("stopped", "stopped", "start", is_recorded=False)
CLOSING = Problem("shutting_down", "closing", "", is_recorded=False)


def bad(route, since, until=0, kind="failing"):
    return Problem(kind, f"{route} is {kind}", "logs", routes=(route,), since=since, until=until)


async def follow(folder, steps):
    """Each step is a time, and the problems seen then. Returns each entry's reason, routes, start and end."""
    front = Histories(str(folder))
    episodes = Episodes(front.of("shop"))
    for now, problems in steps:
        standing, past = ([one for one in problems if bool(one.until) is ended] for ended in (False, True))
        await episodes.update(standing, past, now)
    await front.flush()
    return [(one.reason, "".join(one.routes), one.time, one.ended) for one in await front.of("shop").read()]


CASES = {
    "it lasts": ([(10, [BLOCKED]), (11, [BLOCKED])], [("unresponsive", "", 10, None)]),
    "it ends and comes again": (
        [(10, [BLOCKED]), (12, []), (13, [BLOCKED])],
        [("unresponsive", "", 10, 12), ("unresponsive", "", 13, None)],
    ),
    "a route's own times stand": ([(10, [bad("a", 5)]), (90, [bad("a", 5, 60)])], [("failing", "a", 5, 60)]),
    "it came and went between two looks": ([(10, [bad("a", 5, 6)])], [("failing", "a", 5, 6)]),
    "an outage is one entry, until its last route is well": (
        [(10, [bad("a", 9)]), (15, [bad("a", 9), bad("b", 14)]), (50, [bad("b", 14)]), (60, [])],
        [("failing", "ab", 9, 60)],
    ),
    "a later route has its own": (
        [(10, [bad("a", 9)]), (99, [bad("a", 9), bad("b", 98)]), (120, [bad("a", 9)])],
        [("failing", "a", 9, None), ("failing", "b", 98, 120)],
    ),
    "a stall turns out to be an outage": (
        [(10, [bad("a", 5, kind="stalled")]), (40, [bad("a", 30, kind="dependency")]), (50, [])],
        [("dependency", "a", 5, 50)],
    ),
    "a stop has an entry of its own": ([(10, [STOPPED]), (20, [])], []),
}


@pytest.mark.parametrize("case", CASES)
def test_entries(tmp_path, case):
    steps, entries = CASES[case]
    assert asyncio.run(follow(tmp_path, steps)) == entries


@pytest.mark.parametrize(
    ("first", "second", "entries"),
    [
        ([CLOSING], bad("a", 100), [("failing", "a", 5, None)]),
        ([CLOSING], bad("a", 900), [("failing", "a", 5, 20), ("failing", "a", 900, None)]),
        ([CLOSING], bad("b", 100), [("failing", "a", 5, 20), ("failing", "b", 100, None)]),
        ([], bad("a", 100), [("failing", "a", 5, 20), ("failing", "a", 100, None)]),
    ],
)
def test_the_next_front_goes_on_only_with_the_same_unfinished_problem(tmp_path, first, second, entries):
    asyncio.run(follow(tmp_path, [(10, [bad("a", 5)]), (20, first)]))
    assert asyncio.run(follow(tmp_path, [(second.since, [second])])) == entries


@pytest.mark.parametrize(
    ("problems", "sentence"),
    [
        ([CLOSING], "closing (since T)"),
        ([BLOCKED, STOPPED], "blocked (since T); run `supervisor stacks shop`"),
        (
            [bad("/a", 1), bad("/a", 1, kind="slow"), bad("/b", 1, kind="slow")],
            "/a is failing (since T); /b is slow (since T); run `supervisor logs shop`",
        ),
        (
            [BLOCKED, *(bad(f"/{name}", 1) for name in "abcd"), bad("/e", 1, kind="slow")],
            "blocked (since T); /a is failing (since T); /b is failing (since T); "
            "failing: /c, /d; slow: /e; run `supervisor stacks shop`",
        ),
        (
            [Problem("stalled", "2 routes hang", "stacks", routes=("/a", "/b"))],
            "2 routes hang (since T); stalled: /a, /b; run `supervisor stacks shop`",
        ),
    ],
)
def test_the_sentence_names_every_route_once(problems, sentence):
    told = Diagnosis([one._replace(since=time.time()) for one in problems]).sentence("shop")
    assert re.sub(r"since .*? UTC", "since T", told) == sentence
