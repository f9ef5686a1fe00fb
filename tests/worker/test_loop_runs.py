"""Code that holds the GIL may be over before the sampling thread can look. Its time must still be its own."""

import time

import pytest

from app_worker.runtime.slow_calls.loop_runs import LoopRun, LoopRuns


@pytest.fixture
def runs():
    return LoopRuns(host=None, interval=0.1, after_block=None)


def see(runs, place, began, ended, blocks):
    runs.unread.append(LoopRun(began, ended, place, 1, blocks))


@pytest.mark.parametrize("saw_what_came_next", [False, True])
def test_a_block_lasts_until_the_loop_runs_again(runs, saw_what_came_next):
    now = time.monotonic()
    see(runs, "query", now - 3, now - 2, blocks=True)
    see(runs, "regex", now - 2, now - 1, blocks=True)
    if saw_what_came_next:
        see(runs, "middleware", now - 1, now, blocks=False)
    assert [(run.position, run.began, run.ended) for run in runs.read()] == [
        ("query", now - 3, now - 2),
        ("regex", now - 2, runs.unblocked_at),
    ]
    assert runs.unblocked_at >= now


def test_a_late_look_gets_none_of_a_block_that_has_been_read(runs):
    now = time.monotonic()
    see(runs, "regex", now - 3, now - 2, blocks=True)
    runs.read()
    ended = runs.unblocked_at
    see(runs, "regex", now - 2, now - 1, blocks=True)
    see(runs, "middleware", now - 1, ended + 0.01, blocks=False)
    assert runs.read() == [LoopRun(ended, ended + 0.01, "middleware", 1, False)]


def test_runs_that_block_nothing_keep_their_own_times(runs):
    see(runs, "compute", 1, 2, blocks=False)
    assert (runs.read(), runs.read(), runs.unblocked_at) == ([LoopRun(1, 2, "compute", 1, False)], [], 0)
