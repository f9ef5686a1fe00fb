"""The figures that are kept about calls."""

import pytest

from app_supervisor.routing.figures import SAMPLE_SECONDS, Figures


def test_latency_is_estimated_from_the_buckets():
    figures = Figures()
    for seconds in [0.002] * 98 + [0.3, 1000]:
        figures.tally("h").add("ok" if seconds < 1 else "deadline_exceeded", seconds)
    sample, _ = figures.last_minute()
    assert (sample.calls, sample.errors, sample.latency(0.99), sample.latency(1)) == (100, 1, 0.5, 300)
    assert 0.001 < sample.latency(0.5) < 0.0025


def test_each_route_has_an_hour_of_points_and_then_nothing():
    figures = Figures()
    figures.tally("idle")
    for code in ["ok"] * 5 + ["handler_error"] * 5:
        figures.tally("busy").add(code, 2)
    figures.sample(stranded=3)
    figures.sample(stranded=0)
    assert figures.points(60, "busy") == [(2, 1, pytest.approx(1.99), 0), (0, 0, 0, 0)]
    assert figures.points(60)[0].stranded == 3 and figures.points(60, "idle") == []
    for _ in range(3600 // SAMPLE_SECONDS - 2):
        figures.sample(stranded=0)
    assert figures.points(7200, "busy")[0].calls_per_second == 2
    figures.sample(stranded=0)
    assert figures.points(7200, "busy") == figures.points(7200) == []
