"""The figures that are kept about calls."""

from app_supervisor.routing.figures import Figures


def test_latency_is_estimated_from_the_buckets():
    figures = Figures()
    for seconds in [0.002] * 98 + [0.3, 1000]:
        figures.tally("h").add("ok" if seconds < 1 else "deadline_exceeded", seconds)
    sample, _ = figures.last_minute()
    assert (sample.calls, sample.errors, sample.latency(0.99), sample.latency(1)) == (100, 1, 0.5, 300)
    assert 0.001 < sample.latency(0.5) < 0.0025
