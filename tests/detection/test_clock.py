"""The clock by which silence is measured."""

from app_supervisor.detection.clock import Clock


def test_the_clock_leaves_out_the_time_that_the_front_was_frozen():
    clock = Clock(100)
    for now in (101, 102, 200, 201):
        clock.advance(now, expected=1)
    assert [clock.since(then) for then in (0, 100, 150, 200.5, 300)] == [0, 4, 1, 0.5, 0]


def test_a_busy_front_is_not_a_frozen_one():
    clock = Clock(100)
    clock.advance(105, expected=0.1, worked=3)
    assert clock.since(100) == 5
